"""A symmetric sparse matrix partitioned into row shards, and its product with dense blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import FetchPlan, RowBlocks
from dasklrr.linalg.aggregates import build_aggregates
from dasklrr.types import Array


class MatrixShard(NamedTuple):
    """A shard's rows, split into the columns of its local nodes and those of its halo.

    The halo is the set of nodes in other shards that are adjacent to a local node.
    """

    diagonal_block: sp.csr_array
    off_diagonal_block: sp.csr_array


@dataclass(frozen=True)
class ShardedMatrix:
    """A symmetric sparse matrix of shape (n_nodes, n_nodes), partitioned by row.

    Attributes
    ----------
    shards : RowBlocks of MatrixShard
        The rows of each shard.
    halo : FetchPlan
        `halo(X)` fetches, for each shard, the rows of `X` that belong to its halo.
    """

    shards: RowBlocks[MatrixShard]
    halo: FetchPlan

    @classmethod
    def from_csr_shards(cls, rows: RowBlocks[sp.csr_array]) -> ShardedMatrix:
        """Build the matrix from `rows`, whose blocks are CSR matrices with n_nodes columns."""
        split = rows.map(_split_columns, rows.get_row_ranges()).persist()
        return cls(split.get_field(0).persist(), FetchPlan(split.get_field(1), rows.bounds))

    def __matmul__(self, X: RowBlocks[Array]) -> RowBlocks[Array]:
        X = X.persist()
        return self.shards.map(multiply_shard, X, self.halo(X))

    @cached_property
    def aggregates(self) -> tuple[RowBlocks[Array], int]:
        """The aggregate id of each node (-1 for none), and the number of aggregates."""
        return build_aggregates(self.shards, self.halo)

    def scale_symmetrically(self, scale: RowBlocks[Array], dtype: type) -> ShardedMatrix:
        """Return diag(scale) @ self @ diag(scale) in `dtype`, lazily."""
        shards = self.shards.map(_scale_shard, scale, self.halo(scale), dtype)
        return ShardedMatrix(shards, self.halo)

    def persist(self) -> ShardedMatrix:
        """Return the matrix with its shards evaluated."""
        return ShardedMatrix(self.shards.persist(), self.halo)


def multiply_shard(shard: MatrixShard, local: Array, halo: Array) -> Array:
    """Return the `shard`'s rows of W @ X, given the `local` and the `halo` rows of X."""
    product = shard.diagonal_block.T @ local  # symmetric, and SciPy multiplies CSC faster than CSR
    if shard.off_diagonal_block.nnz:
        product += shard.off_diagonal_block @ halo
    return product


def _select_entries(rows: sp.csr_array, mask: Array, columns: Array, width: int) -> sp.csr_array:
    """Return the stored entries of `rows` in `mask`, with `columns` as their column indices."""
    indptr = np.r_[np.int32(0), mask.cumsum(dtype=np.int32)][rows.indptr]
    return sp.csr_array((rows.data[mask], columns, indptr), shape=(rows.shape[0], width))


def _split_columns(rows: sp.csr_array, span: range) -> tuple[MatrixShard, Array]:
    """Return the shard of `rows`, whose local nodes are `span`, and the node ids of its halo."""
    columns = rows.indices.astype(np.int32, copy=False)
    is_local = (columns >= span.start) & (columns < span.stop)
    halo, halo_columns = np.unique(columns[~is_local], return_inverse=True)
    diagonal = _select_entries(rows, is_local, columns[is_local] - np.int32(span.start), len(span))
    off_diagonal = _select_entries(rows, ~is_local, halo_columns.astype(np.int32), len(halo))
    return MatrixShard(diagonal, off_diagonal), halo


def _scale_shard(shard: MatrixShard, local: Array, halo: Array, dtype: type) -> MatrixShard:
    def scale_block(block: sp.csr_array, column_scale: Array) -> sp.csr_array:
        data = np.repeat(local, np.diff(block.indptr))
        data *= block.data
        data *= column_scale[block.indices]
        return sp.csr_array((data.astype(dtype), block.indices, block.indptr), shape=block.shape)

    diagonal, off_diagonal = shard
    return MatrixShard(scale_block(diagonal, local), scale_block(off_diagonal, halo))
