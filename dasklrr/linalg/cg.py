"""Deflated conjugate gradients (CG) for (diag(a) - W) x = b on a sharded graph.

With S = diag(a)^(-1/2) and N = S W S, the system solved is (I - N) y = S b. The eigenvectors that
slow CG down are nearly constant on aggregates of strongly coupled nodes. Z has one column per
aggregate, and the coarse matrix E = Z'(I - N) Z is small enough to factorise. The preconditioner
r + Z E^-1 (N Z)' r is A-DEF2 of Tang, Nabben, Vuik and Erlangga (2009).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.csgraph import connected_components

from dasklrr.blocks import FetchPlan, IterationContext, RowBlocks
from dasklrr.blocks.arrays import compute_tile_rows, iter_tiles
from dasklrr.blocks.passes import limit_blas_threads
from dasklrr.linalg.aggregates import build_membership_matrix, multiply_membership
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.sharded import MatrixShard, ShardedMatrix, multiply_shard
from dasklrr.types import Array

MAX_ITER = 5000
# Relative residuals safely above the rounding error of each precision.
MIN_RESIDUAL: dict[type, float] = {np.float32: 1e-5, np.float64: 1e-14}
# Added to E, so that rounding cannot make it indefinite.
COARSE_SHIFT: dict[type, float] = {np.float32: 1e-5, np.float64: 1e-8}
# A component of E is singular if its null vector's Rayleigh quotient is below this.
SINGULARITY_THRESHOLD = 1e-7

#: The iterate x, the residual r and the search direction p. Checkpoints need a plain tuple.
type State = tuple[Array, Array, Array]
#: The aggregate id of each node, and its entry in Z.
type CoarseWeights = tuple[Array, Array]


class DeflatedSystem:
    """The positive semidefinite matrix diag(diagonal) - W, for solves with many right-hand sides.

    Parameters
    ----------
    W : ShardedMatrix of shape (n_nodes, n_nodes)
        Symmetric edge weights.
    diagonal : RowBlocks of shape (n_nodes,)
        Positive values. An infinite one fixes that node's solution at 0.

    References
    ----------
    Tang, Nabben, Vuik and Erlangga (2009): the A-DEF2 preconditioner.
    """

    def __init__(self, W: ShardedMatrix, diagonal: RowBlocks[Array]) -> None:
        self.W, self.scale = W, diagonal.map(np.power, -0.5).persist()
        self._operators: dict[type, _Operator] = {}

    def solve(
        self, rhs: RowBlocks[Array], tol: float, max_iter: int = MAX_ITER
    ) -> tuple[RowBlocks[Array], Convergence]:
        """Solve the system for every column of `rhs`.

        The solve starts in float32 if `tol` allows, and continues in float64 if rounding error
        keeps the residual above `tol`.

        Parameters
        ----------
        rhs : RowBlocks of shape (n_nodes, n_columns)
            The right-hand sides b.
        tol : float
            The bound on the true relative residual of (I - N) y = S b in the Frobenius norm,
            after each column of S b is L2-normalised.
        max_iter : int
            The maximum number of iterations, in both precisions together.

        Returns
        -------
        x : RowBlocks of shape (n_nodes, n_columns)
            The solution; an arbitrary one if the system is singular.
        convergence : Convergence
        """
        squares = rhs.reduce(_sum_column_squares, self.scale)
        norms = np.sqrt(np.where(squares > 0, squares, 1))
        norm, y, n_iter = np.sqrt(np.count_nonzero(squares) or 1), None, 0
        for dtype in (np.float64,) if tol < 1e-6 else (np.float32, np.float64):
            if dtype not in self._operators:
                self._operators[dtype] = _Operator.from_matrix(self.W, self.scale, dtype)
            A, b = self._operators[dtype], rhs.map(_scale_rhs, self.scale, norms, dtype)
            threshold = (0.9 * max(tol, MIN_RESIDUAL[dtype]) * norm) ** 2
            r = b if y is None else A.compute_residual(b, y)
            step, n_steps = _run_cg(A, r.persist(), threshold, norm**2, max_iter - n_iter)
            y = (step if y is None else y.map(np.add, step)).persist()
            n_iter += n_steps
            gap = np.sqrt(A.compute_residual(b, y).reduce(_compute_squared_norm)) / norm
            if gap <= tol or n_iter >= max_iter:
                break
        assert y is not None
        x = y.map(_unscale_solution, self.scale, norms)
        return x, Convergence(bool(gap <= tol), n_iter, float(gap), "relative residual")


class _Shard(NamedTuple):
    """A shard's rows of N, of Z and of N Z."""

    N: MatrixShard
    Z: sp.csr_array
    NZ: sp.csr_array


@dataclass(frozen=True)
class _Operator:
    """I - N in one precision, with the Cholesky factor of E."""

    shards: RowBlocks[_Shard]
    halo: FetchPlan
    factor: Any
    dtype: type

    @classmethod
    def from_matrix(cls, W: ShardedMatrix, scale: RowBlocks[Array], dtype: type) -> _Operator:
        ids, n_aggregates = W.aggregates
        volumes = ids.reduce(_sum_aggregate_volumes, scale, n_aggregates)
        norms = np.sqrt(np.where(volumes > 0, volumes, 1))
        weights = ids.map(_compute_coarse_weights, scale, norms).persist()
        N = W.scale_symmetrically(scale, dtype).shards
        shards, ZNZ = N.map_reduce(_build_operator_shard, weights, W.halo(weights), n_aggregates)
        del N  # frees the halo of `scale`
        E = sp.eye_array(n_aggregates) - ZNZ
        shift = COARSE_SHIFT[dtype] + _pin_null_space(E, volumes)
        E = (E + sp.diags_array(shift)).toarray(order="F")
        with limit_blas_threads():
            factor = cho_factor(E, True, overwrite_a=True, check_finite=False)
        return cls(shards, W.halo, factor, dtype)

    def solve_coarse(self, rhs: Array) -> Array:
        """Return E^-1 rhs."""
        with limit_blas_threads():  # idle BLAS threads would busy-wait during the next pass
            solved = cho_solve(self.factor, rhs, check_finite=False)
        return np.ascontiguousarray(solved, self.dtype)

    def compute_residual(self, b: RowBlocks[Array], y: RowBlocks[Array]) -> RowBlocks[Array]:
        """Return b - (I - N) y, lazily."""
        return self.shards.map(_compute_shard_residual, b, y, self.halo(y))


def _pin_null_space(E: sp.csr_array, volumes: Array) -> Array:
    """Return a diagonal shift of `E` that is 1 for one aggregate of each singular component.

    Without it, rounding error in the null space would grow without bound.
    """
    n_components, components = connected_components(E, directed=False)
    null_vector = np.sqrt(volumes)
    energy = np.bincount(components, null_vector * (E @ null_vector), n_components)
    is_singular = energy < SINGULARITY_THRESHOLD * np.bincount(components, volumes, n_components)
    first_ids = np.unique(components, return_index=True)[1]
    return np.bincount(first_ids[is_singular], minlength=len(volumes))


def _compute_sqrt_diagonal(scale: Array) -> Array:
    """Return sqrt(a) = 1 / scale, or 0 where a is infinite."""
    return np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 0)


def _sum_aggregate_volumes(ids: Array, scale: Array, n_aggregates: int) -> Array:
    return np.bincount(ids + 1, _compute_sqrt_diagonal(scale) ** 2, n_aggregates + 1)[1:]


def _compute_coarse_weights(ids: Array, scale: Array, norms: Array) -> CoarseWeights:
    return ids, _compute_sqrt_diagonal(scale) / norms[ids]


def _build_operator_shard(
    N: MatrixShard, local: CoarseWeights, halo: CoarseWeights, n_aggregates: int
) -> tuple[_Shard, sp.csr_array]:
    """Return the operator's shard and its term of Z' N Z, which is computed in float64."""
    Z, halo_Z = (build_membership_matrix(ids, n_aggregates, w) for ids, w in (local, halo))
    NZ, dtype = multiply_membership(N, Z, halo_Z), N.diagonal_block.dtype
    return _Shard(N, Z.astype(dtype), NZ.astype(dtype)), Z.T.tocsr() @ NZ


def _scale_rows(block: Array, scale: Array) -> Array:
    return block * scale.astype(block.dtype)[:, None]


def _sum_column_squares(block: Array, scale: Array) -> Array:
    scaled = _scale_rows(block, scale)
    return np.einsum("ij,ij->j", scaled, scaled, dtype=np.float64)


def _scale_rhs(block: Array, scale: Array, norms: Array, dtype: type) -> Array:
    return _scale_rows((block / norms.astype(dtype)).astype(dtype, "C", copy=False), scale)


def _unscale_solution(y: Array, scale: Array, norms: Array) -> Array:
    return _scale_rows(y * norms.astype(y.dtype), scale)


def _compute_squared_norm(block: Array) -> float:
    return float(_compute_inner_products((block, block))[0])


def _compute_inner_products(*pairs: tuple[Array, Array]) -> Array:
    """Return the inner product of each of `pairs`, accumulating over tiles in float64."""
    n_rows, n_columns = pairs[0][0].shape
    total = np.zeros(len(pairs))
    for tile in iter_tiles(n_rows, compute_tile_rows(n_columns)):
        total += [np.vdot(a[tile], b[tile]) for a, b in pairs]
    return total


def _compute_shard_residual(shard: _Shard, b: Array, y: Array, halo: Array) -> Array:
    product = multiply_shard(shard.N, y.astype(b.dtype, copy=False), halo)
    product -= y
    return np.add(product, b, out=product)


def _restrict_block(shard: _Shard, r: Array) -> Array:
    """Return the shard's term of Z' r."""
    return (shard.Z.T @ r).astype(np.float64)


def _initialize_state(shard: _Shard, b: Array, c: Array) -> tuple[State, tuple[Array, float]]:
    """Return the state at x = Z c, with a placeholder for p, and the terms of (N Z)' r, |r|^2."""
    x, r = shard.Z @ c, shard.NZ @ c
    r += b
    r -= x
    return (x, r, r), (_restrict_residual(shard, (x, r)), _compute_squared_norm(r))


def _restrict_residual(shard: _Shard, state: tuple[Array, ...]) -> Array:
    """Return the shard's term of (N Z)' r, where r is `state[1]`."""
    return (shard.NZ.T @ state[1]).astype(np.float64)


def _update_state(
    shard: _Shard, state: State, q: Array, alpha: float, beta: float, c: Array
) -> State:
    """Compute x += alpha p, r -= alpha q and p = r + Z c + beta p, tile by tile."""
    old_x, old_r, old_p = state
    x, r, p = np.empty_like(q), np.empty_like(q), shard.Z @ c
    for tile in iter_tiles(len(x), compute_tile_rows(x.shape[1])):
        p[tile] += np.multiply(old_p[tile], beta, out=x[tile])
        np.add(np.multiply(old_p[tile], alpha, out=x[tile]), old_x[tile], out=x[tile])
        p[tile] += np.add(np.multiply(q[tile], -alpha, out=r[tile]), old_r[tile], out=r[tile])
    return x, r, p


def _apply_operator(
    shard: _Shard, state: State, halo: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Return q = (I - N) p, and the terms of the next step's inner products, Z' q and (N Z)' q."""
    _, r, p = state
    q = multiply_shard(shard.N, p, halo)
    np.subtract(p, q, out=q)
    dots = _compute_inner_products((p, q), (p, r), (q, r), (q, q), (r, r))
    return q, (dots, _restrict_block(shard, q), _restrict_residual(shard, (p, q)))


def _extract_solution(state: State, alpha: float) -> Array:
    return state[0] + alpha * state[2]


def _run_cg(
    A: _Operator, b: RowBlocks[Array], threshold: float, initial: float, max_iter: int
) -> tuple[RowBlocks[Array], int]:
    """Solve A x = b until |r|^2 <= `threshold`; return x and the number of iterations.

    All columns share their step sizes, as if they were one vector. Each iteration has one
    reduction. Progress is reported relative to the squared norm `initial`.
    """
    loop, state = IterationContext("propagation"), None
    if not (checkpoint := loop.load_checkpoint()):
        c = A.solve_coarse(A.shards.reduce(_restrict_block, b))
        state, (NZr, squares) = A.shards.map_reduce(_initialize_state, b, c)
        if squares <= threshold:
            return state.get_field(0), 0
        c = A.solve_coarse(NZr)
        state = A.shards.map(_update_state, state, state.get_field(1), 0.0, 0.0, c).persist()
        checkpoint = {"state": state, "n_iter": 0}
    bounds = b.bounds
    del b
    while True:
        if checkpoint["state"] is not state:  # read from storage, possibly with other bounds
            state = checkpoint["state"].rechunk(bounds).persist()
            NZr = A.shards.reduce(_restrict_residual, state)
        assert state is not None
        n_iter = checkpoint["n_iter"] + 1
        q, (dots, Zq, NZq) = A.shards.map_reduce(_apply_operator, state, A.halo(state.get_field(2)))
        pq, pr, qr, qq, rr = dots.tolist()
        alpha = pr / pq if pq > 0 else 0.0
        # An upper bound on the next |r|^2 that allows for rounding error.
        squares = rr * (1 + MIN_RESIDUAL[A.dtype]) - 2 * alpha * qr + alpha**2 * qq
        if squares <= threshold or n_iter >= max_iter or not alpha:
            return state.map(_extract_solution, alpha), n_iter
        NZr = NZr - alpha * NZq
        c = A.solve_coarse(NZr)
        beta = (alpha * qq - qr - float(np.vdot(c, Zq))) / pq
        state = A.shards.map(_update_state, state, q, alpha, beta, c).persist()
        del q
        fraction = estimate_progress(squares / initial, threshold / initial)
        loop.progress(fraction, f"iteration {n_iter}")
        checkpoint = loop.save_checkpoint({"state": state, "n_iter": n_iter})
