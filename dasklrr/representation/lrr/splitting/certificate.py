"""The duality gap, in float64 and over all singular values, and the solution that it certifies.

Any multipliers y with |y_i| <= lam and |T - S|_2 <= tau bound the optimum from below by
sum_i <y_i, a_i>; the row step's own are scaled down until they are feasible.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from dasklrr.blocks import MaxAccumulator, iter_tiles
from dasklrr.blocks.reductions import add_partials
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.linalg.svd import compute_gram_product
from dasklrr.representation.lrr.splitting.reduction import DataBlock, Problem
from dasklrr.representation.lrr.splitting.row_step import TAU
from dasklrr.representation.lrr.splitting.sweeps import (
    FramedColumns,
    RowStep,
    State,
    compute_labelled_step,
    compute_unlabelled_step,
    join_columns,
)
from dasklrr.types import Array

type Basis = Literal["framed", "full"]


class Solution(NamedTuple):
    """A block of the solution, in input order. `LowRankFactors` defines how `left` is packed."""

    left: Array
    errors: Array
    embedding: Array


class CertificateSums(NamedTuple):
    """The certificate's partial sums.

    `T` and `delta` hold the Gram matrices of T and T - S: "framed" for the unlabelled rows, "full"
    for the labelled. `linear` is sum_i <y_i, a_i>, `max_norm` the largest |y_i|, and `cross` is
    A' embedding.
    """

    T: dict[Basis, Array]
    delta: dict[Basis, Array]
    errors: float
    linear: float
    max_norm: MaxAccumulator
    cross: Array


def certify_block(
    block: DataBlock, state: State, problem: Problem, embed: FramedColumns, tol: float
) -> tuple[Solution, CertificateSums]:
    """Repeat the row step in float64; return T, its errors, the embedding M @ embed, and sums."""
    z, u, roots, S, labelled_roots = state
    n_dims, n_features = z.shape[1], z.shape[1] - problem.affine
    n_rows = len(block.order)
    n_packed = n_dims + max(u.shape[1], n_dims * (problem.Q is not None))
    out = Solution(
        np.zeros((n_rows, n_packed), z.dtype),
        np.empty(n_rows, z.dtype),
        np.empty((n_rows, embed.full.shape[1]), np.float32),
    )

    def record_rows(
        indices: Array, A: Array, T: Array, step: RowStep, TQ: Array, key: Basis
    ) -> CertificateSums:
        """Write the errors and the embedding of the rows `indices`; return their partial sums."""
        errors = np.sqrt(compute_squared_norms((A - TQ * problem.values)[:, :n_features]))
        M = T.astype(z.dtype)
        M[:, : step.delta.shape[1]] += step.delta
        out.errors[indices] = errors
        out.embedding[indices] = embedding = M @ getattr(embed, key)
        return CertificateSums(
            {key: compute_gram_product(T)},
            {key: compute_gram_product(step.delta)},
            float(errors.sum()),
            float(np.vdot(step.y, step.rows)),
            MaxAccumulator(np.sqrt(compute_squared_norms(step.y[:, :n_features]).max())),
            (A.T @ embedding).astype(np.float64),
        )

    total: CertificateSums | None = None
    for tile in iter_tiles(len(z), min(max(512, 2 * n_dims), 2048)):
        A, start, indices = block.unlabelled[tile], z[tile].astype(np.float64), block.order[tile]
        step = compute_unlabelled_step(A, start, roots[tile].astype(np.float64), problem, tol)
        T = join_columns(start + step.delta, u[tile])
        out.left[indices, : T.shape[1]] = T
        total = add_partials(total, record_rows(indices, A, T, step, T[:, :n_dims], "framed"))
    if len(S) and problem.Q is not None:
        start, indices = S.astype(np.float64), block.order[len(z) :]
        step = compute_labelled_step(block, start, labelled_roots.astype(np.float64), problem, tol)
        T = start + step.delta
        for group, rows in block.get_class_slices():
            free = problem.steps[group].free
            out.left[indices[rows], : len(free)] = T[rows, free]
        sums = record_rows(indices, block.labelled, T, step, T @ problem.Q, "full")
        total = add_partials(total, sums)
    assert total is not None
    return out, total


def compute_bounds(
    sums: CertificateSums, lam: float, combine: Callable[[Array | None, Array | None], Array]
) -> tuple[float, float]:
    """Return T's objective and a lower bound of the optimum.

    `combine` joins the unlabelled and the labelled rows' Gram matrices into one.
    """

    def compute_singular_values(grams: dict[Basis, Array]) -> Array:
        squares = np.linalg.eigvalsh(combine(grams.get("framed"), grams.get("full")))
        return np.sqrt(np.maximum(squares, 0))

    objective = compute_singular_values(sums.T).sum() + lam * sums.errors
    excess = max(1, compute_singular_values(sums.delta).max() / TAU, sums.max_norm / lam)
    return float(objective), float(sums.linear / excess)
