"""The b-matching graph, in which no node has more than b = `n_neighbors` edges."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from dasklrr.config import GraphConfig
from dasklrr.graph.coefficient_affinities import build_absolute_graph
from dasklrr.graph.edges import Graph
from dasklrr.representation.coefficients import SparseCoefficients, from_padded
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

CANDIDATES_PER_EDGE = 3
MAX_RELATIVE_GAP = 1e-4
# The widths, in mean weights, over which `_solve_dual` successively smooths the hinge.
SMOOTHING_WIDTHS = (1e-1, 1e-2, 1e-3)


def build_matching_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    """Return the maximum-weight b-matching among each row's 3 b largest absolute coefficients."""
    b = config.n_neighbors
    graph = build_absolute_graph(fit, replace(config, links=CANDIDATES_PER_EDGE * b))
    A = from_padded(graph.targets.gather(), graph.weights.gather(), len(graph.targets))
    W = solve_b_matching(A.maximum(A.T), b)
    blocks = [W[span.start : span.stop] for span in graph.targets.spans]
    edges = SparseCoefficients.from_csr(graph.targets.with_blocks(blocks))
    return Graph(edges.columns, edges.values, recall=graph.recall)


def solve_b_matching(W: sp.csr_array, b: int) -> sp.csr_array:
    """Return P * W for the symmetric P that maximises sum(P * W) with 0 <= P <= 1, P 1 <= b.

    This is the linear relaxation of b-matching. Its vertices are integral except on odd cycles,
    whose edges have the value 1/2. The simplex method's time is far from linear in the edges, so
    it solves only for those whose reduced gain under approximate duals is near zero. That band
    widens until the relative duality gap is at most `MAX_RELATIVE_GAP`.
    """
    from scipy.optimize import linprog

    edges = sp.triu(W, k=1, format="coo")
    if not edges.nnz:
        return W
    coords = np.r_[edges.row, edges.col], np.tile(np.arange(edges.nnz), 2)
    incidence = sp.csc_array((np.ones(2 * edges.nnz), coords), (W.shape[0], edges.nnz))
    gain = edges.data / edges.data.mean(dtype=np.float64)
    duals = _solve_dual(incidence, gain, b)
    reduced_gain = gain - duals @ incidence
    bound, band = b * duals.sum() + np.maximum(reduced_gain, 0).sum(), SMOOTHING_WIDTHS[-1]
    while True:
        is_over_capacity = incidence @ (reduced_gain > band) > b
        is_contested = (reduced_gain > 0) & (is_over_capacity @ incidence > 0)
        is_free = (np.abs(reduced_gain) <= band) | is_contested
        fractions = np.where(is_free, 0.0, reduced_gain > 0)
        if is_free.any():
            capacity = b - incidence @ fractions
            solution = linprog(-gain[is_free], incidence[:, is_free], capacity, bounds=(0, 1))
            fractions[is_free] = np.round(2 * solution.x) / 2
        if gain @ fractions >= (1 - MAX_RELATIVE_GAP) * bound or is_free.all():
            break
        band *= 4
    edges.data = (edges.data * fractions).astype(W.dtype)
    return sp.csr_array(edges + edges.T)


def _solve_dual(incidence: sp.csc_array, gain: Array, b: int) -> Array:
    """Approximate the y >= 0 that minimises b sum(y) + sum_ij max(gain_ij - y_i - y_j, 0).

    This dual objective bounds the gain of any b-matching. L-BFGS-B minimises it with the hinge
    smoothed.
    """
    from scipy.optimize import Bounds, minimize

    def compute_objective(duals: Array, width: float) -> tuple[float, Array]:
        reduced_gain = gain - duals @ incidence
        fractions = np.clip(reduced_gain / width + 0.5, 0, 1)
        value = b * duals.sum() + fractions @ (reduced_gain + width * (1 - fractions) / 2)
        return value, b - incidence @ fractions

    duals = np.full(incidence.shape[0], 0.5)
    for width in SMOOTHING_WIDTHS:
        options = {"jac": True, "bounds": Bounds(0), "options": {"maxiter": 100}}
        duals = minimize(compute_objective, duals, (width,), "L-BFGS-B", **options).x
    return duals
