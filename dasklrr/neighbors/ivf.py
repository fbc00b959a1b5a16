"""Distributed all-pairs k-nearest-neighbour search with an inverted-file (IVF) index.

A coarse quantiser assigns each row to a cell, and rows are shuffled to the shard of their cell.
Each node first searches its own cell, which bounds its k-th distance. As a query it then probes
the `n_probes` nearest cells, in any shard, and each distance is used for both of its endpoints.
`n_probes` is tuned on the exact neighbours of validation queries; a second set of them measures
the recall. For fixed `n_probes` the work is linear in the number of rows.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from dasklrr.blocks import (
    FetchPlan,
    IterationContext,
    RowBlocks,
    broadcast_value,
    compute_shard_rows,
    make_even_bounds,
    require_memory,
    shuffle_records,
)
from dasklrr.blocks.exchange import find_owner_blocks
from dasklrr.blocks.iteration import IterationState
from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.neighbors.exact import (
    CandidatePairs,
    find_exact_neighbors,
    mark_retrieved,
    select_top_k,
    to_candidate_pairs,
)
from dasklrr.neighbors.probing import probe_cells
from dasklrr.neighbors.quantizer import CoarseQuantizer, fit_quantizer
from dasklrr.neighbors.shards import Shard, make_indices, merge_duplicates, search_within_cells
from dasklrr.types import Array

# Up to this many rows, every cell is probed.
MAX_EXACT_ROWS = 12_000
ROWS_PER_CELL = 384
# In few dimensions one probe may meet the recall, but then no edge would connect two cells.
MIN_PROBES, MAX_PROBES = 3, 48
N_VALIDATION_QUERIES = 256

#: (points, cells, row indices)
type _Records = tuple[Array, Array, Array]
#: A shard, the indices of the rows that it represents, and their nodes within it.
type _ShardRows = tuple[Shard, Array, Array]


@dataclass(frozen=True)
class Neighbors:
    """The k nearest nodes of each node. Duplicate rows are one node; near nodes have near ids.

    Attributes
    ----------
    keys, squared_distances : RowBlocks of shape (n_nodes, k)
        Nearest first, padded with -1 and infinity.
    nodes : RowBlocks of shape (n_samples,)
        The node of each row.
    recall : float
        The fraction of true neighbours retrieved for validation queries; 1 for an exact search.
    """

    keys: RowBlocks[Array]
    squared_distances: RowBlocks[Array]
    nodes: RowBlocks[Array]
    recall: float


def find_neighbors(
    points: RowBlocks[Array],
    k: int,
    recall: float = 0.95,
    seed: int = 0,
    antipodal: bool = False,
    use_row_ids: bool = False,
) -> Neighbors:
    """Find the Euclidean k nearest neighbours of all rows; exactly, up to `MAX_EXACT_ROWS` rows.

    Parameters
    ----------
    points : RowBlocks of shape (n_samples, n_features)
    k : int
        The number of neighbours, capped at ``n_samples - 1``.
    recall : float
        The target fraction of true neighbours, which sets the number of probes.
    seed : int
        Seeds the coarse quantiser and the validation queries.
    antipodal : bool
        Whether to search the negated points too.
    use_row_ids : bool
        Whether `keys` hold the first row index of each node in place of its node id.

    Returns
    -------
    Neighbors

    Raises
    ------
    LimitError
        If the buffers for `k` neighbours exceed the memory limit.
    """
    context, k = IterationContext("neighbours"), max(min(k, len(points) - 1), 1)
    n_bytes = 40 * k * min(len(points), 4096)
    require_memory(n_bytes, f"a search for {k:,} neighbours", "use fewer neighbours")
    state = context.load_checkpoint() or context.save_checkpoint(_build_index(points, k, seed))
    quantizer = CoarseQuantizer(state["centers"], state["regions"], state["candidates"])
    shards: RowBlocks[Shard] = state["shards"].map(Shard._make)
    key_ids = shards.get_field(2) if use_row_ids else shards.get_row_ranges().map(make_indices)
    context.progress(0.2, "searching")
    top_k = shards.map(search_within_cells, key_ids, k).persist()
    signs, measured_recall = np.array([1, -1][: 1 + antipodal], np.int8), 1.0
    if is_exact := len(points) <= MAX_EXACT_ROWS:
        probes = shards.map(_list_exhaustive_probes, len(quantizer.centers), signs)
    else:
        queries, true_nodes, true_keys = _sample_ground_truth(shards, key_ids, k, seed, antipodal)
        ranks = _compute_probe_ranks(shards, quantizer, queries[::2], true_nodes[::2], signs)
        n_probes = estimate_n_probes(ranks, recall)
        context.progress(0.4, f"probing {n_probes} cells per query")
        probes = shards.map(_select_probes, broadcast_value(quantizer), n_probes, signs)
    if len(quantizer.centers) > 1 or antipodal:
        top_k = probe_cells(shards, key_ids, top_k, probes, state["cell_bounds"], signs)
    if not is_exact:
        is_retrieved = mark_retrieved(true_keys[1::2], top_k.get_field(0).take(queries[1::2]))
        measured_recall = float(is_retrieved.mean()) if is_retrieved.size else 1.0
    return Neighbors(top_k.get_field(0), top_k.get_field(1), state["nodes"], measured_recall)


def find_row_neighbors(
    points: RowBlocks[Array], k: int, recall: float = 0.95, seed: int = 0
) -> tuple[RowBlocks[Array], RowBlocks[Array]]:
    """Like `find_neighbors`, with the same parameters, but by row in place of node.

    Duplicate rows are not each other's neighbours, and the first of them represents all.

    Returns
    -------
    row_indices, squared_distances : RowBlocks of shape (n_samples, k)
        Partitioned like `points`.
    """
    neighbors = find_neighbors(points, k, recall, seed, use_row_ids=True)
    by_node = neighbors.keys.zip(neighbors.squared_distances)
    by_row = expand_to_rows(by_node, neighbors.nodes, 8 * k).persist()
    return by_row.get_field(0), by_row.get_field(1)


def expand_to_rows[T](
    values: RowBlocks[T], nodes: RowBlocks[Array], row_bytes: int
) -> RowBlocks[T]:
    """Return `values[nodes]`, partitioned like `nodes`. One row of `values` takes `row_bytes`."""
    bounds = make_even_bounds(len(nodes), compute_shard_rows(len(nodes), 2 * row_bytes + 32))
    unique = nodes.rechunk(bounds).map(_deduplicate_nodes).persist()
    fetched = FetchPlan(unique.get_field(0), values.bounds)(values)
    return fetched.map(select_block_rows, unique.get_field(1)).rechunk(nodes.bounds)


def _deduplicate_nodes(nodes: Array) -> tuple[Array, Array]:
    return np.unique(nodes, return_inverse=True)


def _build_index(points: RowBlocks[Array], k: int, seed: int) -> IterationState:
    """Return the quantiser's arrays, the shards, each row's node, and each shard's first cell."""
    points, n_rows = points.map(np.asarray, np.float32), len(points)
    quantizer = fit_quantizer(points, seed, ROWS_PER_CELL)
    shard_rows = compute_shard_rows(n_rows, 4 * points.n_columns + 24 * k)
    cells, counts = points.map_reduce(_assign_cells, broadcast_value(quantizer))
    row_ranges = RowBlocks.from_bounds(make_even_bounds(n_rows, shard_rows))
    offsets = np.r_[0, counts.cumsum()]
    cell_bounds = np.unique(np.searchsorted(offsets, row_ranges.bounds)).tolist()
    records = points.map(_dispatch_points, cells, points.get_row_ranges(), cell_bounds)
    spans = RowBlocks.from_bounds(offsets[cell_bounds].tolist()).spans
    merged, sizes = shuffle_records(records, spans).map_reduce(_build_shard)
    merged = merged.with_bounds(np.cumsum([0, *sizes]).tolist())
    addressed = merged.map(_dispatch_node_ids, merged.get_row_ranges(), row_ranges.bounds)
    nodes = shuffle_records(addressed, row_ranges.spans).map(_order_by_row, row_ranges)
    nodes = nodes.rechunk(points.bounds).persist()
    shards = merged.get_field(0).map(tuple).persist()
    return vars(quantizer) | {"shards": shards, "nodes": nodes, "cell_bounds": cell_bounds}


def _assign_cells(points: Array, quantizer: CoarseQuantizer) -> tuple[Array, Array]:
    cells = quantizer.assign_cells(points)
    return cells, np.bincount(cells, minlength=len(quantizer.centers))


def _dispatch_points(
    points: Array, cells: Array, span: range, cell_bounds: list[int]
) -> tuple[Array, _Records]:
    return find_owner_blocks(cells, cell_bounds), (points, cells, make_indices(span))


def _build_shard(records: _Records) -> tuple[_ShardRows, list[int]]:
    shard, nodes = merge_duplicates(*records)
    return (shard, records[2], nodes), [len(shard.rows)]


def _dispatch_node_ids(
    merged: _ShardRows, span: range, row_bounds: list[int]
) -> tuple[Array, tuple[Array, Array]]:
    _, rows, nodes = merged
    return find_owner_blocks(rows, row_bounds), (rows, nodes + np.int32(span.start))


def _order_by_row(records: tuple[Array, Array], span: range) -> Array:
    """Return the node ids `records[1]` in the order of their rows `records[0]`."""
    nodes = np.empty(len(span), np.int32)
    nodes[records[0] - span.start] = records[1]
    return nodes


def _scan_shard(
    shard: Shard, key_ids: Array, span: range, nodes: Array, queries: Array, k: int, antipodal: bool
) -> list[tuple[Array, Array, Array, Array]]:
    """Return (query, distance, node id, key id) of the `queries`' exact neighbours in `shard`."""
    top_k = find_exact_neighbors(queries, shard.points, k, nodes - span.start, antipodal)
    query, key, distance = to_candidate_pairs(*top_k)
    return [(query, distance, key + span.start, key_ids[key])]


def _sample_ground_truth(
    shards: RowBlocks[Shard], key_ids: RowBlocks[Array], k: int, seed: int, antipodal: bool
) -> tuple[Array, Array, Array]:
    """Return random nodes, and the node ids and the key ids of their `k` exact neighbours."""
    rng = np.random.default_rng(seed)
    sample = rng.choice(len(shards), min(2 * N_VALIDATION_QUERIES, len(shards)), replace=False)
    queries, spans = shards.get_field(0).take(sample), shards.get_row_ranges()
    scans = shards.reduce(_scan_shard, key_ids, spans, sample, queries, k, antipodal)
    query, distance, nodes, keys = stack_blocks(scans)
    best = select_top_k(CandidatePairs(query, np.arange(len(query)), distance), len(sample), k)[0]
    return sample, np.r_[nodes, -1][best], np.r_[keys, -1][best]


def _compute_probe_ranks(
    shards: RowBlocks[Shard], quantizer: CoarseQuantizer, nodes: Array, targets: Array, signs: Array
) -> Array:
    """Return the first probe at which either of `nodes[i]` and `targets[i, j]` finds the other."""
    endpoints = np.r_[nodes[np.nonzero(targets >= 0)[0]], targets[targets >= 0]]
    points, cells, _ = shards.take(endpoints)
    opposite_cells = np.roll(cells, len(endpoints) // 2)
    ranks = [quantizer.rank_cells(points * sign, opposite_cells, MAX_PROBES) for sign in signs]
    return np.reshape(ranks, (2 * len(signs), len(endpoints) // 2)).min(axis=0)


def estimate_n_probes(ranks: Array, recall: float) -> int:
    """Return how many probes reach `recall`, from the true neighbours' probe `ranks`."""
    retrieved = np.sort(ranks[np.isfinite(ranks)])[: ceil(recall * len(ranks))]
    return max(int(retrieved.max(initial=0)) + 1, MIN_PROBES)


def _select_probes(shard: Shard, quantizer: CoarseQuantizer, n_probes: int, signs: Array) -> Array:
    """Return each node's `n_probes` cells per sign, masking its own, which is already searched."""
    queries = (shard.points * sign if sign < 0 else shard.points for sign in signs)
    probes = [quantizer.find_cells(points, n_probes) for points in queries]
    probes[0][probes[0] == shard.cells[:, None]] = -1
    return np.hstack(probes)


def _list_exhaustive_probes(shard: Shard, n_cells: int, signs: Array) -> Array:
    """Return probes under which every pair of nodes is compared once per sign."""
    cells = np.arange(n_cells, dtype=np.int32)
    return np.hstack([np.where(cells >= shard.cells[:, None] + (s > 0), cells, -1) for s in signs])
