"""The solver's loop: singular value thresholding on the driver, between passes over the rows."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks, broadcast_value
from dasklrr.blocks.fusion import Broadcast
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.svd import (
    OVERSAMPLING,
    SVDResult,
    compute_svd_from_gram,
    compute_svd_from_sketch,
    extend_basis,
)
from dasklrr.preprocessing.features import LinearMap
from dasklrr.representation.coefficients import LowRankFactors
from dasklrr.representation.lrr.splitting import reduction, sweeps
from dasklrr.representation.lrr.splitting.certificate import Solution, certify_block, compute_bounds
from dasklrr.representation.lrr.splitting.initialization import MIN_GAIN, fit_initial_filter
from dasklrr.representation.lrr.splitting.reduction import DataBlock, Problem, Rotation
from dasklrr.representation.lrr.splitting.row_step import TAU
from dasklrr.representation.lrr.splitting.sweeps import FramedColumns, State, Threshold
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import get_label_codes
from dasklrr.types import Array

# After this many iterations without a smaller residual, switch to float64 and the exact SVD.
MAX_STALLED_ITERATIONS = 25


@dataclass
class SolverState:
    """The blocks of S, the frame of its unlabelled rows (None without labels), and the SVD of M."""

    data: RowBlocks[DataBlock]
    problem: Problem
    broadcast_problem: Broadcast[Problem]
    config: RepresentationConfig
    dtype: type
    blocks: RowBlocks[State]
    frame: Array | None
    svd: SVDResult
    randomized: bool = False

    @property
    def rank(self) -> int:
        return int((self.svd.values > TAU).sum())

    def _make_framed(self, columns: Array, frame: Array | None) -> FramedColumns:
        full = columns.astype(self.dtype)
        framed = full if frame is None else (frame.T @ columns).astype(self.dtype)
        return FramedColumns(full, framed)

    def _combine_products(
        self, framed: Array | None, full: Array | None, square: bool = True
    ) -> Array:
        """Return the unlabelled rows' product `framed`, mapped out of the frame, plus `full`."""
        if framed is not None and self.frame is not None:
            frame = self.frame[:, : len(framed)]
            framed = frame @ framed @ frame.T if square else frame @ framed
        return np.asarray(sum(part for part in (framed, full) if part is not None))

    def run_iteration(self, n_iter: int, svd_method: str) -> float:
        """Threshold (unless this is iteration 0), take the row step, and compute the SVD of M.

        Returns |J - T|_F. The randomized SVD starts from the last singular vectors, and doubles its
        sketch size, at one pass each time, until it finds values below the threshold.
        """
        threshold, Q = None, self.problem.Q
        if n_iter:
            s, V = self.svd.truncate_to(self.rank)
            shrink = self._make_framed(V * (1 - TAU / s), self.frame)
            threshold = Threshold(shrink, self._make_framed(V, Q))
            self.frame = None if Q is None else np.c_[Q, V - Q @ (Q.T @ V)]
        rng = np.random.default_rng([self.config.seed, n_iter])
        R, tol = self.problem.n_columns, self.config.tol / 10
        n_basis, residual = self.rank + 3 * OVERSAMPLING, 0.0
        while True:
            is_cheaper = max(512, 5 * n_basis) < R
            self.randomized = svd_method == "randomized" or (svd_method == "auto" and is_cheaper)
            basis = None
            if self.randomized:
                basis = extend_basis(self.svd.vectors[:, : n_basis - OVERSAMPLING], n_basis, rng)
            sketch = None if basis is None else self._make_framed(basis, self.frame)
            self.blocks, (framed, full, change) = self.data.map_reduce(
                sweeps.update_block, self.blocks, self.broadcast_problem, threshold, sketch, tol
            )
            product = self._combine_products(framed, full, square=basis is None)
            if basis is None:
                self.svd = compute_svd_from_gram(product)
            else:
                self.svd = compute_svd_from_sketch(basis, product)
            threshold, residual = None, residual + change
            if basis is None or n_basis >= min(self.rank + OVERSAMPLING, R):
                return float(np.sqrt(residual))
            n_basis *= 2

    def compute_certificate(self) -> tuple[RowBlocks[Solution], Array, float, float]:
        """Return the solution's blocks, A' embedding, the objective and the relative gap."""
        s, V = self.svd.truncate_to(self.rank)
        embed = self._make_framed(V * (np.sqrt(s - TAU) / s), self.frame)
        solution, sums = self.data.map_reduce(
            certify_block, self.blocks, self.broadcast_problem, embed, self.config.tol * 1e-4
        )
        objective, bound = compute_bounds(sums, self.problem.lam, self._combine_products)
        return solution, sums.cross, objective, max(1 - bound / objective, 0.0)


def solve_lrr(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig
) -> RepresentationFit:
    """Solve LRR, under the affine constraint if configured and the label constraint of `labels`.

    Passes: one or two for the SVD, one to rotate, one per iteration and one per certificate.
    """
    rotation = Rotation.fit(features, config.affine)
    codes = get_label_codes(features, labels)
    dtype = np.float32 if config.tol >= 1e-4 else np.float64
    data = features.map(reduction.make_data_block, codes, broadcast_value(rotation), dtype)
    data = data.persist()

    n_features = rotation.basis.shape[1]
    g, lam = fit_initial_filter(features, rotation, config, dtype)
    g = np.r_[g, [1.0] * config.affine]
    class_sizes = np.bincount(labels.codes) if labels else np.empty(0, int)
    problem = reduction.reduce_problem(data, rotation.values, lam, config.affine, class_sizes)
    broadcast_problem = broadcast_value(problem)
    leading = np.argsort(-g, kind="stable")[: (g > MIN_GAIN).sum() + 2 * OVERSAMPLING]
    V = np.eye(len(g))[:, leading] if problem.Q is None else problem.Q[:, leading]
    blocks = data.map(sweeps.initialize_state, broadcast_problem, g, config.tol / 10)
    svd = SVDResult(np.where(g[leading] > MIN_GAIN, g[leading] + TAU, 0), V)
    state = SolverState(data, problem, broadcast_problem, config, dtype, blocks, problem.Q, svd)

    solution, cross, objective, convergence = _run_iterations(state)
    weights = cross / rotation.values[:, None] ** 2
    matrix, center = rotation.basis @ weights[:n_features], rotation.center
    offset = np.zeros(state.rank) if center is None else weights[-1] - center @ matrix
    frame = np.empty((0, 0)) if state.frame is None else state.frame
    left = solution.map(attrgetter("left"))
    right = data.map(_compute_right_factor, broadcast_problem)
    return RepresentationFit(
        coefficients=LowRankFactors(left, right, codes, frame, problem.offsets),
        errors=solution.map(_rescale_errors, rotation.scale),
        embedding=solution.map(attrgetter("embedding")).persist(),
        embed=LinearMap(matrix, offset),
        lam=lam / rotation.scale,
        rank=state.rank,
        objective=objective,
        convergence=convergence,
        method=f"splitting, {'randomized' if state.randomized else 'exact'} SVD",
    )


def _run_iterations(state: SolverState) -> tuple[RowBlocks[Solution], Array, float, Convergence]:
    """Iterate to the tolerance; return the solution, A' embedding, the objective and the status.

    A certificate costs a few iterations, so one is computed only when the residual, times the
    ratio of gap to residual at the last certificate, predicts success.
    """
    config, context = state.config, IterationContext("solver")
    history, svd_method = [], config.svd
    ratio = 6.0 if state.frame is None else 1.5  # typical; it only times the first certificate
    if saved := context.load_checkpoint():
        history, ratio, svd_method = saved["history"], saved["ratio"], saved["svd"]
        state.blocks, state.svd = saved["state"], SVDResult(saved["values"], saved["vectors"])
        state.frame, state.dtype = saved.get("frame"), np.dtype(saved["dtype"]).type
    else:
        state.run_iteration(0, svd_method)
    while True:
        n_iter = len(history) + 1
        residual = state.run_iteration(n_iter, svd_method) / np.sqrt(max(state.rank, 1))
        history.append([n_iter, residual])
        expected_gap, is_last = residual * ratio, n_iter >= config.max_iter
        if expected_gap <= config.tol or is_last or n_iter % (4 * MAX_STALLED_ITERATIONS) == 0:
            solution, cross, objective, gap = state.compute_certificate()
            if gap <= config.tol or is_last:
                convergence = Convergence(gap <= config.tol, n_iter, gap, history=history)
                return solution, cross, objective, convergence
            del solution
            ratio, expected_gap = 1.1 * gap / max(residual, 1e-30), gap
        earlier = history[:-MAX_STALLED_ITERATIONS]
        if earlier and residual > 0.99 * earlier[-1][1]:
            state.blocks, state.dtype = state.blocks.map(_to_float64), np.float64
            svd_method = "exact"
        note = f"iteration {n_iter}, rank {state.rank}"
        context.progress(estimate_progress(expected_gap, config.tol), note)
        values = {"history": history, "ratio": ratio, "svd": svd_method}
        values |= state.svd._asdict() | ({} if state.frame is None else {"frame": state.frame})
        values |= {"state": state.blocks, "dtype": np.dtype(state.dtype).name}
        state.blocks = context.save_checkpoint(values)["state"]


def _to_float64(state: State) -> State:
    return tuple(part.astype(np.float64, copy=False) for part in state)


def _rescale_errors(solution: Solution, scale: float) -> Array:
    return solution.errors.astype(np.float64) * scale


def _compute_right_factor(block: DataBlock, problem: Problem) -> Array:
    """Return each row of its group's orthonormal factor U_g, padded with zeros."""
    if problem.Q is None:
        return block.unlabelled / problem.values.astype(block.unlabelled.dtype)
    U = np.zeros((len(block.order), len(problem.values)), block.unlabelled.dtype)
    for group, A, indices in block.iter_groups():
        Q = problem.Q[problem.offsets[group + 1] : problem.offsets[group + 2]]
        U[indices, : len(Q)] = (A / problem.values) @ (Q.T / (Q**2).sum(axis=1))
    return U
