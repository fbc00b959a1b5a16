"""The row-wise proximal step: each row's multipliers follow from a scalar secular equation."""

import numpy as np

from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.types import Array

# The Douglas-Rachford step size, which is also the singular value threshold.
TAU = 0.3
MIN_ROOT = 1e-12


def _compute_outer_sum(root: Array, w: Array) -> Array:
    """Return root[:, None] + w, as a matrix product: four times faster than broadcasting."""
    dtype = np.result_type(root, w)
    left, right = np.ones((len(root), 2), dtype), np.ones((2, len(w)), dtype)
    left[:, 0], right[1] = root, w
    return left @ right


def compute_multipliers(c: Array, w: Array, root: Array, affine: bool) -> Array:
    """Return y = c / (w + root), row by row. With `affine` the last entry is c / w."""
    y = _compute_outer_sum(root, w)
    if affine:
        y[:, -1] = w[-1]
    return np.divide(c, y, out=y)


def find_roots(c: Array, w: Array, lam: float, root: Array, affine: bool, tol: float) -> Array:
    """Return, for each row, the smallest t >= 0 with |c / (w + t)| <= lam, starting at `root`.

    Then y = c / (w + t) maximises <y, c> - sum(w y^2) / 2 over |y| <= lam. With `affine` the
    last entry is the free multiplier of the sum-to-one constraint, and is left out of the norm.
    Newton's method on 1 / |y|, which is nearly linear in t (More and Sorensen 1983).
    """
    if affine:
        c, w = c[:, :-1], w[:-1]
    roots, active = root.copy(), np.arange(len(root))
    for _ in range(50):
        root = roots[active]
        shifted = _compute_outer_sum(root, w)
        y = c / shifted
        squared_norms = compute_squared_norms(y)
        slope = np.vecdot(y, np.divide(y, shifted, out=shifted))
        excess = np.sqrt(squared_norms) / lam - 1
        step = excess * squared_norms / np.maximum(slope, 1e-30)
        roots[active] = np.maximum(root + step, MIN_ROOT)
        # Convergence is quadratic: the step just taken leaves an error of about excess^2.
        converged = (excess * excess < tol) | ((root <= 2 * MIN_ROOT) & (excess < 0))
        if converged.all():
            break
        if 2 * converged.sum() > len(active):
            active, c = active[~converged], c[~converged]
    return roots


def initialize_roots(c: Array, lam: float) -> Array:
    """Return an upper bound of the roots, to start Newton's method from."""
    return np.maximum(np.sqrt(compute_squared_norms(c)) / lam, MIN_ROOT)
