"""CIL2: LSR with the correntropy (Welsch) loss, which is bounded for errors far above a width w.

It is solved by additive half-quadratic minimisation. The loss has a curvature of at most 1, so the
parabola that is tangent to it at the current error majorises it. Minimising that parabola is LSR on
the row minus its outlying part, and cannot increase the objective. The loss is not convex: the
result is a stationary point, reached from LSR's solution.
"""

import numpy as np

from dasklrr.blocks import IterationContext, MaxAccumulator, RowBlocks, broadcast_value, iter_tiles
from dasklrr.config import RepresentationConfig
from dasklrr.linalg.convergence import Convergence
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.representation.baselines.ridge.row_problem import (
    GroupSolver,
    RidgeProblem,
    make_free_index,
)
from dasklrr.types import Array


def solve_cil2(
    A: RowBlocks[Array],
    codes: RowBlocks[Array],
    ridge: RidgeProblem,
    width: float,
    config: RepresentationConfig,
) -> tuple[RowBlocks[tuple[Array, Array]], float, Convergence]:
    """Return blocks of (T, error norms), the objective and the convergence status, in one pass.

    The history holds the objective after each iteration; the first is LSR.
    """
    IterationContext("solver").progress(0, "half-quadratic minimisation")
    solution, sums = A.map_reduce(_solve_block, codes, broadcast_value(ridge), width, config)
    changes, n_iter, residual = sums[0], int(sums[1]), float(sums[2])
    objectives = np.cumsum([changes[i] for i in range(n_iter)]).tolist()
    history = [[i + 1, objective] for i, objective in enumerate(objectives)]
    measure = "relative residual of stationarity"
    convergence = Convergence(residual <= config.tol, n_iter, residual, measure, history)
    return solution, objectives[-1], convergence


def _solve_block(
    A: Array, codes: Array, ridge: RidgeProblem, width: float, config: RepresentationConfig
) -> tuple[tuple[Array, Array], tuple[dict[int, float], MaxAccumulator, MaxAccumulator]]:
    """Return (T, error norms) and (objective change by iteration, iterations, largest residual)."""
    T, changes, residual = np.zeros((len(A), len(ridge.B))), dict[int, float](), 0.0
    for code in np.unique(codes):
        solver, rows = ridge.build_solver(code), np.flatnonzero(codes == code)
        for tile in iter_tiles(len(rows)):
            A_tile = A[rows[tile]].astype(np.float64)
            T_tile, tile_residual = _solve_rows(A_tile, solver, ridge, width, config, changes)
            T[make_free_index(rows[tile], solver.free)] = T_tile
            residual = max(residual, tile_residual)
    sums = changes, MaxAccumulator(len(changes)), MaxAccumulator(residual)
    return (T.astype(A.dtype), ridge.compute_errors(A, T)), sums


def _solve_rows(
    A: Array,
    solver: GroupSolver,
    ridge: RidgeProblem,
    width: float,
    config: RepresentationConfig,
    changes: dict[int, float],
) -> tuple[Array, float]:
    """Iterate each row of `A` to a fixed point; return T and the largest relative residual.

    Each iteration's change of the objective is added to `changes`.
    """
    T, active = A @ solver.matrix, np.arange(len(A))
    objectives, residuals = np.zeros(len(A)), np.zeros(len(A))
    for i in range(config.max_iter):
        t, target = T[active], A[active]
        E = (target - t @ solver.B)[:, : ridge.n_features]
        loss = -np.expm1(-((E / width) ** 2) / 2)
        current = compute_squared_norms(t) / 2 + ridge.lam * width**2 * loss.sum(axis=1)
        changes[i] = changes.get(i, 0.0) + float((current - objectives[active]).sum())
        objectives[active] = current
        target[:, : ridge.n_features] -= loss * E
        next_t = target @ solver.matrix
        squared_steps = compute_squared_norms(next_t - t)
        residuals[active] = np.sqrt(squared_steps / np.maximum(2 * current, 1e-300))
        unconverged = residuals[active] > config.tol
        if not unconverged.any() or i + 1 == config.max_iter:
            break
        active = active[unconverged]
        T[active] = next_t[unconverged]
    return T, float(residuals.max())
