"""Connected components of a sharded graph, and multi-source shortest paths on it."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, dijkstra

from dasklrr.blocks import RowBlocks, broadcast_value
from dasklrr.linalg.sharded import MatrixShard, ShardedMatrix
from dasklrr.types import Array

# The driver merges at most this many pairs of component ids that an edge connects.
MAX_ID_PAIRS = 2**20

#: For each node, the values of its nearest source so far and the number of hops to that source.
type SearchState = tuple[Array, Array]


def find_components(graph: ShardedMatrix) -> tuple[RowBlocks[Array], int]:
    """Find the connected components of a sharded graph.

    Each shard finds its local components. Their ids are propagated along the edges between shards
    until at most `MAX_ID_PAIRS` pairs remain. The driver merges those, so it holds little more
    than one integer per component.

    Parameters
    ----------
    graph : ShardedMatrix of shape (n_nodes, n_nodes)

    Returns
    -------
    component_ids : RowBlocks of shape (n_nodes,)
    n_components : int
    """
    spans = graph.shards.get_row_ranges()
    ids = local_ids = graph.shards.map(_find_local_components, spans).persist()
    max_pairs = MAX_ID_PAIRS // len(spans.spans)
    while True:
        new_ids, (roots, id_pairs, n_overflows) = graph.shards.map_reduce(
            _merge_component_ids, spans, local_ids, ids, graph.halo(ids), max_pairs
        )
        if not n_overflows:
            break
        ids = new_ids
    endpoints = np.divmod(np.unique(np.concatenate(id_pairs)), 2**32)
    unique_ids = np.unique(np.concatenate([*roots, *endpoints]))
    pairs = tuple(np.searchsorted(unique_ids, endpoint) for endpoint in endpoints)
    edges = sp.coo_array((np.ones(len(pairs[0])), pairs), (len(unique_ids), len(unique_ids)))
    n_components, final_ids = connected_components(edges, directed=False)
    table = broadcast_value((unique_ids, final_ids))
    return ids.map(_map_to_component_ids, table).persist(), int(n_components)


def _find_local_components(shard: MatrixShard, span: range) -> Array:
    """Return each node's component within `shard`, as an id in `span`, so globally unique."""
    # The strong components of a symmetric matrix are its components, and need no transpose.
    _, ids = connected_components(shard.diagonal_block, connection="strong")
    return ids + np.int32(span.start)


def _hash_ids(ids: Array) -> Array:
    """Return `ids` with a hash in the high bits. In the order of ids, a path would not contract."""
    return (ids.astype(np.int64) * 2654435761 % 2**31) << 32 | ids


def _merge_component_ids(
    shard: MatrixShard, span: range, local_ids: Array, ids: Array, halo_ids: Array, max_pairs: int
) -> tuple[Array, tuple[list[Array], list[Array], int]]:
    """Give each local component the id with the minimum hash among it and its neighbours.

    The partial is `([ids that originate in this shard], [id_pairs], 0)`, or
    `([], [], 1)` if there are more than `max_pairs` pairs.
    """
    indptr, columns = shard.off_diagonal_block.indptr, shard.off_diagonal_block.indices
    nodes = np.repeat(np.arange(len(ids)), np.diff(indptr))
    sources, targets = ids[nodes], halo_ids[columns]
    min_hashes = np.empty(len(ids), np.int64)
    min_hashes[local_ids - span.start] = _hash_ids(ids)
    np.minimum.at(min_hashes, local_ids[nodes] - span.start, _hash_ids(halo_ids)[columns])
    new_ids = (min_hashes[local_ids - span.start] % 2**32).astype(np.int32)
    id_pairs = np.unique((sources.astype(np.int64) << 32 | targets)[sources < targets])
    if len(id_pairs) > max_pairs:
        return new_ids, ([], [], 1)
    return new_ids, ([np.unique(ids[ids == local_ids])], [id_pairs], 0)


def _map_to_component_ids(ids: Array, table: tuple[Array, Array]) -> Array:
    return table[1][np.searchsorted(table[0], ids)]


def copy_from_nearest(
    graph: ShardedMatrix, values: RowBlocks[Array], is_source: RowBlocks[Array]
) -> RowBlocks[Array]:
    """Give each node the values of the source node that is the fewest hops away.

    Parameters
    ----------
    graph : ShardedMatrix of shape (n_nodes, n_nodes)
    values : RowBlocks of shape (n_nodes, ...)
    is_source : RowBlocks of bool, of shape (n_nodes,)

    Returns
    -------
    RowBlocks of shape (n_nodes, ...)
        A node with no path to a source keeps its values.
    """
    state, n_changed = values.map(_initialize_search, is_source).persist(), 1
    while n_changed:
        state, n_changed = graph.shards.map_reduce(_relax_distances, state, graph.halo(state))
    return state.get_field(0)


def _initialize_search(values: Array, is_source: Array) -> SearchState:
    return values, np.where(is_source, 0, np.inf)


def _relax_distances(
    shard: MatrixShard, local: SearchState, halo: SearchState
) -> tuple[SearchState, int]:
    """Run Dijkstra's algorithm on `shard` and its halo; return the state and the changed count."""
    values, hops = local
    all_hops = np.r_[hops, halo[1]]
    reached = np.flatnonzero(np.isfinite(all_hops))
    # A virtual root, with an edge to each reached node, turns this into a single-source search.
    edges = sp.vstack([shard.diagonal_block, shard.off_diagonal_block.T], format="csr")
    indices, indptr = np.r_[edges.indices, reached], np.r_[edges.indptr, edges.nnz + len(reached)]
    lengths, size = np.r_[np.ones(edges.nnz), all_hops[reached] + 1], len(all_hops) + 1
    graph = sp.csr_array((lengths, indices.astype(np.int32), indptr.astype(np.int32)), (size, size))
    distance, parent = dijkstra(graph, indices=size - 1, return_predecessors=True)
    changed = np.flatnonzero(distance[: len(hops)] - 1 < hops)
    origin = np.where((parent < 0) | (parent == size - 1), np.arange(size), parent)
    while (origin != (ancestor := origin[origin])).any():  # pointer jumping
        origin = ancestor
    values, hops = values.copy(), hops.copy()
    values[changed] = np.r_[local[0], halo[0]][origin[changed]]
    hops[changed] = distance[changed] - 1
    return (values, hops), len(changed)
