"""Singular values and right singular vectors of tall matrices in row blocks."""

from typing import Any, NamedTuple

import numpy as np

from dasklrr.blocks import RowBlocks, iter_tiles, require_memory
from dasklrr.types import Array

# Eigenvalues of a float64 Gram matrix below this fraction of the largest are rounding error.
GRAM_FLOOR = 1e-13
OVERSAMPLING = 10
_ADVICE = "allow more memory, or set fewer directions or, for sparse rows, scaling=projected-unit"


class SVDResult(NamedTuple):
    """Decreasing singular values, and right singular vectors as columns."""

    values: Array
    vectors: Array

    def truncate_to(self, rank: int) -> SVDResult:
        """Return the leading `rank` singular values and vectors."""
        return SVDResult(self.values[:rank], np.ascontiguousarray(self.vectors[:, :rank]))


def compute_svd_from_gram(gram: Array, floor: float = GRAM_FLOOR) -> SVDResult:
    """Return the SVD of M from `gram` = M'M.

    Squaring loses singular values below sqrt(floor) times the largest, so those are dropped.
    """
    squares, vectors = np.linalg.eigh(gram)
    keep = np.flatnonzero(squares > floor * squares.max(initial=0))[::-1]
    return SVDResult(np.sqrt(squares[keep]), vectors[:, keep])


def compute_svd_from_sketch(basis: Array, product: Array) -> SVDResult:
    """Approximate the leading SVD of M from `product` = M'M W, for an orthonormal `basis` W.

    This is the SVD of M projected on the range of M W (the randomized range finder of Halko,
    Martinsson and Tropp 2011). Its singular values never exceed the true ones.
    """
    core = compute_svd_from_gram(basis.T @ product, floor=1e-10)
    root = product @ (core.vectors / core.values)
    values, rotation = compute_svd_from_gram(root.T @ root)
    return SVDResult(values, root @ (rotation / values))


def extend_basis(basis: Array, n_columns: int, rng: np.random.Generator) -> Array:
    """Append random columns to `basis`, up to `n_columns`, and orthonormalise the result."""
    random_columns = rng.standard_normal((len(basis), min(n_columns, len(basis)) - basis.shape[1]))
    return np.linalg.qr(np.c_[basis, random_columns])[0]


def compute_gram_product(block: Array, basis: Array | None = None) -> Array:
    """Return M'M, or M'M W for a `basis` W, multiplied in the precision of the `block` M."""
    return (block.T @ (block if basis is None else block @ basis)).astype(np.float64)


def _sum_grams(block: Array, center: Array | None, basis: Array | None, dtype: type) -> Array:
    total = np.zeros((block.shape[1], block.shape[1] if basis is None else basis.shape[1]))
    basis = None if basis is None else basis.astype(dtype)
    for tile in iter_tiles(len(block), 2048):
        rows = block[tile] if center is None else block[tile] - center
        total += compute_gram_product(rows.astype(dtype, copy=False), basis)
    return total


def compute_gram(
    rows: RowBlocks[Array], center: Array | None = None, dtype: type = np.float64
) -> Array:
    """Return (X - center)'(X - center) in one pass: multiplied in `dtype`, summed in float64."""
    n_columns = rows.n_columns
    require_memory(40 * n_columns**2, f"the Gram matrix of {n_columns:,} columns", _ADVICE)
    return rows.reduce(_sum_grams, center, None, dtype)


def compute_column_means(rows: RowBlocks[Array]) -> Array:
    """Return the mean of each column of `rows`, in one pass."""
    return rows.reduce(_sum_columns) / len(rows)


def _sum_columns(block: Array) -> Array:
    return block.sum(axis=0, dtype=np.float64)


def compute_exact_svd(
    rows: RowBlocks[Array], center: Array | None = None, dtype: type = np.float64
) -> SVDResult:
    """Compute the full SVD of X - center from a Gram matrix, in one pass.

    If n_samples < n_features, X is gathered: it is no larger than the singular vectors.

    Parameters
    ----------
    rows : RowBlocks of shape (n_samples, n_features)
        The matrix X.
    center : ndarray of shape (n_features,), optional
        Subtracted from each row.
    dtype : type
        The precision of the products.

    Returns
    -------
    SVDResult
        `vectors` has shape (n_features, k), where k is the numerical rank.
    """
    floor = GRAM_FLOOR if dtype is np.float64 else 1e-7
    if len(rows) >= rows.n_columns:
        return compute_svd_from_gram(compute_gram(rows, center, dtype), floor)
    require_memory(24 * len(rows) * rows.n_columns, "the SVD of this wide matrix", _ADVICE)
    X = rows.gather().astype(np.float64) - (0 if center is None else center)
    values, left = compute_svd_from_gram(X @ X.T, floor)
    return SVDResult(values, X.T @ (left / values))


def compute_randomized_svd(
    rows: RowBlocks[Array], rank: int, center: Array | None = None, seed: int = 0, n_passes: int = 3
) -> SVDResult:
    """Approximate the truncated SVD of X - center by randomized subspace iteration.

    Parameters
    ----------
    rows : RowBlocks of shape (n_samples, n_features)
        The matrix X.
    rank : int
        The number of singular values.
    center : ndarray of shape (n_features,), optional
        Subtracted from each row.
    seed : int
        The seed of the random initial basis.
    n_passes : int
        Each pass costs 4 n_samples n_features (rank + OVERSAMPLING) float32 operations.

    Returns
    -------
    SVDResult
        `vectors` has shape (n_features, k), where k <= rank.

    References
    ----------
    Halko, Martinsson and Tropp (2011): the randomized range finder.
    """
    rng = np.random.default_rng(seed)
    svd = SVDResult(np.empty(0), np.empty((rows.n_columns, 0)))
    for _ in range(n_passes):
        basis = extend_basis(svd.vectors, rank + OVERSAMPLING, rng)
        svd = compute_svd_from_sketch(basis, rows.reduce(_sum_grams, center, basis, np.float32))
    return svd.truncate_to(rank)


def compute_truncated_svd(
    rows: RowBlocks[Array], rank: int, center: Array | None = None, seed: int = 0
) -> SVDResult:
    """Return the truncated SVD of X - center, multiplied in float32.

    Uses the cheaper of `compute_exact_svd` and `compute_randomized_svd`; see the latter for the
    parameters and the result.
    """
    if min(len(rows), rows.n_columns) <= max(1024, 4 * rank):
        return compute_exact_svd(rows, center, np.float32).truncate_to(rank)
    return compute_randomized_svd(rows, rank, center, seed)


def compute_sparse_svd(
    matrix: Any, center: Array, rank: int, seed: int = 0, n_passes: int = 4
) -> SVDResult:
    """Approximate the truncated SVD of the float32 sparse `matrix` minus its mean row `center`.

    This is `compute_randomized_svd` in one process, with implicit centring so that `matrix` stays
    sparse. It holds float32 arrays of shapes (n_samples, k) and (n_features, k), where
    k = rank + OVERSAMPLING.
    """
    rng = np.random.default_rng(seed)
    basis = rng.standard_normal((matrix.shape[1], rank + OVERSAMPLING), np.float32)
    for _ in range(n_passes):
        left = matrix @ basis
        left -= center @ basis
        left = _orthonormalize_columns(left).vectors
        basis = matrix.T @ left
        basis -= center[:, None] * left.sum(axis=0)
        values, basis = _orthonormalize_columns(basis)
    return SVDResult(values, basis).truncate_to(rank)


def _orthonormalize_columns(X: Array) -> SVDResult:
    """Return the singular values and the left singular vectors of the tall matrix `X`."""
    values, rotation = compute_svd_from_gram(_sum_grams(X, None, None, np.float64), 1e-10)
    return SVDResult(values, X @ (rotation / values).astype(X.dtype))
