"""Storage formats of the n x n coefficient matrix C: low-rank factors or padded sparse rows."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import MaxAccumulator, RowBlocks, broadcast_value, require_memory
from dasklrr.types import Array


def _require_dense_memory(n_rows: int) -> None:
    require_memory(16 * n_rows**2, f"a dense {n_rows:,} x {n_rows:,} matrix", "use its factors")


@dataclass(frozen=True)
class LowRankFactors:
    """C = T U', where T and U have shape (n_rows, R) and U has orthonormal columns.

    Without labels `frame` is empty, `left` is T and `right` is U. With labels both are packed.

    Attributes
    ----------
    left : RowBlocks
        An unlabelled row starts with coordinates in the columns of `frame`. A labelled row starts
        with T's entries in the unlabelled group's columns, followed by those in its class's.
    right : RowBlocks
        A row starts with U's entries in its group's columns; U is zero in all others.
    groups : RowBlocks of shape (n_rows,)
        Each row's class, or -1 if it is unlabelled.
    frame : ndarray
        R rows, whose columns span the unlabelled rows of T.
    offsets : ndarray
        Group g has the columns `offsets[g + 1] : offsets[g + 2]`.
    """

    left: RowBlocks[Array]
    right: RowBlocks[Array]
    groups: RowBlocks[Array]
    frame: Array
    offsets: Array

    @classmethod
    def from_unpacked(cls, T: RowBlocks[Array], U: RowBlocks[Array], R: int) -> LowRankFactors:
        """Wrap the full factors `T` and `U`, of `R` columns each."""
        groups = T.get_row_ranges().map(_make_unlabelled_codes)
        return cls(T, U, groups, np.empty((0, 0)), np.array([0, R]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.left)

    def get_factors(self) -> tuple[RowBlocks[Array], RowBlocks[Array]]:
        """Return T and U, unpacked lazily."""
        if not self.frame.size:
            return self.left, self.right
        T = self.left.map(_unpack_factor, self.groups, self.offsets, self.frame)
        return T, self.right.map(_unpack_factor, self.groups, self.offsets, None)

    def toarray(self) -> Array:
        """Return C as a dense float64 array; raise `LimitError` if it does not fit in memory."""
        _require_dense_memory(len(self.left))
        T, U = (factor.gather().astype(np.float64) for factor in self.get_factors())
        return T @ U.T


@dataclass(frozen=True)
class SpectralFilter:
    """Factors that are recomputed, not stored: T = embedding * gains and U = features @ matrix."""

    gains: Array
    matrix: Array

    def to_factors(self, embedding: RowBlocks[Array], features: RowBlocks[Array]) -> LowRankFactors:
        """Return T and U, lazily, from the `embedding` and `features` of the fitted rows."""
        T = embedding.map(np.multiply, self.gains.astype(np.float32))
        U = features.map(np.matmul, broadcast_value(self.matrix.astype(np.float32)))
        return LowRankFactors.from_unpacked(T, U, len(self.gains))


def _make_unlabelled_codes(span: range) -> Array:
    return np.full(len(span), -1, np.int32)


def _unpack_factor(packed: Array, groups: Array, offsets: Array, frame: Array | None) -> Array:
    """Unpack a block of the left factor or, if `frame` is None, of the right factor."""
    full = np.zeros((len(packed), offsets[-1]), packed.dtype)
    for group in np.unique(groups):
        rows, columns = np.flatnonzero(groups == group), np.arange(*offsets[group + 1 : group + 3])
        if frame is not None and group < 0:
            full[rows] = packed[rows, : frame.shape[1]] @ frame.T
            continue
        if frame is not None:
            columns = np.r_[: offsets[1], columns]
        full[np.ix_(rows, columns)] = packed[rows, : len(columns)]
    return full


@dataclass(frozen=True)
class SparseCoefficients:
    """C in the padded (ELLPACK) sparse format.

    Attributes
    ----------
    columns, values : RowBlocks of shape (n_rows, max_nnz)
        Row i of C has `values[i]` in `columns[i]`. The padding has the column -1.
    """

    columns: RowBlocks[Array]
    values: RowBlocks[Array]

    @classmethod
    def from_csr(cls, rows: RowBlocks[sp.csr_array]) -> SparseCoefficients:
        """Convert `rows`, whose blocks are CSR matrices, in two passes."""
        rows, max_nnz = rows.map_reduce(_with_max_nnz)
        padded = rows.map(to_padded, max(int(max_nnz), 1)).persist()
        return cls(padded.get_field(0), padded.get_field(1))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), len(self.values)

    def to_csr(self) -> RowBlocks[sp.csr_array]:
        """Return C as blocks of CSR matrices, lazily."""
        return self.columns.map(from_padded, self.values, len(self.values))

    def toarray(self) -> Array:
        """Return C as a dense float64 array; raise `LimitError` if it does not fit in memory."""
        _require_dense_memory(len(self.values))
        return self.to_csr().gather().toarray().astype(np.float64)


def _with_max_nnz(rows: sp.csr_array) -> tuple[sp.csr_array, MaxAccumulator]:
    return rows, MaxAccumulator(np.diff(rows.indptr).max())


def to_padded(rows: sp.csr_array, max_nnz: int) -> tuple[Array, Array]:
    """Return the columns and values of the CSR `rows`, padded to `max_nnz` with -1 and 0."""
    present = np.arange(max_nnz) < np.diff(rows.indptr)[:, None]
    columns, values = np.full(present.shape, -1, np.int32), np.zeros(present.shape, rows.dtype)
    columns[present], values[present] = rows.indices, rows.data
    return columns, values


def from_padded(columns: Array, values: Array, n_columns: int) -> sp.csr_array:
    """Return the CSR matrix with `values` in `columns`, skipping negative columns."""
    present = columns >= 0
    indptr = np.r_[0, present.sum(axis=1).cumsum()]
    return sp.csr_array((values[present], columns[present], indptr), (len(columns), n_columns))
