"""Singular value thresholding of a tall matrix in row blocks."""

import numpy as np
from scipy.linalg import eigh

from dasklrr.blocks import RowBlocks, broadcast_value
from dasklrr.linalg.svd import (
    OVERSAMPLING,
    SVDResult,
    compute_gram_product,
    compute_svd_from_sketch,
    extend_basis,
)
from dasklrr.types import Array


def compute_svd_above(
    M: RowBlocks[Array], threshold: float, start: Array, method: str, seed: list[int]
) -> SVDResult:
    """Return the singular values of `M` above `threshold`, with their right singular vectors.

    The "exact" `method` takes one pass for M'M, which is safe since `threshold` is not far below
    the largest value. The "randomized" one multiplies by `start`, the vectors of a similar matrix,
    and some random columns. It predicts the rank as Lin, Liu and Su (2011) do: the last one plus a
    margin, doubled until some values fall below `threshold`. "auto" takes the cheaper method.
    """
    rng, n_columns = np.random.default_rng(seed), len(start)
    sketch_size, vectors = start.shape[1] + 2 * OVERSAMPLING, start
    while method == "randomized" or (method == "auto" and n_columns > max(512, 5 * sketch_size)):
        basis = extend_basis(vectors, sketch_size, rng)
        sketch = M.reduce(compute_gram_product, broadcast_value(basis.astype(start.dtype)))
        values, vectors = compute_svd_from_sketch(basis, sketch)
        rank = int((values > threshold).sum())
        if sketch_size >= min(rank + OVERSAMPLING, n_columns):
            return SVDResult(values[:rank], vectors[:, :rank].astype(start.dtype))
        sketch_size *= 2
    squares, vectors = eigh(
        M.reduce(_compute_gram), overwrite_a=True, check_finite=False, driver="evd"
    )
    indices = np.flatnonzero(squares > threshold**2)[::-1]
    return SVDResult(np.sqrt(squares[indices]), vectors[:, indices])


def shrink_singular_values(M: Array, svd: SVDResult, threshold: float) -> Array:
    """Return a block of M with the values in `svd` reduced by `threshold`, and all others zero."""
    return (M @ svd.vectors * (1 - threshold / svd.values).astype(M.dtype)) @ svd.vectors.T


def _compute_gram(M: Array) -> Array:
    return M.T @ M
