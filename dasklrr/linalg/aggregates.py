"""Aggregation of strongly coupled nodes, as in algebraic multigrid: the coarse space of CG."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from dasklrr.blocks import FetchPlan, RowBlocks
from dasklrr.types import Array

#: The diagonal and off-diagonal blocks of a `MatrixShard`.
type Shard = tuple[sp.csr_array, sp.csr_array]

# The number of aggregates is n_nodes / NODES_PER_AGGREGATE within these bounds, and at least one
# per shard. A small graph thus has one aggregate per node, and is solved directly.
MIN_AGGREGATES, MAX_AGGREGATES = 512, 2048
NODES_PER_AGGREGATE = 16
N_REASSIGNMENT_SWEEPS = 2


def build_aggregates(shards: RowBlocks[Shard], halo: FetchPlan) -> tuple[RowBlocks[Array], int]:
    """Return the aggregate id of each node (-1 for none), and the number of aggregates.

    Each of the `shards` is coarsened by its local edges. A node's edges may lie mostly in its
    `halo`, so a few sweeps then reassign it to the aggregate to which it has the largest weight.
    """
    ratio = np.clip(len(shards) / NODES_PER_AGGREGATE, MIN_AGGREGATES, MAX_AGGREGATES) / len(shards)
    ids, counts = shards.map_reduce(_coarsen_shard, ratio)
    offsets = np.cumsum([0, *counts]).tolist()
    ids = ids.map(_shift_ids, ids.with_blocks(offsets[:-1])).persist()
    for _ in range(N_REASSIGNMENT_SWEEPS if ratio < 1 else 0):
        ids = shards.map(_reassign_nodes, ids, halo(ids), offsets[-1]).persist()
    return ids, offsets[-1]


def build_membership_matrix(
    group_ids: Array, n_groups: int, weights: Array | None = None
) -> sp.csr_array:
    """Return P of shape (n_nodes, n_groups) with P[i, group_ids[i]] = weights[i], by default 1.

    The row of a node whose group id is -1 is zero.
    """
    is_member = group_ids >= 0
    weights = np.ones(len(group_ids)) if weights is None else weights
    indptr = np.r_[np.int32(0), is_member.cumsum(dtype=np.int32)]
    shape = len(group_ids), n_groups
    return sp.csr_array((weights[is_member], group_ids[is_member], indptr), shape)


def multiply_membership(shard: Shard, local_P: sp.csr_array, halo_P: sp.csr_array) -> sp.csr_array:
    """Return the `shard`'s rows of W @ P, given the local and halo rows of a membership matrix."""
    return shard[0] @ local_P + shard[1] @ halo_P


def _coarsen_shard(shard: Shard, ratio: float) -> tuple[Array, list[int]]:
    """Return the local aggregate ids and `[n_aggregates]`, at most `ratio` times the node count.

    Each round merges aggregates along their heaviest edges. Weights are divided by the square root
    of the neighbour's volume, which balances the sizes. The last round merges only the strongest
    pairs. If too many aggregates remain, the largest are kept.
    """
    W, off_diagonal = shard
    max_count, ids = max(int(ratio * W.shape[0]), 1), np.arange(W.shape[0], dtype=np.int32)
    volumes = W @ np.ones(W.shape[0]) + off_diagonal @ np.ones(off_diagonal.shape[1])
    while (n_connected := np.count_nonzero(np.diff(W.indptr))) > max_count:
        sources, targets, strengths = _find_row_maxima(W, np.maximum(volumes, 1e-300) ** -0.5)
        n_merges = n_connected - int(0.8 * max_count)
        pairs = np.argsort(-strengths / volumes[sources], kind="stable")[:n_merges]
        edges = sp.coo_array((np.ones(len(pairs)), (sources[pairs], targets[pairs])), W.shape)
        n_coarse, coarse_ids = connected_components(edges, directed=False)
        P = build_membership_matrix(coarse_ids, n_coarse, np.ones(len(coarse_ids), W.dtype))
        W = P.T.tocsr() @ (W @ P)
        W = W - sp.diags_array(W.diagonal())
        ids, volumes = coarse_ids[ids], np.bincount(coarse_ids, volumes)
    largest = np.argsort(-np.bincount(ids), kind="stable")[:max_count]
    new_ids = np.full(len(volumes), -1, np.int32)
    new_ids[largest] = np.arange(len(largest))
    return new_ids[ids], [len(largest)]


def _find_row_maxima(W: sp.csr_array, scale: Array | None = None) -> tuple[Array, Array, Array]:
    """Return the nonempty rows of W @ diag(scale), and the column and value of each maximum."""
    row_nnz = np.diff(W.indptr)
    rows = np.flatnonzero(row_nnz)
    values = W.data if scale is None else W.data * scale[W.indices]
    maxima = np.maximum.reduceat(values, W.indptr[rows])
    positions = np.flatnonzero(values == maxima.repeat(row_nnz[rows]))
    return rows, W.indices[positions[np.searchsorted(positions, W.indptr[rows])]], maxima


def _reassign_nodes(shard: Shard, local_ids: Array, halo_ids: Array, n_aggregates: int) -> Array:
    memberships = (build_membership_matrix(ids, n_aggregates) for ids in (local_ids, halo_ids))
    nodes, best_ids, _ = _find_row_maxima(multiply_membership(shard, *memberships))
    new_ids = local_ids.copy()
    new_ids[nodes] = best_ids
    return new_ids


def _shift_ids(ids: Array, offset: int) -> Array:
    return np.where(ids < 0, ids, ids + offset)
