"""Discretisation of a spectral embedding into clusters by k-means."""

from typing import NamedTuple

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value
from dasklrr.cluster.components import MINOR_FRACTION, ComponentStats
from dasklrr.cluster.kmeans import assign_clusters, fit_centers
from dasklrr.cluster.metrics import (
    compute_cluster_adjacency,
    compute_imbalance,
    compute_normalized_cut,
    merge_clusters,
)
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.linalg.eigen import Eigenpairs
from dasklrr.types import Array

# The unnormalised embedding is used only if its loss is below this fraction of the normalised one.
MAX_LOSS_RATIO = 0.9
N_INIT = 6
# One run over-clusters by this many centres, and is compared under this imbalance penalty.
N_EXTRA_CENTERS = 3
IMBALANCE_PENALTY = 3


class ClusterAssignment(NamedTuple):
    """(label, confidence) blocks by node, the weights between clusters, and the size imbalance."""

    assignments: RowBlocks[tuple[Array, Array]]
    cluster_adjacency: Array
    imbalance: float

    @property
    def cut_value(self) -> float:
        return compute_normalized_cut(self.cluster_adjacency)

    def compute_loss(self, imbalance_penalty: float) -> float:
        """Return the cut value, penalised for imbalance: small clusters are cheap to cut off."""
        return float(self.cut_value * np.exp(imbalance_penalty * self.imbalance))


def count_eigenvectors(n_clusters: int) -> int:
    """Return the eigenvector count for `n_clusters`; extra ones help if there is no eigengap."""
    return n_clusters + 1 + min(n_clusters, 12)


def apply_heat_kernel_weights(pairs: Eigenpairs, n_clusters: int) -> RowBlocks[Array]:
    """Scale the eigenvectors by the heat kernel, timed so that vector `n_clusters` gets 1 / e."""
    values = pairs.values[: count_eigenvectors(n_clusters)]
    next_eigenvalue = max(values[min(n_clusters, len(values) - 1)], 1e-12)
    weights = np.sqrt(len(pairs.vectors)) * np.exp(-values / next_eigenvalue)
    return pairs.vectors.map(_scale_columns, weights.astype(np.float32))


def _scale_columns(vectors: Array, weights: Array) -> Array:
    return vectors[:, : len(weights)] * weights


class SpectralDiscretizer(NamedTuple):
    """Clusters the `is_included` nodes by k-means on a `sample` of them; the rest get label -1."""

    graph: ShardedGraph
    is_included: RowBlocks[Array]
    sample: Array
    seed: int

    def __call__(
        self, embedding: RowBlocks[Array], n_clusters: int, n_init: int, n_extra: int = 0
    ) -> ClusterAssignment:
        """Fit `n_clusters + n_extra` centres to `embedding`, then merge down to `n_clusters`."""
        points = embedding.take(self.sample)
        centers = fit_centers(points, min(n_clusters + n_extra, len(points)), self.seed, n_init)
        center_labels = np.arange(len(centers))
        assignments, adjacency = self._assign_nodes(embedding, centers, center_labels)
        if n_extra:
            center_labels = merge_clusters(adjacency, n_clusters)
            assignments, adjacency = self._assign_nodes(embedding, centers, center_labels)
        imbalance = compute_imbalance(assignments.get_field(0).take(self.sample), n_clusters)
        return ClusterAssignment(assignments, adjacency, imbalance)

    def _assign_nodes(
        self, embedding: RowBlocks[Array], centers: Array, center_labels: Array
    ) -> tuple[RowBlocks[tuple[Array, Array]], Array]:
        shared, n_clusters = broadcast_value(centers), int(center_labels.max()) + 1
        blocks = embedding.map(_assign_block, self.is_included, shared, center_labels).persist()
        return blocks, compute_cluster_adjacency(self.graph, blocks.get_field(0), n_clusters)


def _assign_block(
    embedding: Array, is_included: Array, centers: Array, center_labels: Array
) -> tuple[Array, Array]:
    labels, confidence = assign_clusters(embedding, centers, center_labels)
    return np.where(is_included, labels, -1), confidence


def discretize_embedding(
    discretizer: SpectralDiscretizer, pairs: Eigenpairs, n_clusters: int
) -> ClusterAssignment:
    """Return the best of three k-means discretisations of `pairs` into `n_clusters`.

    Row normalisation (Ng, Jordan and Weiss 2001) favours equal sizes, and may split an elongated
    cluster while two others stay merged; over-clustering and merging corrects that. The generalised
    eigenvectors (Shi and Malik 2000) allow a small cluster next to a large one.
    """
    weighted = apply_heat_kernel_weights(pairs, n_clusters)
    normalized = weighted.map(normalize_rows)
    direct = discretizer(normalized, n_clusters, N_INIT)
    n_extra = min(N_EXTRA_CENTERS, n_clusters // 3)
    merged = discretizer(normalized, n_clusters, 1, n_extra) if n_extra else direct
    best = min(direct, merged, key=lambda result: result.compute_loss(IMBALANCE_PENALTY))
    # Restarts would only find the least squared error, which lies in halving the large clusters.
    generalized = weighted.map(_divide_by_sqrt_degrees, discretizer.graph.degrees)
    unnormalized = discretizer(generalized, n_clusters, 1)
    if unnormalized.compute_loss(1) < MAX_LOSS_RATIO * best.compute_loss(1):
        stats = ComponentStats.from_components(unnormalized.assignments.get_field(0).map(np.add, 1))
        if stats.sizes[1:].min() >= MINOR_FRACTION * len(weighted) / n_clusters:
            return unnormalized
    return best


def _divide_by_sqrt_degrees(vectors: Array, degrees: Array) -> Array:
    return vectors / np.sqrt(degrees).astype(vectors.dtype)[:, None]
