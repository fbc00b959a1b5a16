"""Euclidean norms of rows."""

import numpy as np

from dasklrr.types import Array


def compute_squared_norms(X: Array) -> Array:
    """Return the squared L2 norm of each row of `X`."""
    return np.vecdot(X, X)


def normalize_rows(X: Array) -> Array:
    """Return `X` with L2-normalised rows. A zero row stays zero."""
    with np.errstate(over="ignore"):
        squares = compute_squared_norms(X)
    if not ((squares > 1e-30) & (squares < 1e30)).all():  # possible underflow or overflow
        max_abs = np.abs(X).max(axis=1, keepdims=True, initial=0)
        X = X / np.where(max_abs > 0, max_abs, 1)
        squares = compute_squared_norms(X)
    return X / np.sqrt(np.where(squares > 0, squares, 1))[:, None]
