"""The inexact augmented Lagrange multiplier (ALM) method: Algorithm 1 of Peng et al. (2018).

A copy J of T carries the nuclear norm. An iteration thresholds J, solves a ridge regression for T
(which meets the label constraint), shrinks E, and updates the multipliers Y of T B + E = A and W of
T = J. A block's state is (T, E, Y, W).

The rows' scale is arbitrary, since lam can compensate for it. It is chosen to weight T B + E = A by
about lam, which keeps the iteration count from growing with the number of rows.
"""

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks, broadcast_value, require_memory
from dasklrr.blocks.iteration import IterationState
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.svd import SVDResult
from dasklrr.representation.baselines.ridge import row_problem
from dasklrr.representation.lrr.composite.certificate import Candidate, compute_certificate
from dasklrr.representation.lrr.composite.problem import DataBlock, Problem, State, prepare_input
from dasklrr.representation.lrr.composite.threshold import compute_svd_above, shrink_singular_values
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import Terms
from dasklrr.types import Array

# The paper's mu, its maximum and rho. A large maximum stalls the iterates short of the optimum.
INITIAL_PENALTY, MAX_PENALTY, PENALTY_GROWTH = 1.0, 5.0, 1.1
CERTIFY_EVERY = 10

type Solvers = dict[int, row_problem.GroupSolver]


def _initialize_state(block: DataBlock, problem: Problem) -> State:
    A, _ = block
    zeros = np.zeros((len(A), len(problem.B)))
    return zeros, 0 * A, 0 * A, zeros


def _compute_threshold_input(state: State, mu: float) -> Array:
    T, _, _, W = state
    return T + W / mu


def _update_state(
    block: DataBlock, state: State, problem: Problem, solvers: Solvers, svd: SVDResult, mu: float
) -> tuple[State, float]:
    """Take the paper's steps 2 to 5; return the next state and |T - J|_F^2."""
    (A, codes), (_, E, Y, W), nu = block, state, mu * problem.error_weight
    J = shrink_singular_values(_compute_threshold_input(state, mu), svd, 1 / mu)
    T = row_problem.solve_ridge_rows(A - E + Y / nu, J - W / mu, codes, solvers.__getitem__)
    residual = A - T @ problem.B
    E = problem.shrink_error(residual + Y / nu, 1 / nu)
    return (T, E, Y + nu * (residual - E), W + mu * (T - J)), float(np.vdot(T - J, T - J))


def _extract_candidate(state: State) -> Candidate:
    T, _, Y, W = state
    return Candidate(T, Y, W)


def solve_alm(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Run ALM to a relative duality gap of `config.tol`. An iteration is two passes."""
    inputs = prepare_input(features, labels, config, terms)
    context = IterationContext("solver")
    data, problem, B = inputs.data, inputs.broadcast_problem, inputs.problem.B
    ridge = row_problem.RidgeProblem(B, inputs.problem.classes, inputs.problem.error_weight, False)
    require_memory(ridge.estimate_solver_bytes(), "alm with these labels", "use solver auto")
    codes = {-1, *(labels.codes if labels else ())}
    solvers = broadcast_value({code: ridge.build_solver(code) for code in codes})
    last: IterationState = context.load_checkpoint() or {
        "state": data.map(_initialize_state, problem),
        "V": B[:, :0],
        "mu": INITIAL_PENALTY,
        "history": [],
    }
    while True:
        mu, n_iter = last["mu"], len(last["history"]) + 1
        M = last["state"].map(_compute_threshold_input, mu)
        svd = compute_svd_above(M, 1 / mu, last["V"], config.svd, [config.seed, n_iter])
        state, squared_residual = data.map_reduce(
            _update_state, last["state"], problem, solvers, broadcast_value(svd), mu
        )
        history, rank = [*last["history"], [n_iter, squared_residual**0.5]], len(svd.values)
        if n_iter % CERTIFY_EVERY == 0 or n_iter >= config.max_iter:
            solution, objective, gap = compute_certificate(inputs, state.map(_extract_candidate))
            if gap <= config.tol or n_iter >= config.max_iter:
                convergence = Convergence(gap <= config.tol, n_iter, gap, history=history)
                return inputs.build_fit(solution, objective, rank, convergence, "inexact ALM")
            context.progress(estimate_progress(gap, config.tol), f"iteration {n_iter}, rank {rank}")
        mu = min(PENALTY_GROWTH * mu, MAX_PENALTY)
        last = context.save_checkpoint(
            {"state": state, "V": svd.vectors, "mu": mu, "history": history}
        )
