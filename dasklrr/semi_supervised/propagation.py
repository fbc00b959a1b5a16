"""The propagation methods. Each is one system (diag(a) - W) F = B, solved for all classes.

With D the degrees, Y the one-hot labels and P the indicator of the labelled nodes:

    lgc       F = (1 - alpha) (I - alpha D^-1/2 W D^-1/2)^-1 Y        Zhou et al. 2004
    harmonic  (D - W) F = 0 off the labelled nodes, F = Y on them     Zhu et al. 2003
    poisson   (D - W) F = Y - mean Y in each component, 1'D F = 0     Calder et al. 2020
    smooth    minimise tr F'(1.001 D - W) F + |P (F - Y + mean Y)|^2 / noise,  1'D F = 0
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, iter_tiles
from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning
from dasklrr.graph.sharded import LabelledNodes, ShardedGraph, scatter_to_nodes
from dasklrr.labels import Labels
from dasklrr.linalg import cg
from dasklrr.linalg.aggregates import build_membership_matrix
from dasklrr.linalg.components import copy_from_nearest
from dasklrr.linalg.convergence import Convergence
from dasklrr.types import Array

SHIFT = 1e-3
# Solves stop at this residual, relative to the labels' smooth part. Scores under three times that
# fraction of the mean are mostly error. `smooth` rescales small scores anyway, so it needs less.
RESIDUAL, SMOOTH_RESIDUAL = 0.003, 0.03
BATCH_COLUMNS = 40
MAX_EXACT_NODES = 500
# In `smooth`, a node whose total score is below this fraction of the mean is rescaled to it.
MIN_MASS = 0.25


@dataclass(frozen=True)
class PropagationScores:
    """Class `scores` of shape (n_samples, n_classes), zero for rows that are not `reached`."""

    scores: RowBlocks[Array]
    reached: RowBlocks[Array]
    convergence: Convergence


class _System:
    """The solves of one propagation, a batch of classes at a time to bound memory."""

    def __init__(
        self, graph: ShardedGraph, labelled: LabelledNodes, tol: float | None, residual: float
    ) -> None:
        self.graph, self.labelled, self.degrees = graph, labelled, graph.degrees
        # Labels are point sources: only this fraction of their norm lies in the smooth modes.
        smooth_fraction = np.sqrt(len(labelled.nodes) / len(self.degrees))
        is_small = len(self.degrees) <= MAX_EXACT_NODES
        self.tol = tol or (1e-10 if is_small else residual * smooth_fraction)
        self.resolution = min(3 * self.tol / smooth_fraction, 0.1)
        self.reached = graph.components.map(np.isin, np.unique(labelled.components)).persist()
        self.mass = scatter_to_nodes(labelled.nodes, labelled.mass, self.degrees)
        self.statuses: list[Convergence] = []

    def scatter_values(self, values: Array | sp.csr_array) -> RowBlocks[Array]:
        dense = values if isinstance(values, np.ndarray) else values.toarray()
        dtype = np.float32 if self.tol >= 1e-6 else np.float64
        return scatter_to_nodes(self.labelled.nodes, dense.astype(dtype), self.degrees)

    def solve(
        self, diagonal: RowBlocks[Array], rhs: Callable[[slice], RowBlocks[Array]]
    ) -> RowBlocks[Array]:
        system, batches = cg.DeflatedSystem(self.graph.W, diagonal), []
        for columns in iter_tiles(self.labelled.Y.shape[1], BATCH_COLUMNS):
            x, status = system.solve(rhs(columns), self.tol)
            batches.append(x.persist())
            self.statuses.append(status)
        return batches[0].zip(*batches[1:]).map(_concatenate_columns)

    def impute_unresolved(self, F: RowBlocks[Array]) -> RowBlocks[Array]:
        """Replace scores in `F` >= 0 below the solver's resolution by the nearest resolved ones.

        Scores decay with the hops from a label, so this matters on graphs of large diameter.
        """
        total, count = F.reduce(_sum_scores, self.reached)
        floor = self.resolution * total / count
        is_resolved, n_unresolved = F.map_reduce(_mark_resolved, self.reached, self.mass, floor)
        return copy_from_nearest(self.graph.W, F, is_resolved) if n_unresolved else F


def _concatenate_columns(blocks: tuple[Array, ...]) -> Array:
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


def _sum_rows(F: Array) -> Array:
    return F @ np.ones(F.shape[1], F.dtype)


def _sum_scores(F: Array, reached: Array) -> tuple[float, int]:
    return float(F.sum(dtype=np.float64)), int(reached.sum())


def _mark_resolved(F: Array, reached: Array, mass: Array, floor: float) -> tuple[Array, int]:
    is_resolved = (_sum_rows(F) > floor) | (mass > 0)
    return is_resolved, int((reached & ~is_resolved).sum())


def _solve_lgc(system: _System, config: ModelConfig, noise: float | None) -> RowBlocks[Array]:
    alpha, labelled = config.alpha, system.labelled
    weights = np.sqrt(system.degrees.take(labelled.nodes)) * (1 - alpha) / alpha
    B = sp.diags_array(weights) @ labelled.Y
    x = system.solve(system.degrees.map(np.divide, alpha), lambda c: system.scatter_values(B[:, c]))
    return system.impute_unresolved(x.map(_scale_by_sqrt_degrees, system.degrees).persist())


def _scale_by_sqrt_degrees(x: Array, degrees: Array) -> Array:
    return np.maximum(x, 0) * np.sqrt(degrees).astype(x.dtype)[:, None]


def _solve_harmonic(system: _System, config: ModelConfig, noise: float | None) -> RowBlocks[Array]:
    Y = sp.diags_array(1 / system.labelled.mass) @ system.labelled.Y
    diagonal = system.degrees.map(_pin_labelled_nodes, system.mass)
    x = system.solve(diagonal, lambda c: system.graph.W @ system.scatter_values(Y[:, c]))
    entries = x.partition_indices(system.labelled.nodes, Y)
    return system.impute_unresolved(x.map(np.maximum, 0).map(_add_sparse, entries).persist())


def _pin_labelled_nodes(degrees: Array, mass: Array) -> Array:
    return np.where(mass > 0, np.inf, degrees)


def _add_sparse(x: Array, entries: tuple[Array, sp.csr_array]) -> Array:
    x = x.copy()
    x[entries[0]] += entries[1].toarray()
    return x


def _solve_poisson(system: _System, config: ModelConfig, noise: float | None) -> RowBlocks[Array]:
    labelled = system.labelled
    component_ids, member = np.unique(labelled.components, return_inverse=True)
    totals = sp.csr_array((np.ones(len(member)), (member, np.arange(len(member))))) @ labelled.Y
    priors = sp.diags_array(1 / totals.sum(axis=1)) @ totals
    B = labelled.Y - sp.diags_array(labelled.mass) @ priors[member]
    is_pure = np.diff(priors.indptr) == 1
    B = sp.diags_array(1.0 * ~is_pure[member]) @ B
    x = system.solve(system.degrees, lambda c: system.scatter_values(B[:, c]))
    indices = system.graph.components.map(_index_components, component_ids)
    sums, volumes = x.reduce(_sum_by_component, indices, system.degrees, len(component_ids))
    # A component with labels of one class has no sources: give it that class.
    offsets = np.where(is_pure[:, None], priors.toarray(), -sums / volumes[:, None])
    return x.map(_add_offsets, indices, np.r_[offsets, 0 * offsets[:1]])


def _index_components(components: Array, ids: Array) -> Array:
    """Return the index of each of `components` in the sorted `ids`, or -1."""
    return np.where(np.isin(components, ids), np.searchsorted(ids, components), -1)


def _sum_by_component(x: Array, indices: Array, degrees: Array, count: int) -> tuple[Array, Array]:
    weighted = build_membership_matrix(indices, count, degrees)
    return weighted.T @ x, weighted.sum(axis=0)


def _add_offsets(x: Array, indices: Array, offsets: Array) -> Array:
    return x + offsets.astype(x.dtype)[indices]


def _solve_smooth(system: _System, config: ModelConfig, noise: float | None) -> RowBlocks[Array]:
    """Solve for uncentred labels, then centre and meet the constraint in closed form.

    With H the system's matrix and q the row sums of F = H^-1 Y / noise, H^-1 D 1 = 1000 (1 - q).
    """
    labelled = system.labelled
    noise = noise or config.sigma / float(np.median(system.degrees.take(labelled.nodes)))
    diagonal = system.degrees.map(_add_label_penalty, system.mass, noise)
    F = system.solve(diagonal, lambda c: system.scatter_values(labelled.Y[:, c] / noise))
    F = system.impute_unresolved(F)
    totals, volume = F.reduce(_sum_degree_weighted, system.degrees)
    F = F.map(_rescale_to_min_mass, MIN_MASS * totals.sum() / volume).persist()
    totals, _ = F.reduce(_sum_degree_weighted, system.degrees)
    priors = labelled.Y.sum(axis=0) / labelled.Y.sum()
    if len(priors) == 1:  # nothing to centre against
        return F
    offset = (totals - totals.sum() * priors) / max(volume - totals.sum(), 1e-12 * volume)
    return F.map(_center_scores, system.reached, priors, offset)


def _add_label_penalty(degrees: Array, mass: Array, noise: float) -> Array:
    return (1 + SHIFT) * degrees + mass / noise


def _sum_degree_weighted(F: Array, degrees: Array) -> tuple[Array, float]:
    return degrees @ F, degrees.sum()


def _rescale_to_min_mass(F: Array, floor: float) -> Array:
    q = _sum_rows(F)
    return F * np.maximum(floor / np.where(q > 0, q, floor), 1).astype(F.dtype)[:, None]


def _center_scores(F: Array, reached: Array, priors: Array, offset: Array) -> Array:
    q = _sum_rows(F)
    return F - np.c_[q, (1 - q) * reached] @ np.array([priors, offset], F.dtype)


METHODS = {
    "smooth": _solve_smooth,
    "lgc": _solve_lgc,
    "harmonic": _solve_harmonic,
    "poisson": _solve_poisson,
}


def propagate_scores(
    graph: ShardedGraph,
    labels: Labels,
    config: ModelConfig,
    *,
    weights: Array | None = None,
    noise: float | None = None,
    tol: float | None = None,
    tol_factor: float = 1,
) -> PropagationScores:
    """Propagate labels over a graph by deflated conjugate gradients.

    Parameters
    ----------
    graph : ShardedGraph
    labels : Labels
    config : ModelConfig
        `propagation` selects the method; the module docstring gives formulas and references.
    weights : ndarray of shape (n_labels,), optional
        Positive label weights, by default 1.
    noise : float, optional
        For "smooth"; by default `config.sigma` over the labelled nodes' median degree.
    tol : float, optional
        The relative residual. By default 1e-10 on up to 500 nodes, and otherwise `RESIDUAL` (or
        `SMOOTH_RESIDUAL`) times ``tol_factor * sqrt(labelled nodes / nodes)``.
    tol_factor : float

    Returns
    -------
    PropagationScores
        In row order.
    """
    residual = tol_factor * (SMOOTH_RESIDUAL if config.propagation == "smooth" else RESIDUAL)
    system = _System(graph, LabelledNodes.from_labels(labels, graph, weights), tol, residual)
    scores = METHODS[config.propagation](system, config, noise)
    by_row = graph.to_row_order(scores.zip(system.reached), 4 * labels.n_classes).persist()
    convergence = max(system.statuses, key=lambda status: status.gap)
    convergence.warn_if_unconverged("propagation")
    return PropagationScores(by_row.get_field(0), by_row.get_field(1), convergence)


def warn_if_incomplete(labels: Labels, n_unreached: int, noun: str) -> None:
    """Warn if the labels name one class only, or leave some rows or nodes unreached."""
    if labels.n_classes == 1:
        warnings.warn("the labels name only one class", DasklrrWarning, stacklevel=3)
    if n_unreached:
        message = f"no label reaches {n_unreached:,} {noun}; they stay unlabelled"
        warnings.warn(message, DasklrrWarning, stacklevel=3)
