"""Row blocks in CSR format, which stay sparse until a kernel needs them dense."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dasklrr.blocks.arrays import compute_block_rows, make_even_bounds, send_row_blocks
from dasklrr.blocks.row_blocks import RowBlocks
from dasklrr.types import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A sparse matrix is wide if n_columns > WIDE_COLUMNS and n_rows * n_columns > WIDE_VALUES.
WIDE_COLUMNS = 2048
WIDE_VALUES = 2**24
# A wide matrix is projected on this many principal components.
PROJECTION_COMPONENTS = 256


def is_sparse(block: Any) -> bool:
    """Return whether `block` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(block, "tocsr")


def is_wide(n_rows: int, n_columns: int) -> bool:
    """Return whether a sparse matrix of shape (n_rows, n_columns) is too large to densify."""
    return n_columns > WIDE_COLUMNS and n_rows * n_columns > WIDE_VALUES


def compute_sparse_block_rows(n_rows: int, n_columns: int, nnz: int) -> int:
    """Return the rows per block: as for dense data or, if wide, by `nnz` and the projection."""
    if is_wide(n_rows, n_columns):
        n_columns = max(2 * nnz // n_rows, PROJECTION_COMPONENTS)
    return compute_block_rows(n_rows, n_columns)


def cast_bool_to_uint8(block: Any) -> Any:
    """Return a dense or sparse `block` with booleans as uint8, which supports subtraction."""
    return block.astype(np.uint8) if block.dtype == bool else block


def to_canonical_csr(matrix: Any) -> Any:
    """Return a CSR copy of `matrix` with sorted indices, no duplicates and no explicit zeros."""
    from scipy.sparse import csr_array

    matrix = cast_bool_to_uint8(csr_array(matrix, copy=True))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def as_sparse_row_blocks(matrix: Any) -> RowBlocks[csr_array]:
    """Partition the CSR `matrix` into blocks in canonical CSR format."""
    n_rows, n_columns = matrix.shape
    block_rows = compute_sparse_block_rows(n_rows, n_columns, matrix.nnz)
    return send_row_blocks(matrix, block_rows, to_canonical_csr)


def to_dense(block: Any) -> Array:
    """Return the dense or sparse `block` as a dense array."""
    return block.toarray() if is_sparse(block) else block


def to_dense_blocks(rows: RowBlocks[Any]) -> RowBlocks[Array]:
    """Densify the sparse `rows` lazily, with the block bounds that a dense array would have."""
    bounds = make_even_bounds(len(rows), compute_block_rows(len(rows), rows.n_columns))
    return rows.rechunk(bounds).map(to_dense)
