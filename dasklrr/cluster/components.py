"""Disconnected graphs: selecting the components that get a cluster, and assigning the rest."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from dasklrr.blocks import RowBlocks, iter_tiles
from dasklrr.blocks.reductions import stack_blocks
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors.exact import compute_partial_distances
from dasklrr.types import Array

# A component is minor if it has less than this fraction of the mean cluster's nodes, as long as the
# minor ones together hold less than this fraction of all nodes.
MINOR_FRACTION = 0.1
MAX_MAJOR_COMPONENTS = 512
# A single-linkage cluster is very small below this fraction of the mean number of components.
SMALL_CLUSTER_FRACTION = 0.25


class ComponentStats(NamedTuple):
    """The size and the first member of each component."""

    sizes: Array
    first_nodes: Array

    @classmethod
    def from_components(cls, components: RowBlocks[Array]) -> ComponentStats:
        partials = components.reduce(_count_components, components.get_row_ranges())
        ids, first_nodes, sizes = stack_blocks(partials)
        first_seen = np.unique(ids, return_index=True)[1]
        return cls(np.bincount(ids, sizes).astype(np.int64), first_nodes[first_seen])

    def split_major_minor(self, n_clusters: int) -> tuple[Array, Array]:
        """Return the major components and the minor ones, each largest first."""
        order = np.argsort(-self.sizes, kind="stable")
        fractions = self.sizes[order] / self.sizes.sum()
        major = fractions >= MINOR_FRACTION / n_clusters
        major |= fractions.cumsum() - fractions < 1 - MINOR_FRACTION
        n_major = min(int(major.sum()), max(MAX_MAJOR_COMPONENTS, 2 * n_clusters))
        return order[:n_major], order[n_major:]


def _count_components(components: Array, span: range) -> list[tuple[Array, Array, Array]]:
    ids, first_nodes, sizes = np.unique(components, return_index=True, return_counts=True)
    return [(ids, first_nodes + span.start, sizes)]


def count_minor_clusters(eigenvalues: Array, n_minor: int) -> int:
    """Return how many of `n_minor` components get a cluster, from the major ones' `eigenvalues`.

    Of the K + 1 eigenvalues, those after an eigengap above half the range indicate such clusters.
    """
    eigengaps = np.diff(eigenvalues)[::-1][: n_minor + 1]
    return int(eigengaps.argmax()) if eigengaps.max() > eigenvalues[-1] / 2 else 0


def assign_components_to_nearest(points: Array, components: Array, n_clusters: int) -> Array:
    """Group components 0, 1, ... into `n_clusters`, from sample `points` and their `components`.

    Single linkage follows a manifold across gaps. If it chains into one giant cluster and leaves
    very small ones, as with near-duplicate groups, k-means on the component means is used.
    """
    order = np.argsort(components, kind="stable")
    points, components = points[order] - points.mean(axis=0), components[order]
    starts, squares = np.unique(components, return_index=True)[1], compute_squared_norms(points)
    distances = np.full((len(starts), len(starts)), np.inf)
    for tile in iter_tiles(len(points)):
        nearest = np.minimum.reduceat(compute_partial_distances(points[tile], points), starts, 1)
        np.minimum.at(distances, components[tile], nearest + squares[tile, None])
    # SciPy reads a small entry as no edge, and only the order of the gaps matters.
    tree = minimum_spanning_tree(1 + distances.clip(0) / max(distances.max(), 1e-300))
    tree.data[np.argsort(-tree.data, kind="stable")[: n_clusters - 1]] = 0
    tree.eliminate_zeros()
    labels = connected_components(tree, directed=False)[1]
    counts = np.bincount(labels)
    if counts.min() >= SMALL_CLUSTER_FRACTION * counts.mean():
        return labels
    from sklearn.cluster import KMeans

    means = np.add.reduceat(points, starts) / np.bincount(components)[:, None]
    return KMeans(n_clusters, n_init=10, random_state=0).fit_predict(means)
