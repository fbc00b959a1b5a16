"""The coefficients as a SciPy linear operator, whose products run in row blocks."""

from operator import matmul
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from dasklrr.blocks import RowBlocks, as_row_blocks, broadcast_value, require_memory
from dasklrr.blocks.all_gather import all_gather
from dasklrr.blocks.arrays import as_dask
from dasklrr.errors import InputError
from dasklrr.representation.coefficients import LowRankFactors, SparseCoefficients
from dasklrr.types import Array


class CoefficientOperator(LinearOperator):
    """The n x n coefficient matrix C, whose row i holds the weights that reconstruct row i.

    `C @ V` and `C.T @ V` never form C. For a 2-D Dask or zarr array V, `C @ V` is a Dask array.

    Parameters
    ----------
    stored : LowRankFactors or SparseCoefficients
        The stored form of C, kept as the attribute `stored`.
    """

    def __init__(self, stored: LowRankFactors | SparseCoefficients) -> None:
        super().__init__(np.dtype(np.float64), stored.shape)
        self.stored = stored

    def toarray(self) -> Array:
        """Return C as a dense float64 array; raise `LimitError` if it does not fit in memory."""
        return self.stored.toarray()

    def multiply_blocks(self, V: RowBlocks[Array]) -> RowBlocks[Array]:
        """Multiply C by row blocks, in one pass.

        Parameters
        ----------
        V : RowBlocks of shape (n_rows, n_columns)

        Returns
        -------
        RowBlocks of shape (n_rows, n_columns)
            The lazy product C V, partitioned like `V`.

        Raises
        ------
        InputError
            If `V` does not have one row for each column of C.
        """
        if len(V) != self.shape[1]:
            raise InputError(f"the coefficients combine {self.shape[1]:,} rows, not {len(V):,}")
        if isinstance(self.stored, SparseCoefficients):
            n_bytes = 16 * len(V) * V.n_columns
            require_memory(n_bytes, "a product with sparse codes", "use fewer columns")
            C = self.stored.to_csr()
            return C.map(matmul, all_gather(V, C)).rechunk(V.bounds)
        return _multiply_factors(*self.stored.get_factors(), V)

    def dot(self, x: Any) -> Any:
        if _is_lazy(x) and x.ndim == 2:
            return as_dask(self.multiply_blocks(as_row_blocks(x)))
        return super().dot(x)

    def _matmat(self, V: Any) -> Array:
        return self.multiply_blocks(as_row_blocks(V)).gather()

    def _rmatmat(self, V: Any) -> Array:
        if isinstance(self.stored, SparseCoefficients):
            C = self.stored.to_csr()
            return C.reduce(_multiply_transposed, as_row_blocks(V).rechunk(C.bounds))
        T, U = self.stored.get_factors()
        return _multiply_factors(U, T, as_row_blocks(V)).gather()

    def _rmatvec(self, v: Array) -> Array:
        return self._rmatmat(v.reshape(-1, 1))


def _multiply_factors(
    left: RowBlocks[Array], right: RowBlocks[Array], V: RowBlocks[Array]
) -> RowBlocks[Array]:
    """Return left (right' V)."""
    core = right.reduce(_multiply_transposed, V.rechunk(right.bounds))
    return left.map(matmul, broadcast_value(core)).rechunk(V.bounds)


def _multiply_transposed(block: Array | sp.csr_array, V: Array) -> Array:
    return block.T @ V


def _is_lazy(array: Any) -> bool:
    return hasattr(array, "dask") or (hasattr(array, "store") and hasattr(array, "chunks"))


def as_array_like(array: Any, rows: RowBlocks[Array]) -> Any:
    """Return `rows` as a Dask array if `array` is a Dask or zarr array, else as a NumPy array."""
    return as_dask(rows) if _is_lazy(array) else rows.gather()
