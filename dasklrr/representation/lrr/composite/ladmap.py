"""LADMAP: Algorithm 1 of Zhuang et al. (2017), after Lin, Liu and Su (2011).

Every iterate lies in the span of U, so iterating on T = C U gives the paper's own iterates
without an n x n array. T is stored as P V', with P in row blocks. A block's state is P, E, the
multipliers Y of T B + E = A, and the multipliers Z of its labelled rows' forbidden entries.

The threshold is 1 / (beta eta), and eta grows with the number of rows. So beta is measured in units
of lam, which falls with it, and the label constraint's weight is a fraction of eta. That only
rescales the constraints; with the paper's fixed constants the iteration count would grow faster
than the number of rows.
"""

from typing import NamedTuple

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks
from dasklrr.blocks.iteration import IterationState
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.svd import SVDResult
from dasklrr.representation.lrr.composite.certificate import Candidate, compute_certificate
from dasklrr.representation.lrr.composite.problem import DataBlock, Problem, State, prepare_input
from dasklrr.representation.lrr.composite.threshold import compute_svd_above
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import Terms, find_forbidden_pairs
from dasklrr.types import Array

# The paper's beta_0 and beta_max, in units of lam, and rho_0. Its epsilon_2 is `tol` / 100.
INITIAL_PENALTY, MAX_PENALTY, PENALTY_GROWTH = 0.5, 1e4, 1.5
LABEL_WEIGHT = 0.1
CERTIFY_EVERY = 25


class StepParams(NamedTuple):
    """The right factor V, the penalty beta, and eta, which bounds the squared operator norm."""

    V: Array
    beta: float
    eta: float
    label_weight: float


def _initialize_state(block: DataBlock, problem: Problem) -> State:
    A, codes = block
    return A[:, :0], 0 * A, 0 * A, np.zeros(((codes >= 0).sum(), len(problem.B)))


def _compute_residuals(
    block: DataBlock, P: Array, V: Array, problem: Problem
) -> tuple[Array, Array]:
    """Return A - T B, and the labelled rows' forbidden entries of T = P V'."""
    A, codes = block
    labelled = codes >= 0
    forbidden = P[labelled] @ V.T * find_forbidden_pairs(codes[labelled], problem.classes)
    return A - P @ (V.T @ problem.B), forbidden


def _take_gradient_step(
    block: DataBlock, state: State, problem: Problem, params: StepParams
) -> Array:
    """Return the matrix to threshold (equation 4)."""
    (P, E, Y, Z), (V, beta, eta, label_weight) = state, params
    misfit, forbidden = _compute_residuals(block, P, V, problem)
    M = P @ V.T + ((Y / beta + misfit - E) / eta) @ problem.B.T
    M[block[1] >= 0] -= (Z / beta + label_weight * forbidden) / eta
    return M


def _update_state(
    block: DataBlock, state: State, M: Array, problem: Problem, params: StepParams, svd: SVDResult
) -> tuple[State, Array]:
    """Apply equations 5, 7 and 8, given the part of M's `svd` that is above the threshold.

    Returns the next state, and the squared norms of T's and E's changes and of the two residuals.
    """
    (last_P, last_E, Y, Z), (last_V, beta, eta, label_weight), (values, V) = state, params, svd
    P = M @ V * (1 - 1 / (beta * eta) / values)
    misfit, forbidden = _compute_residuals(block, P, V, problem)
    E = problem.shrink_error(misfit + Y / beta, 1 / beta)
    residual, change = misfit - E, P @ V.T - last_P @ last_V.T
    squares = [np.vdot(part, part) for part in (change, E - last_E, residual, forbidden)]
    return (P, E, Y + beta * residual, Z + beta * label_weight * forbidden), np.array(squares)


def _extract_candidate(block: DataBlock, state: State, problem: Problem, V: Array) -> Candidate:
    P, _, Y, Z = state
    W = Y @ problem.B.T
    W[block[1] >= 0] -= Z
    return Candidate(P @ V.T, Y, W)


def solve_ladmap(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Run LADMAP until the relative duality gap is at most `config.tol`.

    The paper's stopping rule, a small step, does not imply a small gap. An iteration is three
    passes; each widening of the partial SVD and each certificate is one more.
    """
    inputs = prepare_input(features, labels, config, terms)
    context = IterationContext("solver")
    data, problem, B = inputs.data, inputs.broadcast_problem, inputs.problem.B
    spectral_norm = np.linalg.norm(B[:, : inputs.problem.n_features], 2)
    squared_norm = float(spectral_norm**2 + len(data) * terms.affine)
    label_weight, beta_unit = LABEL_WEIGHT * squared_norm, inputs.problem.error_weight
    eta, data_norm = squared_norm + label_weight, float(np.linalg.norm(B))
    svd_method = "randomized" if config.svd == "auto" else config.svd
    last: IterationState = context.load_checkpoint() or {
        "state": data.map(_initialize_state, problem),
        "V": B[:, :0],
        "beta": INITIAL_PENALTY * beta_unit,
        "n_iter": 0,
        "history": [],
    }
    while True:
        beta, n_iter, history = last["beta"], last["n_iter"] + 1, last["history"]
        params, threshold = StepParams(last["V"], beta, eta, label_weight), 1 / (beta * eta)
        M = data.map(_take_gradient_step, last["state"], problem, params).persist()
        svd = compute_svd_above(M, threshold, params.V, svd_method, [config.seed, n_iter])
        V, rank = svd.vectors, len(svd.values)
        state, squares = data.map_reduce(_update_state, last["state"], M, problem, params, svd)
        step = beta / beta_unit * np.sqrt(max(eta * squares[0], squares[1])) / data_norm
        growth = PENALTY_GROWTH if step <= config.tol / 100 else 1
        beta = min(MAX_PENALTY * beta_unit, beta * growth)
        if n_iter % CERTIFY_EVERY == 0 or n_iter >= config.max_iter:
            solution, objective, gap = compute_certificate(
                inputs, data.map(_extract_candidate, state, problem, V)
            )
            history = [*history, [n_iter, float(np.sqrt(squares[2:].sum()) / data_norm)]]
            if gap <= config.tol or n_iter >= config.max_iter:
                convergence = Convergence(gap <= config.tol, n_iter, gap, history=history)
                method = f"LADMAP, {svd_method} SVD"
                return inputs.build_fit(solution, objective, rank, convergence, method)
            context.progress(estimate_progress(gap, config.tol), f"iteration {n_iter}, rank {rank}")
        last = {"state": state, "V": V, "beta": beta, "n_iter": n_iter, "history": history}
        last = context.save_checkpoint(last)
