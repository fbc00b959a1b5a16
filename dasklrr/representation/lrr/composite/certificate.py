"""The duality gap of any iterate, in float64.

Let multipliers Y have a dual error norm of at most lam, and let Y B' = W + H + 2 beta L T, with
|W|_2 <= 1 and H in the subdifferential of the entrywise terms at zero. Then <Y, A> - beta tr T'LT
is a lower bound of the optimum. Y, W, H and T are scaled down together until they are feasible.
"""

from typing import NamedTuple

import numpy as np

from dasklrr.blocks import MaxAccumulator, RowBlocks
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.representation.lrr.composite.problem import DataBlock, Problem, Solution, SolverInput
from dasklrr.representation.terms import compute_magnitudes, find_forbidden_pairs
from dasklrr.types import Array


class Candidate(NamedTuple):
    """A block of the primal iterate T and of the multipliers Y and W. None need be feasible."""

    T: Array
    Y: Array
    W: Array


def compute_certificate(
    inputs: SolverInput, candidate: RowBlocks[Candidate]
) -> tuple[Solution, float, float]:
    """Return `candidate` made feasible, its objective and its relative gap, in one pass."""
    solution, sums = inputs.data.map_reduce(_certify_block, candidate, inputs.broadcast_problem)
    T_gram, W_gram, separable_terms, smoothness, linear_term, dual_norm = sums
    nuclear_norm = np.sqrt(np.maximum(np.linalg.eigvalsh(T_gram), 0)).sum()
    objective = float(nuclear_norm + separable_terms + smoothness)
    t = 1 / max(1, np.sqrt(np.linalg.eigvalsh(W_gram)[-1]), dual_norm / inputs.problem.lam)
    bound = t * linear_term - t * t * smoothness
    return solution, objective, float(np.clip(1 - bound / objective, 0, 1))


def _make_feasible(T: Array, codes: Array, problem: Problem) -> Array:
    """Zero the forbidden entries of `T`. If affine, scale each row of C to sum to 1.

    A row whose sum is below 0.5 is shifted instead.
    """
    free = ~find_forbidden_pairs(codes, problem.classes)
    T = T * free
    if not problem.terms.affine:
        return T
    ones = problem.B[:, -1].astype(np.float64)
    sums = T @ ones
    is_low = sums < 0.5
    shift = ones * free[is_low]
    T[is_low] += shift * ((1 - sums[is_low]) / (shift @ ones))[:, None]
    return T / np.where(is_low, 1, sums)[:, None]


def _certify_block(
    block: DataBlock, candidate: Candidate, problem: Problem
) -> tuple[tuple[Array, Array], tuple[Array, Array, float, float, float, MaxAccumulator]]:
    A, T, Y, W = (part.astype(np.float64) for part in (block[0], *candidate))
    codes, B, error = block[1], problem.B.astype(np.float64), problem.terms.error
    T = _make_feasible(T, codes, problem)
    E = (A - T @ B)[:, : problem.n_features]
    penalty = float((problem.compute_entry_weights(A) * np.abs(T)).sum())
    separable_terms = problem.lam * float(compute_magnitudes(E, error).sum()) + penalty
    H, smoothness = Y @ B.T - W, 0.0
    if problem.L is not None:
        gradient = problem.compute_gradient(T)
        H, smoothness = H - gradient, float(np.vdot(T, gradient)) / 2
    W += problem.compute_subdifferential(A, codes).apply_prox(H)
    dual_norm = MaxAccumulator(compute_magnitudes(Y[:, : problem.n_features], error).max())
    sums = T.T @ T, W.T @ W, separable_terms, smoothness, float(np.vdot(Y, A)), dual_norm
    return (T.astype(block[0].dtype), np.sqrt(compute_squared_norms(E))), sums
