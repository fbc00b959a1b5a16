"""The heat-kernel k-NN graph, which is the baseline of Peng et al. (2018)."""

import numpy as np

from dasklrr.blocks import iter_tiles, shuffle_records
from dasklrr.blocks.exchange import find_owner_blocks
from dasklrr.config import GraphConfig
from dasklrr.graph.edges import Graph
from dasklrr.graph.knn import get_squared_kth_distance
from dasklrr.neighbors import find_neighbors
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

#: (targets, sources)
type _Edges = tuple[Array, Array]


def build_heat_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    """Return W_ij = exp(-d_ij^2 / 2 s^2) on the union k-NN graph of `fit.embedding`.

    k is `config.n_neighbors`, and s^2 is the mean of d^2 over the edges.
    """
    k = config.n_neighbors
    neighbors = find_neighbors(fit.embedding, k, config.recall, config.seed, config.antipodal)
    keys, squared_distances = neighbors.keys.persist(), neighbors.squared_distances
    spans = keys.get_row_ranges()
    incoming = shuffle_records(keys.map(_dispatch_edges, spans, keys.bounds), keys.spans)
    counts, (total, n_edges) = keys.map_reduce(_count_edges, squared_distances, spans, incoming)
    weights = squared_distances.map(_apply_heat_kernel, counts, total / n_edges if total else 1.0)
    kth_distance = squared_distances.map(get_squared_kth_distance).map(np.sqrt)
    return Graph(keys, weights, neighbors.nodes, neighbors.recall, kth_distance)


def _dispatch_edges(keys: Array, span: range, bounds: list[int]) -> tuple[Array, _Edges]:
    """Address each edge, as (target, source), to the shard of its target."""
    targets, sources = keys[keys >= 0], np.nonzero(keys >= 0)[0] + span.start
    return find_owner_blocks(targets, bounds), (targets, sources.astype(keys.dtype))


def _count_edges(
    keys: Array, squared_distances: Array, span: range, incoming: _Edges
) -> tuple[Array, tuple[float, int]]:
    """Return each edge's multiplicity, and the totals of `squared_distances` and of edges.

    A mutual edge counts once and any other twice, since W averages the two directions.
    """
    counts, (targets, sources) = 2 * (keys >= 0).astype(np.int8), incoming
    for tile in iter_tiles(len(targets), 4096):
        rows = targets[tile] - span.start
        edges, columns = np.nonzero(keys[rows] == sources[tile, None])
        counts[rows[edges], columns] = 1
    total = (counts * np.where(keys >= 0, squared_distances, 0)).sum(dtype=np.float64)
    return counts, (float(total), int(counts.sum()))


def _apply_heat_kernel(squared_distances: Array, counts: Array, variance: float) -> Array:
    # Clipping the exponent keeps an outlier's weights from underflowing to zero.
    return counts * np.exp(-np.minimum(squared_distances / (2 * variance), 60))
