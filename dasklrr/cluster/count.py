"""Estimating the number of clusters by scoring spectral cuts over a grid of cluster counts."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dasklrr.cluster.components import ComponentStats
from dasklrr.cluster.discretization import apply_heat_kernel_weights
from dasklrr.cluster.metrics import compute_modularity, compute_normalized_cut
from dasklrr.cluster.spectral import compute_cut_spectrum, make_discretizer
from dasklrr.errors import InputError
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.types import Array

# The numbers up to each bound are tried, until the best one lies well below the bound.
CLUSTER_COUNT_BOUNDS = (24, 64, 256)
MIN_NODES_PER_CLUSTER = 4
# The ratio of the geometric grid of counts, and how many of the widest eigengaps are added to it.
GRID_RATIO, N_EIGENGAPS = 1.2, 4
# `score_cut`: the cap and exponent of the eigenvalue-to-cut ratio; the penalty per unit of cut
# value, and the cut value below which it is constant.
MAX_GAP_RATIO, GAP_POWER = 3.0, 0.75
CUT_COST, MIN_PENALIZED_CUT = 5.0, 0.02


@dataclass(frozen=True)
class ClusterCountSpec:
    """The requested `n_clusters`, or None for `resolution` times the estimated number."""

    n_clusters: int | None
    resolution: float

    @classmethod
    def from_arguments(cls, n_clusters: Any, resolution: Any = 1.0) -> ClusterCountSpec:
        """Validate the user's `n_clusters` and `resolution`; raise `InputError` if invalid."""
        if not isinstance(resolution, Real) or not 0 < float(resolution) < np.inf:
            raise InputError(f"resolution must be a number above 0, not {resolution!r}")
        if isinstance(n_clusters, str) and n_clusters == "auto":
            return cls(None, float(resolution))
        if not isinstance(n_clusters, Integral) or isinstance(n_clusters, bool) or n_clusters < 1:
            raise InputError(
                f'n_clusters must be "auto" or a whole number of at least 1, not {n_clusters!r}'
            )
        if resolution != 1:
            raise InputError(
                "resolution scales the estimated number of clusters; set n_clusters to "
                f'"auto" in place of {n_clusters}, or drop resolution'
            )
        return cls(int(n_clusters), 1.0)


def compute_min_nodes(n_clusters: int | None) -> int:
    """Return the minimum number of near-duplicate groups that cannot be the `n_clusters`."""
    return 10 * n_clusters if n_clusters else CLUSTER_COUNT_BOUNDS[-1] + 1


def estimate_n_clusters(
    graph: ShardedGraph, seed: int, max_clusters: int = CLUSTER_COUNT_BOUNDS[-1]
) -> int:
    """Estimate the number of clusters as the one whose cut maximises `score_cut`.

    Parameters
    ----------
    graph : ShardedGraph
    seed : int
        Seeds the eigensolver and k-means.
    max_clusters : int
        The largest number to try.

    Returns
    -------
    int
        At least 2 if `graph` has 8 or more nodes.
    """
    max_clusters, best = min(len(graph.degrees) // MIN_NODES_PER_CLUSTER, max_clusters), 1
    stats = ComponentStats.from_components(graph.components)
    for bound in sorted({min(bound, max_clusters) for bound in CLUSTER_COUNT_BOUNDS} - {0, 1}):
        major = stats.split_major_minor(bound)[0]
        if len(major) >= bound:
            best = bound
            continue
        scores = _score_cluster_counts(graph, stats, major, bound, seed)
        best = max(scores, key=scores.__getitem__)
        if 2 * best <= bound:
            break
    return best


def _score_cluster_counts(
    graph: ShardedGraph, stats: ComponentStats, major: Array, bound: int, seed: int
) -> dict[int, float]:
    """Score a grid of cluster counts from the number of `major` components up to `bound`."""
    pairs = compute_cut_spectrum(graph, bound, seed)
    values = np.pad(pairs.values, (0, bound), mode="edge") + 1e-9
    counts = np.arange(max(len(major), 2), bound + 1)
    gaps = counts * np.log((values[counts] + 1e-6) / (values[counts - 1] + 1e-6))
    steps = np.geomspace(counts[0], bound, int(np.log(bound / counts[0]) / np.log(GRID_RATIO)) + 1)
    discretizer, scores = make_discretizer(graph, stats, major, bound, seed), {}
    widest = counts[np.argsort(-gaps)[:N_EIGENGAPS]]
    for n_clusters in np.union1d(steps.round().astype(int), widest).tolist():
        embedding = apply_heat_kernel_weights(pairs, n_clusters).map(normalize_rows)
        adjacency = discretizer(embedding, n_clusters, 2).cluster_adjacency
        scores[n_clusters] = score_cut(adjacency, values[n_clusters])
    return scores


def score_cut(adjacency: Array, next_eigenvalue: float) -> float:
    """Score a cut by its cluster `adjacency` and the first eigenvalue that it does not use.

    Modularity alone would split any large cluster. `next_eigenvalue` approximates the cut value of
    one more cluster, so its ratio to this cut value is high only for well-separated clusters.
    """
    cut = compute_normalized_cut(adjacency)
    gap = min(next_eigenvalue / (cut + 1e-5), MAX_GAP_RATIO)
    penalty = np.exp(-CUT_COST * max(cut, MIN_PENALIZED_CUT))
    return float(compute_modularity(adjacency) * gap**GAP_POWER * penalty)
