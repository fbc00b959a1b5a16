"""Distributed IVF probing: queries go to the shards of their cells, and candidates come back."""

from math import ceil
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import RowBlocks, shuffle_records
from dasklrr.blocks.exchange import find_owner_blocks, get_block_indices
from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.neighbors.exact import CandidatePairs, TopK
from dasklrr.neighbors.shards import QueryBatch, Shard, make_indices, merge_neighbors, search_shard
from dasklrr.types import Array

# At most this fraction of the nodes is copied to other shards in one round.
MAX_REMOTE_FRACTION = 0.5


class _ProbePlan(NamedTuple):
    """A shard's `probes`, and a (local node, target shard) pair for each remote query."""

    probes: Array
    nodes: Array
    targets: Array


def _plan_probes(probes: Array, shard_index: int, cell_bounds: list[int]) -> tuple[_ProbePlan, int]:
    """Return the plan, which sends a node to each other shard at most once, and its length."""
    owners = np.sort(np.where(probes < 0, shard_index, find_owner_blocks(probes, cell_bounds)))
    is_remote = (owners != shard_index) & (np.diff(owners, axis=1, prepend=-1) > 0)
    return _ProbePlan(probes, np.nonzero(is_remote)[0], owners[is_remote]), int(is_remote.sum())


def _make_queries(
    shard: Shard, span: range, key_ids: Array, plan: _ProbePlan, top_k: TopK
) -> QueryBatch:
    bounds = top_k[1][:, -1]
    return QueryBatch(make_indices(span), key_ids, shard.points, shard.cells, plan.probes, bounds)


def _dispatch_queries(local: QueryBatch, plan: _ProbePlan, part: slice) -> tuple[Array, QueryBatch]:
    return plan.targets[part], select_block_rows(local, plan.nodes[part])


def _search_remote_queries(
    shard: Shard, local: QueryBatch, remote: QueryBatch, k: int, signs: Array
) -> tuple[CandidatePairs, CandidatePairs, None]:
    return *search_shard(shard, local.key_ids, remote, k, signs, local), None


def _search_local_queries(
    shard: Shard, local: QueryBatch, top_k: TopK, span: range, signs: Array
) -> TopK:
    forward, reverse = search_shard(shard, local.key_ids, local, top_k[0].shape[1], signs, local)
    return _merge_candidates(top_k, local.key_ids, span, forward, reverse)


def _dispatch_candidates(
    rounds: tuple[CandidatePairs, ...], bounds: list[int]
) -> tuple[Array, CandidatePairs]:
    pairs = stack_blocks(rounds)
    return find_owner_blocks(pairs.query, bounds), pairs


def _merge_candidates(
    top_k: TopK, key_ids: Array, span: range, forward: CandidatePairs, *reverse: CandidatePairs
) -> TopK:
    """Merge `forward` pairs, whose queries are global node ids, and local `reverse` pairs."""
    forward = forward._replace(query=forward.query - np.int32(span.start))
    return merge_neighbors(top_k, key_ids, forward, *reverse)


def probe_cells(
    shards: RowBlocks[Shard],
    key_ids: RowBlocks[Array],
    top_k: RowBlocks[TopK],
    probes: RowBlocks[Array],
    cell_bounds: list[int],
    signs: Array,
) -> RowBlocks[TopK]:
    """Search each node's `probes`, local cells first, and merge the candidates into `top_k`.

    Shard i holds the cells `cell_bounds[i]:cell_bounds[i + 1]`. `key_ids`, `probes` and `signs`
    are as in `search_shard`.
    """
    plans, n_remote = probes.map_reduce(_plan_probes, get_block_indices(shards), cell_bounds)
    spans, n_rounds = shards.get_row_ranges(), ceil(n_remote / (MAX_REMOTE_FRACTION * len(shards)))
    local = shards.map(_make_queries, spans, key_ids, plans, top_k)
    top_k = shards.map(_search_local_queries, local, top_k, spans, signs).persist()
    if not n_rounds:
        return top_k
    local, k = shards.map(_make_queries, spans, key_ids, plans, top_k), top_k.get_field(0).n_columns
    forward, reverse = [], []
    for i in range(n_rounds):
        addressed = local.map(_dispatch_queries, plans, slice(i, None, n_rounds))
        remote = shuffle_records(addressed, shards.spans)
        pairs = shards.map_reduce(_search_remote_queries, local, remote, k, signs, n_outputs=2)
        forward.append(pairs[0])
        reverse.append(pairs[1])
        del remote
    replies = forward[0].zip(*forward[1:]).map(_dispatch_candidates, shards.bounds)
    received = shuffle_records(replies, shards.spans)
    return top_k.map(_merge_candidates, key_ids, spans, received, *reverse).persist()
