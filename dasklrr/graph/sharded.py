"""The sharded adjacency matrix with its degrees and components, and labels on its nodes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, compute_shard_rows, make_even_bounds, shuffle_records
from dasklrr.blocks.exchange import find_owner_blocks
from dasklrr.graph.edges import NodeMapping
from dasklrr.labels import Labels
from dasklrr.linalg.components import find_components
from dasklrr.linalg.sharded import MatrixShard, ShardedMatrix
from dasklrr.neighbors import expand_to_rows
from dasklrr.types import Array


@dataclass(frozen=True)
class ShardedGraph(NodeMapping):
    """A graph prepared for distributed solves.

    Attributes
    ----------
    W : ShardedMatrix of shape (n_nodes, n_nodes)
        The symmetric adjacency matrix.
    degrees : RowBlocks of shape (n_nodes,)
        The weighted degrees; 1 for an isolated node.
    components : RowBlocks of shape (n_nodes,)
        Each node's connected component, below `n_components`.
    nodes : RowBlocks of shape (n_samples,) or None
        The node of each row; None if nodes are rows.
    """

    W: ShardedMatrix
    degrees: RowBlocks[Array]
    components: RowBlocks[Array]
    n_components: int
    nodes: RowBlocks[Array] | None

    @classmethod
    def from_adjacency(
        cls, adjacency: RowBlocks[sp.csr_array], nodes: RowBlocks[Array] | None = None
    ) -> ShardedGraph:
        """Build from CSR shards of a symmetric non-negative `adjacency` without stored zeros."""
        W = ShardedMatrix.from_csr_shards(adjacency)
        return cls(W, W.shards.map(_compute_degrees).persist(), *find_components(W), nodes)

    def to_row_order[T](self, values: RowBlocks[T], row_bytes: int) -> RowBlocks[T]:
        """Return each row's entry of the per-node `values`, of `row_bytes` each."""
        if self.nodes is None:
            return values
        return expand_to_rows(values.persist(), self.nodes, row_bytes)

    def to_node_order(self, values: RowBlocks[Array], row_bytes: int) -> RowBlocks[Array]:
        """Return each node's first entry of the per-row `values`, of `row_bytes` each."""
        bounds = self.degrees.bounds
        if self.nodes is None:
            return values.rechunk(bounds)
        row_bounds = make_even_bounds(len(values), compute_shard_rows(len(values), row_bytes))
        nodes, values = self.nodes.rechunk(row_bounds), values.rechunk(row_bounds)
        addressed = nodes.map(_dispatch_to_nodes, values, bounds)
        return shuffle_records(addressed, self.degrees.spans).map(_select_first_per_node)


def _dispatch_to_nodes(
    nodes: Array, values: Array, bounds: list[int]
) -> tuple[Array, tuple[Array, Array]]:
    nodes, first = np.unique(nodes, return_index=True)
    return find_owner_blocks(nodes, bounds), (nodes, values[first])


def _select_first_per_node(records: tuple[Array, Array]) -> Array:
    return records[1][np.unique(records[0], return_index=True)[1]]


def _compute_degrees(shard: MatrixShard) -> Array:
    return replace_zero_degrees(np.add(*(part @ np.ones(part.shape[1]) for part in shard)))


def replace_zero_degrees(degrees: Array) -> Array:
    """Return `degrees` with 1 for isolated nodes, so that they can be divided by."""
    return np.where(degrees > 0, degrees, 1)


class LabelledNodes(NamedTuple):
    """The sorted labelled `nodes`, their class weights `Y`, and their `components`."""

    nodes: Array
    Y: sp.csr_array
    components: Array

    @classmethod
    def from_labels(
        cls, labels: Labels, graph: ShardedGraph, weights: Array | None = None
    ) -> LabelledNodes:
        """Sum the `weights` (default 1) of the `labels` by node of `graph` and by class."""
        nodes, index = np.unique(graph.get_node_ids(labels.rows), return_inverse=True)
        weights = np.ones(len(labels)) if weights is None else weights
        Y = sp.csr_array((weights, (index, labels.codes)), (len(nodes), labels.n_classes))
        return cls(nodes, Y, graph.components.take(nodes))

    @property
    def mass(self) -> Array:
        """The total label weight of each node."""
        return self.Y.sum(axis=1)


def scatter_to_nodes(nodes: Array, values: Array, like: RowBlocks[Array]) -> RowBlocks[Array]:
    """Return blocks partitioned as `like`, with `values` at the sorted `nodes` and 0 elsewhere."""
    return like.get_row_ranges().map(_scatter_block, like.partition_indices(nodes, values))


def _scatter_block(span: range, entries: tuple[Array, ...]) -> Array:
    block = np.zeros((len(span), *entries[1].shape[1:]), entries[1].dtype)
    block[entries[0]] = entries[1]
    return block
