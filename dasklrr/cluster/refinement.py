"""Refinement of cluster boundaries with a shared-covariance Gaussian mixture (GMM)."""

from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, sample_indices
from dasklrr.cluster.metrics import compute_cluster_adjacency, compute_normalized_cut
from dasklrr.cluster.spectral import Partition, compute_sample_size
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.smoothing import smooth_features
from dasklrr.labels import Labels
from dasklrr.preprocessing.features import LinearMap
from dasklrr.semi_supervised.ensemble.lda import SelfTrainingLDA
from dasklrr.types import Array

# Below this cut value there is no boundary to refine.
MIN_CUT = 0.01
# Linear boundaries through non-convex clusters raise the cut value by at least this factor.
MAX_CUT_RATIO = 1.1
MAX_CLUSTERS, MAX_COLUMNS = 400, 1024


def refine_clusters_with_gmm(
    graph: ShardedGraph, points: RowBlocks[Array], cut: Partition, n_clusters: int, seed: int
) -> Partition:
    """Reassign rows by a GMM initialised from `cut`, unless that clearly raises the cut value.

    Parameters
    ----------
    graph : ShardedGraph
    points : RowBlocks of shape (n_samples, n_features)
        The GMM is fitted to a sample of them, and classifies their graph-smoothed values.
    cut : Partition
    n_clusters, seed : int

    Returns
    -------
    Partition
        A reassigned row has confidence at most 0.5. `cut` itself if the refinement is rejected.
    """
    if cut.cut_value < MIN_CUT or n_clusters > MAX_CLUSTERS or points.n_columns > MAX_COLUMNS:
        return cut
    smoothed = smooth_features(graph, points)
    rows = sample_indices(len(points), compute_sample_size(n_clusters), seed)
    sample, smoothed_sample, clusters = points.zip(smoothed, cut.labels).take(rows)
    start = np.eye(n_clusters, dtype=np.float32)[clusters] - 1 / n_clusters
    no_labels = Labels(rows[:0], rows[:0], n_clusters)
    gmm = SelfTrainingLDA(sample, smoothed_sample).fit(start, no_labels, np.zeros(0))
    refined = smoothed.map(_assign_rows, broadcast_value(gmm), cut.labels, cut.confidence).persist()
    labels = refined.get_field(0)
    adjacency = compute_cluster_adjacency(graph, graph.to_node_order(labels, 4), n_clusters)
    has_empty_cluster = not adjacency.any(axis=1).all()
    if has_empty_cluster or compute_normalized_cut(adjacency) > MAX_CUT_RATIO * cut.cut_value:
        return cut
    return replace(cut, labels=labels, confidence=refined.get_field(1))


def _assign_rows(
    smoothed: Array, gmm: LinearMap, previous: Array, confidence: Array
) -> tuple[Array, Array]:
    labels = gmm(smoothed).argmax(axis=1).astype(np.int32)
    return labels, np.where(labels == previous, confidence, np.minimum(confidence, 0.5))
