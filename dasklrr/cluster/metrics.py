"""The cluster adjacency matrix (total edge weight between clusters), and metrics on it."""

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.linalg.aggregates import build_membership_matrix, multiply_membership
from dasklrr.linalg.sharded import MatrixShard
from dasklrr.types import Array


def compute_cluster_adjacency(
    graph: ShardedGraph, labels: RowBlocks[Array], n_clusters: int
) -> Array:
    """Return the (n_clusters, n_clusters) edge weights between node `labels`, ignoring -1."""
    W, labels = graph.W, labels.persist()
    return W.shards.reduce(_sum_by_cluster, labels, W.halo(labels), n_clusters).toarray()


def _sum_by_cluster(shard: MatrixShard, local: Array, halo: Array, n_clusters: int) -> sp.csr_array:
    P, P_halo = (build_membership_matrix(labels, n_clusters) for labels in (local, halo))
    return P.T.tocsr() @ multiply_membership(shard, P, P_halo)


def compute_normalized_cut(adjacency: Array) -> float:
    """Return the normalised cut per cluster of a cluster `adjacency`; an empty cluster counts 1."""
    return float(1 - np.mean(adjacency.diagonal() / np.maximum(adjacency.sum(axis=1), 1e-300)))


def compute_modularity(adjacency: Array) -> float:
    """Return the modularity of the partition with this cluster `adjacency`."""
    fractions = adjacency / max(adjacency.sum(), 1e-300)
    return float(fractions.trace() - np.square(fractions.sum(axis=1)).sum())


def compute_imbalance(clusters: Array, n_clusters: int) -> float:
    """Return log(n_clusters) minus the entropy of the sizes of `clusters`: 0 if they are equal."""
    fractions = np.unique(clusters, return_counts=True)[1] / len(clusters)
    return float(np.log(n_clusters) + fractions @ np.log(fractions))


def merge_clusters(adjacency: Array, n_clusters: int) -> Array:
    """Merge pairs greedily by normalised cut down to `n_clusters`; return the new labels."""
    labels = np.arange(len(adjacency))
    while len(adjacency) > n_clusters:
        inside, volumes = adjacency.diagonal(), adjacency.sum(axis=1) + 1e-300
        association = inside / volumes
        gains = (inside + inside[:, None] + 2 * adjacency) / (volumes + volumes[:, None])
        gains -= association + association[:, None] + np.diag(np.full(len(adjacency), np.inf))
        first, second = sorted(divmod(int(gains.argmax()), len(adjacency)))
        mapping = np.insert(np.arange(len(adjacency) - 1), second, first)
        P = build_membership_matrix(mapping, len(adjacency) - 1)
        adjacency, labels = P.T @ adjacency @ P, mapping[labels]
    return labels
