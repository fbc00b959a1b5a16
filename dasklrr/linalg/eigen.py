"""The lowest eigenpairs of L = I - N on a sharded graph, by Chebyshev-filtered subspace iteration.

Each round multiplies a block of vectors by a polynomial in L that damps all but the low end of the
spectrum, then applies the Rayleigh-Ritz procedure. The products need no reduction, the state is
one block of vectors, and repeated eigenvalues need no special handling.
"""

from typing import Any, NamedTuple

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks, broadcast_value, iter_tiles
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.sharded import MatrixShard, ShardedMatrix, multiply_shard
from dasklrr.linalg.svd import compute_svd_from_gram
from dasklrr.types import Array

# A round amplifies by at most cosh(GAIN), about 200: small enough for float32 Gram matrices.
FILTER_GAIN = 6.0
# Residuals are relative to the maximum of this and the largest requested eigenvalue. It bounds
# the polynomial degree, which would otherwise grow with the graph's diameter.
MIN_EIGENVALUE_SCALE = 5e-3
MAX_PRODUCTS = 2000

#: The coefficients (a, b) of each step of the Chebyshev recurrence.
type Steps = list[tuple[float, float]]


class Eigenpairs(NamedTuple):
    """Increasing eigenvalues, and orthonormal eigenvectors as columns."""

    values: Array
    vectors: RowBlocks[Array]
    convergence: Convergence


def choose_block_size(n_pairs: int) -> int:
    """Return the subspace dimension with which the lowest `n_pairs` converge quickly."""
    width = n_pairs + min(n_pairs // 2 + 6, n_pairs // 8 + 24)
    return width + -width % 4  # SciPy multiplies twice as fast if this is a multiple of 4


def compute_lowest_eigenpairs(
    N: ShardedMatrix,
    start: RowBlocks[Array],
    n_pairs: int,
    tol: float,
    max_products: int = MAX_PRODUCTS,
) -> Eigenpairs:
    """Compute the lowest eigenpairs of L = I - N, whose spectrum must lie in [0, 2].

    Takes two passes per product and three per round. With one shard, all products of a round take
    a single pass.

    Parameters
    ----------
    N : ShardedMatrix of shape (n_nodes, n_nodes)
        The normalised adjacency matrix.
    start : RowBlocks of shape (n_nodes, choose_block_size(n_pairs))
        Linearly independent initial vectors. Fewer suffice if they span an invariant subspace.
    n_pairs : int
        The number of eigenpairs.
    tol : float
        Stop when every |L x - value x| <= tol * max(values[-1], MIN_EIGENVALUE_SCALE).
    max_products : int
        Stop after the round that reaches this many products with `N`.

    Returns
    -------
    Eigenpairs
        `values` has shape (n_pairs,), and `vectors` has shape (n_nodes, n_pairs).

    References
    ----------
    Zhou, Saad, Tiago and Chelikowsky (2006): Chebyshev-filtered subspace iteration.
    """
    loop = IterationContext("eigenvectors")
    checkpoint: dict[str, Any] = loop.load_checkpoint() or {"X": start, "n_products": 0}
    while True:
        X = checkpoint["X"].rechunk(start.bounds).persist()
        n_products = checkpoint["n_products"] + 1
        LX, (mass, stiffness) = X.map_reduce(_compute_gram_matrices, N @ X)
        values, rotation = _solve_rayleigh_ritz(mass, stiffness)
        lowest = values[:n_pairs]
        X, squares = X.map_reduce(_rotate_basis, LX, broadcast_value(rotation), lowest)
        del LX
        gap = float(np.sqrt(squares.max()) / max(lowest[-1], MIN_EIGENVALUE_SCALE))
        if gap <= tol or n_products >= max_products:
            convergence = Convergence(gap <= tol, n_products, gap, "relative residual")
            return Eigenpairs(lowest, X.map(_take_first_columns, n_pairs), convergence)
        loop.progress(estimate_progress(gap / 100, tol / 100), f"{n_products} products")
        steps = _plan_chebyshev_steps(float(np.clip(values[-1], MIN_EIGENVALUE_SCALE / 2, 1.9)))
        X = _apply_filter(N, X, steps)
        checkpoint = loop.save_checkpoint({"X": X, "n_products": n_products + len(steps)})


def _compute_gram_matrices(X: Array, NX: Array) -> tuple[Array, Array]:
    """Return L X, and X'X stacked on X'L X. Using L, not N, keeps small eigenvalues accurate."""
    LX, grams = X - NX, np.zeros((2, X.shape[1], X.shape[1]))
    for tile in iter_tiles(len(X), 4096):
        grams[0] += X[tile].T @ X[tile]
        grams[1] += X[tile].T @ LX[tile]
    return LX, grams


def _solve_rayleigh_ritz(mass: Array, stiffness: Array) -> tuple[Array, Array]:
    """Solve `stiffness` v = value `mass` v, dropping numerically dependent directions."""
    scale = np.diag(mass) ** -0.5
    singular_values, directions = compute_svd_from_gram(mass * scale * scale[:, None], floor=1e-7)
    basis = scale[:, None] * directions / singular_values
    values, vectors = np.linalg.eigh(basis.T @ (stiffness + stiffness.T) @ basis / 2)
    return np.maximum(values, 0), basis @ vectors


def _rotate_basis(X: Array, LX: Array, rotation: Array, values: Array) -> tuple[Array, Array]:
    """Return the Ritz vectors, and the squared residuals of those that have `values`."""
    rotation, n_pairs = rotation.astype(X.dtype), len(values)
    X = X @ rotation
    residual = LX @ rotation[:, :n_pairs]
    residual -= X[:, :n_pairs] * values.astype(X.dtype)
    return X, np.einsum("ij,ij->j", residual, residual).astype(np.float64)


def _take_first_columns(X: Array, n_pairs: int) -> Array:
    return np.ascontiguousarray(X[:, :n_pairs])


def _plan_chebyshev_steps(cutoff: float) -> Steps:
    """Return (a, b) for each step X_next = a (N + cutoff / 2) X - b X_previous.

    Together they apply the Chebyshev polynomial that is minimal on L's interval [cutoff, 2].
    """
    half_width = 1 - cutoff / 2
    degree = max(int(FILTER_GAIN / np.arccosh((1 + cutoff / 2) / half_width)), 1)
    return [(1 / half_width, 0.0)] + [(2 / half_width, 1.0)] * (degree - 1)


def _run_chebyshev_steps(
    shard: MatrixShard, state: tuple[Array, Array], halo: Array, shift: float, steps: Steps
) -> tuple[Array, Array]:
    X, previous = state
    for a, b in steps:
        new = multiply_shard(shard, X, halo)
        for tile in iter_tiles(len(X), 2**16 // X.shape[1] + 1):
            rows = new[tile]
            rows += shift * X[tile]
            rows *= a
            if b:
                rows -= previous[tile]
        X, previous = new, X
    return X, previous


def _apply_filter(N: ShardedMatrix, X: RowBlocks[Array], steps: Steps) -> RowBlocks[Array]:
    shift, state = 1 - 1 / steps[0][0], X.zip(X)
    for batch in [steps] if len(X.spans) == 1 else [[step] for step in steps]:
        state = N.shards.map(_run_chebyshev_steps, state, N.halo(state.get_field(0)), shift, batch)
        state = state.persist()
    return state.get_field(0).persist()
