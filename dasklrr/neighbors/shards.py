"""IVF search within one shard: a range of consecutive cells, with duplicate rows as one node."""

from typing import NamedTuple

import numpy as np

from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.neighbors.exact import (
    NO_CANDIDATES,
    CandidatePairs,
    TopK,
    scan_candidates,
    select_top_k,
    to_candidate_pairs,
)
from dasklrr.neighbors.quantizer import group_indices_by_label
from dasklrr.types import Array


class Shard(NamedTuple):
    """Inverted lists: the nodes' `points` sorted by `cells`, and the first row of each node."""

    points: Array
    cells: Array
    rows: Array

    def get_cell_slice(self, cell: int) -> slice:
        """Return the range of the nodes in `cell`."""
        return slice(*self.cells.searchsorted(np.array([cell, cell + 1], self.cells.dtype)))


class QueryBatch(NamedTuple):
    """Queries, which are indexed nodes or new rows. Each field has one row per query."""

    #: The id under which the query's candidates are returned.
    query_ids: Array
    #: The id of the query when it is itself a candidate of another node.
    key_ids: Array
    points: Array
    #: The cell that contains the query.
    cells: Array
    #: The cells to search, padded with -1.
    probes: Array
    #: The maximum squared distance of a candidate.
    bounds: Array


class TopKBuffer:
    """Candidate pairs, pruned periodically to each query's `k` nearest, which tightens `bounds`."""

    def __init__(self, bounds: Array, k: int) -> None:
        self.bounds, self.k, self._pairs, self._n_pending = bounds, k, [NO_CANDIDATES], 0

    def add_pairs(self, pairs: CandidatePairs) -> None:
        self._pairs.append(pairs)
        self._n_pending += len(pairs.query)
        if self._n_pending > 3 * self.k * len(self.bounds):
            keys, distances = select_top_k(self.get_pairs(), len(self.bounds), self.k)
            self._pairs, self._n_pending = [to_candidate_pairs(keys, distances)], 0
            self.bounds = np.minimum(self.bounds, distances[:, -1])

    def get_pairs(self) -> CandidatePairs:
        return stack_blocks(self._pairs)


def make_indices(span: range) -> Array:
    """Return `span` as an int32 array."""
    return np.arange(span.start, span.stop, dtype=np.int32)


def _hash_rows(points: Array) -> Array:
    """Hash each row of `points`, rounded to about six digits of its largest entry."""
    exponent = np.frexp(np.abs(points).max(axis=1, initial=0))[1]
    digits = np.rint(np.ldexp(points, 20 - exponent[:, None])).astype(np.int32)
    weights = np.random.default_rng(0).integers(2**63, size=points.shape[1] + 1)
    return np.einsum("ij,j->i", digits, weights[1:]) + exponent * weights[0]


def merge_duplicates(points: Array, cells: Array, rows: Array) -> tuple[Shard, Array]:
    """Return the shard of the distinct `points`, and the node within it of each of the `rows`."""
    representatives, nodes, n_nodes = [np.empty(0, np.intp)], np.empty(len(rows), np.int32), 0
    for _, members in group_indices_by_label(cells):
        hashes = _hash_rows(points.take(members, axis=0))
        _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        order = np.argsort(first)  # node ids must not depend on the hashes, hence on rounding
        nodes[members] = np.argsort(order)[inverse] + n_nodes
        representatives.append(members[first[order]])
        n_nodes += len(first)
    indices = np.concatenate(representatives)
    return Shard(points.take(indices, axis=0), cells[indices], rows[indices]), nodes


def search_within_cells(shard: Shard, key_ids: Array, k: int) -> TopK:
    """Return each node's `k` nearest other nodes in the same cell, as their `key_ids`."""
    keys, distances = np.empty((len(key_ids), k), np.int32), np.empty((len(key_ids), k), np.float32)
    for cell in np.unique(shard.cells):
        members = shard.get_cell_slice(cell)
        points = shard.points[members]
        query, key, distance = scan_candidates(points, points, k + 1)[0]
        mask = query != key
        pairs = CandidatePairs(query[mask], key_ids[members][key[mask]], distance[mask])
        keys[members], distances[members] = select_top_k(pairs, len(points), k)
    return keys, distances


def search_shard(
    shard: Shard,
    key_ids: Array,
    queries: QueryBatch,
    k: int,
    signs: Array,
    local: QueryBatch | None = None,
) -> tuple[CandidatePairs, CandidatePairs]:
    """Search the cells of `shard` that `queries` probe; return the forward and reverse pairs.

    Forward pairs include each query's `k` nearest nodes, as their `key_ids`. The columns of
    `queries.probes` form one equal group per entry of `signs`; sign -1 searches negated points.

    Reverse pairs are candidates for the shard's nodes among the queries, and need those nodes as
    the batch `local`. They omit queries whose cell the node probes, so that no pair counts twice.
    """
    forward = TopKBuffer(queries.bounds, k)
    reverse = TopKBuffer(local.bounds if local else np.empty(0), k)
    signs = signs.repeat(queries.probes.shape[1] // len(signs))
    is_in_shard = np.isin(queries.probes, shard.cells, kind="table")
    for sign in np.unique(signs):
        rows, columns = np.nonzero(is_in_shard & (signs == sign))
        for cell, selected in group_indices_by_label(queries.probes[rows, columns]):
            batch, members = rows[selected].astype(np.int32), shard.get_cell_slice(cell)
            points = queries.points.take(batch, axis=0)
            keys = shard.points[members] if sign > 0 else -shard.points[members]
            bounds = forward.bounds[batch], reverse.bounds[members] if local else None
            (query, key, distance), reverse_pairs = scan_candidates(points, keys, k, *bounds)
            forward.add_pairs(CandidatePairs(batch[query], key_ids[members][key], distance))
            if local:
                query, key, distance = reverse_pairs
                probed = local.probes[members][:, signs == sign][query]
                mask = (probed != queries.cells[batch[key], None]).all(axis=1)
                query, key = query[mask] + np.int32(members.start), batch[key[mask]]
                reverse.add_pairs(CandidatePairs(query, queries.key_ids[key], distance[mask]))
    pairs = forward.get_pairs()
    return pairs._replace(query=queries.query_ids[pairs.query]), reverse.get_pairs()


def merge_neighbors(top_k: TopK, key_ids: Array | None, *candidates: CandidatePairs) -> TopK:
    """Return `top_k` updated with the `candidates`, excluding key `key_ids[i]` for query i.

    In an antipodal search a node can be a candidate of itself.
    """
    pairs = stack_blocks([to_candidate_pairs(*top_k), *candidates])
    if key_ids is not None and not (mask := pairs.key != key_ids[pairs.query]).all():
        pairs = select_block_rows(pairs, np.flatnonzero(mask))
    return select_top_k(pairs, *top_k[0].shape)
