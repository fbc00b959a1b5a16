"""Merging groups of near-duplicate rows, whose k-NN edges all stay within the group, into nodes."""

from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, iter_tiles
from dasklrr.config import GraphConfig
from dasklrr.graph.edges import Graph
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.linalg.sharded import MatrixShard, ShardedMatrix
from dasklrr.neighbors import expand_to_rows
from dasklrr.neighbors.exact import compute_squared_distances
from dasklrr.types import Array

N_QUERIES = 256
# The near-duplicate radius, as a fraction of the median distance that encloses 5% of the rows.
RADIUS_FRACTION = 0.15
# A group has at least this many rows within the radius, and at least this many times the number
# between one and two radii.
MIN_GROUP_SIZE = 4
N_HOPS = 6


def merge_near_duplicates(
    points: RowBlocks[Array], graph: Graph, config: GraphConfig, min_nodes: int
) -> Graph:
    """Rebuild a k-NN graph with one node for each group of near-duplicate rows.

    Parameters
    ----------
    points : RowBlocks of shape (n_samples, n_features)
    graph : Graph
        The result of ``build_knn_graph(points, config)``.
    config : GraphConfig
    min_nodes : int
        The minimum number of nodes after merging.

    Returns
    -------
    Graph
        `graph` itself if near-duplicate groups are rare or fewer than `min_nodes` would remain.
    """
    if graph.nodes is None or graph.kth_neighbor_distance is None:
        return graph
    limit = _estimate_squared_radius(points, graph.nodes.rechunk(points.bounds), config.seed)
    if not limit:
        return graph
    sharded = ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes)
    kth_distance = graph.kth_neighbor_distance.rechunk(graph.weights.bounds)
    is_short = graph.weights.map(_mark_short_edges, kth_distance, limit, config.sharpness)
    W = ShardedMatrix.from_csr_shards(replace(graph, weights=is_short).build_adjacency())
    first_rows = sharded.to_node_order(points.get_row_ranges().map(np.array), 8).persist()
    for _ in range(N_HOPS):
        first_rows = W.shards.map(_propagate_minimum, first_rows, W.halo(first_rows)).persist()
    row_bytes = 4 * points.n_columns
    snapped = expand_to_rows(points.persist(), sharded.to_row_order(first_rows, 8), row_bytes)
    merged = build_knn_graph(snapped.rechunk(points.bounds).persist(), config)
    return merged if len(merged.targets) >= min_nodes else graph


def _estimate_squared_radius(points: RowBlocks[Array], nodes: RowBlocks[Array], seed: int) -> float:
    """Return the squared near-duplicate radius, or 0 if near-duplicate groups are rare.

    A dense region of ordinary data is not a group: it has even more rows just outside the radius.
    """
    queries = points.zip(nodes).sample(N_QUERIES, seed)
    quantiles = np.quantile(_compute_centered_distances(queries[0], queries[0]), 0.05, axis=0)
    limit = RADIUS_FRACTION**2 * float(np.median(quantiles))
    n_inner, n_outer = points.reduce(_count_within_radius, nodes, broadcast_value(queries), limit)
    is_dense = n_inner >= MIN_GROUP_SIZE
    is_group = is_dense & (n_inner >= MIN_GROUP_SIZE * (n_outer - n_inner))
    return limit if is_group.mean() > max(is_dense.mean() / 2, 0.01) else 0.0


def _compute_centered_distances(points: Array, queries: Array) -> Array:
    """Return the pairwise squared distances, centring on `queries` to limit cancellation."""
    center = queries.mean(axis=0)
    return compute_squared_distances(points - center, queries - center)


def _count_within_radius(
    points: Array, nodes: Array, queries: tuple[Array, Array], squared_radius: float
) -> Array:
    """Count the rows of other nodes within one and two radii of the `queries` (points, nodes)."""
    counts = np.zeros((2, len(queries[1])), np.int64)
    for tile in iter_tiles(len(points)):
        distances = _compute_centered_distances(points[tile], queries[0])
        is_distinct = nodes[tile, None] != queries[1]
        counts += [(is_distinct & (distances < c * squared_radius)).sum(axis=0) for c in (1, 4)]
    return counts


def _mark_short_edges(
    weights: Array, kth_distance: Array, squared_radius: float, sharpness: float
) -> Array:
    """Return 1 for edges shorter than the radius, else 0, by inverting `compute_edge_weights`."""
    scale = np.square(kth_distance, dtype=np.float64) + 1e-100
    return (weights > np.exp(-sharpness * squared_radius / scale)[:, None]).astype(np.float32)


def _propagate_minimum(shard: MatrixShard, local: Array, halo: Array) -> Array:
    """Return the minimum of each node's value and its neighbours' values."""
    minimum = local.copy()
    for block, values in zip(shard, (local, halo), strict=True):
        sources = np.repeat(np.arange(len(local)), np.diff(block.indptr))
        np.minimum.at(minimum, sources, values[block.indices])
    return minimum
