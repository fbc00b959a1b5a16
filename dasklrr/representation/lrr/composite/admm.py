"""ADMM, as two nested Douglas-Rachford splittings.

The outer one, on a state S, alternates singular value thresholding with the proximal step T of all
other terms. That step has no closed form, so it is approximated by a few warm-started sweeps of the
inner one, which, on a state (P, Q), alternates shrinking T and E with projecting on T B + E = A.
Sweeps do not couple rows and cost less than an SVD. The term tr T'LT is linearised at the last T.
"""

from dataclasses import dataclass

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks, broadcast_value, iter_tiles
from dasklrr.blocks.iteration import IterationState
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.svd import SVDResult
from dasklrr.representation.lrr.composite.certificate import Candidate, compute_certificate
from dasklrr.representation.lrr.composite.problem import DataBlock, Problem, State, prepare_input
from dasklrr.representation.lrr.composite.threshold import compute_svd_above, shrink_singular_values
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import Terms
from dasklrr.types import Array

TAU = 0.2
RELAXATION = 1.6
MIN_SWEEPS, MAX_SWEEPS = 2, 16
TILE_ROWS = 256


@dataclass(frozen=True)
class InnerSteps:
    """The step size on E, the projection's inverse matrix, and a diagonal majorant of 2 beta L."""

    error_step: float
    inverse: Array
    damping: Array | None

    @classmethod
    def from_problem(cls, problem: Problem) -> InnerSteps:
        error_step = TAU / problem.error_weight
        B = problem.B.astype(np.float64)
        diagonal = np.r_[np.full(problem.n_features, error_step), [0.0] * problem.terms.affine]
        inverse = np.linalg.inv(TAU * B.T @ B + np.diag(diagonal)).astype(problem.B.dtype)
        if problem.L is None:
            return cls(error_step, inverse, None)
        damping = 2 * problem.terms.beta * abs(problem.L).sum(axis=1)[:, None]
        return cls(error_step, inverse, damping)


def _initialize_state(block: DataBlock, problem: Problem) -> State:
    A, _ = block
    zeros = np.zeros((len(A), len(problem.B)), A.dtype)
    return zeros, zeros, zeros, np.zeros_like(A)


def _compute_reflection(state: State) -> Array:
    S, T, _, _ = state
    return 2 * T - S


def _update_state(
    block: DataBlock, state: State, problem: Problem, steps: InnerSteps, svd: SVDResult, sweeps: int
) -> tuple[State, Array]:
    """Return the next (S, T, P, Q), and the squared outer residual, inner residual and |T|_F."""
    (A, codes), (S, last_T, P, Q) = block, state
    B, d, sums = problem.B, problem.n_features, np.zeros(3)
    change = shrink_singular_values(_compute_reflection(state), svd, TAU) - last_T
    sums[0] = np.vdot(change, change)
    S, T, P, Q = S + RELAXATION * change, change, P.copy(), Q.copy()  # T reuses the buffer
    # T minimises its penalty plus a weighted sum of squared distances to S, P and the last T.
    anchor = S
    if steps.damping is not None:
        anchor = S + TAU * (steps.damping * last_T - problem.compute_gradient(last_T))
    for tile in iter_tiles(len(A), TILE_ROWS):
        weight = 0.5 if steps.damping is None else 1 / (2 + TAU * steps.damping[tile])
        interval = problem.compute_subdifferential(A[tile], codes[tile]).scale_by(TAU * weight)
        p, q = P[tile], Q[tile]
        for _ in range(sweeps):
            t = interval.apply_prox((anchor[tile] + p) * weight)
            e, step = problem.shrink_error(q, steps.error_step), t - p
            q[:, d:] = 0  # the affine column has no error: it only stores y
            y = (A[tile] - (t + step) @ B - (2 * e - q)) @ steps.inverse
            step += (TAU * y) @ B.T
            p += RELAXATION * step
            q += RELAXATION * (e - q + steps.error_step * y)
            q[:, d:] = steps.error_step * y[:, d:]
        T[tile] = t = interval.apply_prox((anchor[tile] + p) * weight)
        sums[1:] += np.vdot(step, step), np.vdot(t, t)
    return (S, T, P, Q), sums


def _extract_candidate(
    state: State, problem: Problem, steps: InnerSteps, svd: SVDResult, tol: float
) -> Candidate:
    """Return the primal-dual candidate of `state`.

    Under C >= 0 the multipliers' constraint violations all have one sign, and so add up in the
    spectral norm. Shrinking Y slightly removes most of them, and saves about a third of the
    iterations.
    """
    M, (_, T, _, Q) = _compute_reflection(state), state
    Y = (Q - problem.shrink_error(Q, steps.error_step)) / steps.error_step
    Y *= 1 - 0.4 * tol * problem.terms.nonnegative
    return Candidate(T, Y, (M - shrink_singular_values(M, svd, TAU)) / TAU)


def solve_composite(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Run ADMM until the relative duality gap is at most `config.tol`. An iteration is two passes.

    A certificate costs a few iterations, so one is computed when the residual, times the ratio of
    gap to residual at the last certificate, predicts success.
    """
    inputs = prepare_input(features, labels, config, terms)
    context = IterationContext("solver")
    data, problem = inputs.data, inputs.broadcast_problem
    steps = broadcast_value(InnerSteps.from_problem(inputs.problem))
    last: IterationState = context.load_checkpoint() or {
        "state": data.map(_initialize_state, problem),
        "values": np.empty(0),
        "vectors": inputs.problem.B[:, :0],
        "history": [],
        "sweeps": 4,
        "ratio": 0.12,
    }
    while True:
        n_iter, sweeps, ratio = len(last["history"]) + 1, last["sweeps"], last["ratio"]
        state, V = last["state"], last["vectors"]
        last_svd = broadcast_value(SVDResult(last["values"], V))
        state, sums = data.map_reduce(_update_state, state, problem, steps, last_svd, sweeps)
        outer, inner = np.sqrt(sums[:2] / max(sums[2], 1))
        seed = [config.seed, n_iter]
        svd = compute_svd_above(state.map(_compute_reflection), TAU, V, config.svd, seed)
        residual, rank = float(outer + inner), len(svd.values)
        history = [*last["history"], [n_iter, residual]]
        if residual * ratio <= config.tol or n_iter % 100 == 0 or n_iter >= config.max_iter:
            candidate = state.map(
                _extract_candidate, problem, steps, broadcast_value(svd), config.tol
            )
            solution, objective, gap = compute_certificate(inputs, candidate)
            if gap <= config.tol or n_iter >= config.max_iter:
                convergence = Convergence(gap <= config.tol, n_iter, gap, history=history)
                return inputs.build_fit(solution, objective, rank, convergence, "ADMM")
            ratio = min(1.05 * gap, 3 * config.tol) / max(residual, 1e-30)
        note = f"iteration {n_iter}, rank {rank}"
        context.progress(estimate_progress(residual * ratio, config.tol), note)
        sweeps += 1 if inner > 0.3 * outer else -1
        sweeps = min(max(sweeps, MIN_SWEEPS), MAX_SWEEPS)
        values = {"state": state, "history": history, "sweeps": sweeps, "ratio": ratio}
        last = context.save_checkpoint(values | svd._asdict())
