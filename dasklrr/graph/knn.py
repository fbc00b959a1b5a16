"""The k-nearest-neighbour graph with locally scaled Gaussian weights."""

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.config import GraphConfig
from dasklrr.graph.edges import Graph
from dasklrr.neighbors import find_neighbors
from dasklrr.types import Array


def get_squared_kth_distance(squared_distances: Array) -> Array:
    """Return the largest finite entry of each row of `squared_distances`, or 0."""
    return np.where(np.isfinite(squared_distances), squared_distances, 0).max(axis=1)


def compute_edge_weights(squared_distances: Array, sharpness: float) -> Array:
    """Return exp(-sharpness d^2 / d_k^2) for `squared_distances` d^2 of shape (n_nodes, k)."""
    scale = get_squared_kth_distance(squared_distances)[:, None]
    return np.exp(-sharpness * (squared_distances / np.where(scale > 0, scale, 1)))


def build_knn_graph(points: RowBlocks[Array], config: GraphConfig) -> Graph:
    """Build the Euclidean k-NN graph of `points`, weighted by `compute_edge_weights`.

    Parameters
    ----------
    points : RowBlocks of shape (n_samples, n_features)
    config : GraphConfig
        Supplies `n_neighbors`, `sharpness`, `recall`, `antipodal` and `seed`.

    Returns
    -------
    Graph
        Duplicate rows are one node.
    """
    k = config.n_neighbors
    neighbors = find_neighbors(points, k, config.recall, config.seed, config.antipodal)
    weights = neighbors.squared_distances.map(compute_edge_weights, config.sharpness)
    kth_distance = neighbors.squared_distances.map(get_squared_kth_distance).map(np.sqrt)
    return Graph(neighbors.keys, weights, neighbors.nodes, neighbors.recall, kth_distance)
