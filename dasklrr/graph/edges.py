"""A graph stored as padded lists of outgoing edges, and its symmetric adjacency matrix."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, compute_shard_rows, make_even_bounds, shuffle_records
from dasklrr.blocks.exchange import find_owner_blocks
from dasklrr.neighbors.shards import make_indices
from dasklrr.types import Array

#: (rows, columns, weights) of a sparse matrix's entries.
type _Triplets = tuple[Array, Array, Array]


class NodeMapping:
    """Base of the graph classes, whose `nodes` map rows to nodes; None is the identity."""

    nodes: RowBlocks[Array] | None

    def get_node_ids(self, rows: Array) -> Array:
        """Return the node id of each of the row indices `rows`."""
        return rows if self.nodes is None else self.nodes.take(rows)


@dataclass(frozen=True)
class Graph(NodeMapping):
    """The undirected graph W = (A + A') / 2, where ``A[i, targets[i]] = weights[i]``.

    Attributes
    ----------
    targets, weights : RowBlocks of shape (n_nodes, max_out_degree)
        Each node's outgoing edges. `targets` is padded with -1.
    nodes : RowBlocks of shape (n_samples,) or None
        The node of each row; None if nodes are rows.
    recall : float
        The measured fraction of the true neighbours that are among `targets`.
    kth_neighbor_distance : RowBlocks of shape (n_nodes,) or None
        The distance to each node's last neighbour, if the edges come from distances.
    """

    targets: RowBlocks[Array]
    weights: RowBlocks[Array]
    nodes: RowBlocks[Array] | None = None
    recall: float = 1.0
    kth_neighbor_distance: RowBlocks[Array] | None = None

    def to_scipy(self) -> sp.csr_array:
        """Return W in this process, in row order, with shape (n_samples, n_samples).

        The first of several duplicate rows has their node's edges. Each other has one edge, to the
        first, with the maximum of those weights: a clique would have quadratically many edges.
        """
        W = sp.coo_array(self.build_adjacency().gather())
        if self.nodes is None:
            return W.tocsr()
        nodes = self.nodes.gather()
        first = np.unique(nodes, return_index=True)[1].astype(np.int32)
        copies = np.flatnonzero(first[nodes] != np.arange(len(nodes))).astype(np.int32)
        max_weights = W.max(axis=1).toarray().ravel()[nodes[copies]]
        weights, originals = np.where(max_weights > 0, max_weights, 1), first[nodes[copies]]
        coords = np.r_[first[W.row], copies, originals], np.r_[first[W.col], originals, copies]
        return sp.csr_array((np.r_[W.data, weights, weights], coords), (len(nodes), len(nodes)))

    def build_adjacency(self, n_columns: int = 1) -> RowBlocks[sp.csr_array]:
        """Return W by node as CSR shards, sized for solves with `n_columns` right-hand sides."""
        n_nodes = len(self.targets)
        row_bytes = 12 * self.targets.n_columns + 10 * n_columns
        bounds = make_even_bounds(n_nodes, compute_shard_rows(n_nodes, row_bytes))
        ranges, edges = RowBlocks.from_bounds(bounds), self.targets.zip(self.weights)
        outgoing = edges.rechunk(bounds).map(_build_directed_shard, ranges, n_nodes).persist()
        incoming = shuffle_records(outgoing.map(_dispatch_transpose, ranges, bounds), ranges.spans)
        return outgoing.map(_symmetrize_shard, incoming, ranges)


def _build_directed_shard(edges: tuple[Array, Array], span: range, n_nodes: int) -> sp.csr_array:
    """Return the rows `span` of A / 2, without self-loops."""
    targets, weights = edges
    mask = (targets >= 0) & (weights > 0) & (targets != make_indices(span)[:, None])
    indptr = np.r_[0, mask.sum(axis=1).cumsum()].astype(np.int32)
    data = (weights[mask] / 2, targets[mask].astype(np.int32, copy=False), indptr)
    return sp.csr_array(data, shape=(len(span), n_nodes))


def _dispatch_transpose(A: sp.csr_array, span: range, bounds: list[int]) -> tuple[Array, _Triplets]:
    """Address each edge of `A`, reversed, to the shard of its target."""
    sources = np.repeat(make_indices(span), np.diff(A.indptr))
    return find_owner_blocks(A.indices, bounds), (A.indices, sources, A.data)


def _symmetrize_shard(A: sp.csr_array, incoming: _Triplets, span: range) -> sp.csr_array:
    rows, columns, weights = incoming
    transpose = sp.csr_array((weights, (rows - np.int32(span.start), columns)), shape=A.shape)
    return A.sorted_indices() + transpose
