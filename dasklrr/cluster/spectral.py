"""Normalised cuts (Shi and Malik 2000) of a graph with any number of components."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, require_memory, sample_indices
from dasklrr.cluster.components import (
    ComponentStats,
    assign_components_to_nearest,
    count_minor_clusters,
)
from dasklrr.cluster.discretization import (
    SpectralDiscretizer,
    count_eigenvectors,
    discretize_embedding,
)
from dasklrr.cluster.spectrum import compute_laplacian_spectrum
from dasklrr.errors import InputError, LimitError
from dasklrr.graph.sharded import ShardedGraph, replace_zero_degrees
from dasklrr.linalg.convergence import Convergence
from dasklrr.linalg.eigen import Eigenpairs, choose_block_size
from dasklrr.neighbors.quantizer import assign_to_centroids
from dasklrr.types import Array

MAX_CLUSTERS = 2000
KMEANS_SAMPLE_SIZE = 10_000
N_ANCHORS = 4096

#: (labels, confidence)
type _Assignment = tuple[Array, Array]


@dataclass(frozen=True)
class Partition:
    """Each row's cluster and confidence, the normalised cut per cluster, and solver status."""

    labels: RowBlocks[Array]
    confidence: RowBlocks[Array]
    cut_value: float
    convergence: Convergence


def validate_n_clusters(n_clusters: int, n_rows: int) -> None:
    """Raise `InputError` if `n_clusters` exceeds `n_rows`, or `LimitError` if it is too costly."""
    if n_clusters > n_rows:
        raise InputError(f"n_clusters={n_clusters:,} is more than the rows (n_samples={n_rows:,})")
    if n_clusters > MAX_CLUSTERS:
        raise LimitError(f"n_clusters={n_clusters:,} is past the limit of {MAX_CLUSTERS:,}")
    block_size = choose_block_size(count_eigenvectors(n_clusters))
    n_bytes = 24 * (3 * block_size) ** 2 + 12 * compute_sample_size(n_clusters) * n_clusters
    task = f"finding {n_clusters:,} clusters in {n_rows:,} rows"
    require_memory(n_bytes, task, "lower n_clusters or raise the memory limit")
    require_memory(4 * block_size * n_rows, task, "lower n_clusters or add workers", pooled=True)


def compute_sample_size(n_clusters: int) -> int:
    """Return the number of nodes on which to fit the centres of `n_clusters`."""
    return max(KMEANS_SAMPLE_SIZE, 20 * n_clusters)


def reweight_by_density(graph: ShardedGraph, kth_distance: RowBlocks[Array] | None) -> ShardedGraph:
    """Down-weight the edges of nodes whose `kth_distance` is above the median, if it is known.

    A k-NN graph gives all nodes similar degrees, and so hides the low-density regions between
    clusters, increasingly with the number of rows.
    """
    if kth_distance is None:
        return graph
    median = float(np.median(kth_distance.sample(1000, 0)))
    scale = kth_distance.map(_compute_density_scale, median).rechunk(graph.degrees.bounds).persist()
    W = graph.W.scale_symmetrically(scale, np.float32).persist()
    degrees = W @ graph.degrees.map(np.ones_like)
    return replace(graph, W=W, degrees=degrees.map(replace_zero_degrees).persist())


def _compute_density_scale(kth_distance: Array, median: float) -> Array:
    return np.clip((median + 1e-30) / (kth_distance + 1e-30), 0.1, 1) ** 2


def compute_cut_spectrum(graph: ShardedGraph, n_clusters: int, seed: int) -> Eigenpairs:
    """Return the eigenpairs of the major components that a cut into `n_clusters` uses."""
    stats = ComponentStats.from_components(graph.components)
    roots = stats.first_nodes[stats.split_major_minor(n_clusters)[0]]
    return compute_laplacian_spectrum(graph, roots, count_eigenvectors(n_clusters), seed)


def make_discretizer(
    graph: ShardedGraph, stats: ComponentStats, major: Array, n_clusters: int, seed: int
) -> SpectralDiscretizer:
    """Return a discretiser of the `major` components, with a sample sized for `n_clusters`."""
    is_included = graph.components.map(np.isin, major).persist()
    sample = sample_indices(len(is_included), compute_sample_size(n_clusters), seed)
    nodes = np.union1d(stats.first_nodes[major], sample)
    return SpectralDiscretizer(graph, is_included, nodes[is_included.take(nodes)], seed)


def solve_normalized_cut(
    graph: ShardedGraph,
    points: RowBlocks[Array],
    n_clusters: int,
    seed: int,
    pairs: Eigenpairs | None = None,
) -> Partition:
    """Partition a graph by the spectral relaxation of the normalised cut.

    Surplus components are merged, nearest first. Rows of a minor component without a cluster take
    that of the nearest sampled row outside it.

    Parameters
    ----------
    graph : ShardedGraph
    points : RowBlocks of shape (n_samples, n_features)
        Used for the distances between components.
    n_clusters, seed : int
    pairs : Eigenpairs, optional
        The result of `compute_cut_spectrum`, if already computed.

    Returns
    -------
    Partition
        Partitioned like `points`.

    Raises
    ------
    InputError
        If `n_clusters` exceeds the number of nodes.

    References
    ----------
    Shi and Malik (2000).
    """
    if n_clusters > (n_nodes := len(graph.degrees)):
        raise InputError(f"n_clusters={n_clusters:,} is more than the {n_nodes:,} distinct rows")
    stats = ComponentStats.from_components(graph.components)
    major, minor = stats.split_major_minor(n_clusters)
    component_labels = np.full(graph.n_components, -1, np.int32)
    component_labels[major] = np.arange(len(major))
    n_split, cut_value, convergence = 0, 0.0, Convergence(True, 0, 0.0, "relative residual")
    if len(major) < n_clusters:
        pairs = pairs or compute_cut_spectrum(graph, n_clusters, seed)
        values, _, convergence = pairs
        max_minor = min(len(minor), n_clusters - len(major))
        n_minor = count_minor_clusters(values[: n_clusters + 1], max_minor)
        n_split = n_clusters - n_minor
        component_labels[minor[:n_minor]] = np.arange(n_split, n_clusters)
    assigned = graph.components.map(_label_components, broadcast_value(component_labels))
    if pairs and n_split > len(major):
        discretizer = make_discretizer(graph, stats, major, n_split, seed)
        best = discretize_embedding(discretizer, pairs, n_split)
        del discretizer
        assigned, cut_value = assigned.map(_overlay_labels, best.assignments), best.cut_value
    assigned = graph.to_row_order(assigned, 8).rechunk(points.bounds).persist()
    if len(major) > n_clusters or component_labels.min() < 0:
        assigned = _merge_and_impute(assigned, points, n_clusters, seed)
    return Partition(assigned.get_field(0), assigned.get_field(1), cut_value, convergence)


def _label_components(components: Array, clusters: Array) -> tuple[Array, Array]:
    labels = clusters[components]
    return labels, (labels >= 0).astype(np.float32)


def _overlay_labels(old: _Assignment, new: _Assignment) -> _Assignment:
    return np.where(new[0] >= 0, new[0], old[0]), np.where(new[0] >= 0, new[1], old[1])


def _merge_and_impute(
    assigned: RowBlocks[_Assignment], points: RowBlocks[Array], n_clusters: int, seed: int
) -> RowBlocks[_Assignment]:
    """Merge clusters down to `n_clusters`, and give rows labelled -1 their nearest cluster."""
    firsts = ComponentStats.from_components(assigned.get_field(0).map(np.add, 1)).first_nodes
    rows = np.union1d(firsts, sample_indices(len(points), max(N_ANCHORS, 8 * n_clusters), seed))
    labels = assigned.get_field(0).take(rows)
    anchors, labels = points.take(rows[labels >= 0]), labels[labels >= 0]
    mapping = np.arange(n_clusters)
    if labels.max() >= n_clusters:
        mapping = assign_components_to_nearest(anchors, labels, n_clusters)
    reference = broadcast_value((anchors, labels, mapping.astype(np.int32)))
    return assigned.map(_relabel_block, points, reference).persist()


def _relabel_block(
    assigned: _Assignment, points: Array, reference: tuple[Array, Array, Array]
) -> _Assignment:
    anchors, anchor_labels, mapping = reference
    labels, is_unassigned = assigned[0].copy(), assigned[0] < 0
    labels[is_unassigned] = anchor_labels[assign_to_centroids(points[is_unassigned], anchors)]
    return mapping[labels], assigned[1]
