"""Lazy arrays that are read by row slices, like those of h5py and zarr, and their container."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.lib import format as npy_format

from dasklrr.blocks.sparse import to_canonical_csr
from dasklrr.types import Array

_TRUNCATED_MESSAGE = "the file is truncated; save or copy it again"


class LazyArray(Protocol):
    """An array that can be sliced by rows, giving a NumPy array or, for text, an Arrow array.

    An optional attribute `chunks` is the shape of the blocks that are decoded together.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


def transpose_lazily(array: LazyArray) -> LazyArray:
    """Return the transpose of the matrix `array` without reading it."""
    transpose = getattr(array, "T", None)
    return _TransposedArray(array) if transpose is None else transpose


def as_vector(array: LazyArray) -> LazyArray | None:
    """Return `array` with its values along axis 0 if it has shape (n,), (n, 1) or (1, n)."""
    shape = list(array.shape)
    if len(shape) not in (1, 2) or max(shape) != math.prod(shape):
        return None
    return transpose_lazily(array) if shape[0] < shape[-1] else array


@dataclass(frozen=True)
class NpyArray:
    """A .npy array. Unlike a memory map, it works on any file object and keeps no page resident."""

    file: Any
    offset: int
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    #: Whether seeking is cheap, which it is not inside a zip archive.
    can_seek: bool

    @classmethod
    def from_file(cls, file: IO[bytes], can_seek: bool = True) -> NpyArray:
        """Parse the header of `file`, without reading the values."""
        if npy_format.read_magic(file) == (1, 0):
            header = npy_format.read_array_header_1_0(file)
        else:
            header = npy_format.read_array_header_2_0(file)
        shape, fortran_order, dtype = header
        array = cls(file, file.tell(), shape, fortran_order, dtype, can_seek)
        n_bytes = math.prod(array.shape) * array.dtype.itemsize
        if can_seek and not array.dtype.hasobject and file.seek(0, 2) < array.offset + n_bytes:
            raise EOFError(_TRUNCATED_MESSAGE)
        return array

    @property
    def T(self) -> NpyArray:
        return replace(self, shape=self.shape[::-1], fortran_order=not self.fortran_order)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self.can_seek else self.shape

    def __getitem__(self, rows: slice) -> Array:
        n_rows, *row_shape = self.shape
        start, stop, _ = rows.indices(n_rows)
        row_size = math.prod(row_shape)
        if not self.fortran_order or row_size == 1:
            return self._read_values(start * row_size, (stop - start, *row_shape))
        if not self.can_seek:
            return self._values[rows]
        offsets = (j * n_rows + start for j in range(row_size))
        return np.stack([self._read_values(offset, (stop - start,)) for offset in offsets]).T

    @cached_property
    def _values(self) -> Array:
        return self._read_values(0, self.shape[::-1]).T

    def _read_values(self, first_index: int, shape: tuple[int, ...]) -> Array:
        """Read an array of `shape` that starts at the flat index `first_index`."""
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are never loaded; "
                "save numbers with .astype(float) and text with .astype(str)"
            )
        values = np.empty(shape, self.dtype)
        self.file.seek(self.offset + first_index * self.dtype.itemsize)
        raw = values.reshape(-1).view(np.uint8)
        step = len(raw) + 1 if self.can_seek else 1 << 18  # zipfile's copy must fit the cache
        if sum(self.file.readinto(raw[i : i + step]) for i in range(0, len(raw), step)) < len(raw):
            raise EOFError(_TRUNCATED_MESSAGE)
        return values


@dataclass(frozen=True)
class SparseArray:
    """A matrix stored as CSR or CSC, read a slice of rows at a time.

    CSR is streamed. CSC is loaded in full and converted to CSR.
    """

    data: LazyArray
    indices: LazyArray
    indptr: LazyArray
    shape: tuple[int, ...]
    is_csr: bool

    @classmethod
    def from_scipy(cls, matrix: Any) -> SparseArray:
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
        return cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape, matrix.format == "csr")

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> SparseArray:
        return replace(self, shape=self.shape[::-1], is_csr=not self.is_csr)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self.is_csr else self.shape

    def __getitem__(self, rows: slice) -> Array:
        return self.read_csr(rows).toarray()

    def read_csr(self, rows: slice) -> Any:
        """Return `rows` as a canonical CSR matrix."""
        return to_canonical_csr(self._slice_csr(rows) if self.is_csr else self._csr_matrix[rows])

    @cached_property
    def _csr_matrix(self) -> Any:
        return self.T._slice_csr(slice(None)).T.tocsr()

    def _slice_csr(self, rows: slice) -> Any:
        from scipy.sparse import csr_array

        start, stop, _ = rows.indices(self.shape[0])
        indptr = self.indptr[start : stop + 1].astype(np.int64)
        entries = slice(int(indptr[0]), int(indptr[-1]))
        values = self.data[entries]  # SciPy rejects float16 and non-native byte order
        values = values.astype("f4" if values.dtype.char == "e" else values.dtype.char, copy=False)
        buffers = values, self.indices[entries], indptr - indptr[0]
        matrix = csr_array(buffers, shape=(stop - start, self.shape[1]))
        matrix.check_format()  # SciPy does not check indices, and invalid ones corrupt memory
        return matrix


@dataclass(frozen=True)
class DecodedArray:
    """A vector, by default of text, whose rows come from `decode`, as for category codes."""

    shape: tuple[int, ...]
    #: Returns a NumPy or Arrow array.
    decode: Callable[[slice], Any]
    dtype: np.dtype = np.dtype(str)  # noqa: RUF009

    def __getitem__(self, rows: slice) -> Any:
        return self.decode(rows)


@dataclass(frozen=True)
class ColumnStack:
    """A matrix whose numeric `columns` are stored separately."""

    columns: list[LazyArray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns[0].shape[0], len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*{column.dtype for column in self.columns})

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return getattr(self.columns[0], "chunks", None)

    @property
    def T(self) -> Array:
        return self[:].T

    def __getitem__(self, rows: slice) -> Array:
        return np.stack([column[rows] for column in self.columns], axis=1)


@dataclass(frozen=True)
class _TransposedArray:
    #: An h5py or zarr matrix, which can also be sliced by columns.
    T: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.T.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return self.T.chunks and self.T.chunks[::-1]

    def __getitem__(self, rows: slice) -> Array:
        return self.T[:, rows].T


class MatrixMetadata(NamedTuple):
    """What a format such as AnnData or 10x specifies about one of its matrices."""

    #: The axis that holds the samples: "rows" or "columns".
    samples: str | None = None
    #: The keys of the vectors that name the samples and the features.
    id_key: str | None = None
    feature_key: str | None = None
    #: The indices of the features to read; None for all.
    feature_indices: Sequence[int] | None = None


class Container(NamedTuple):
    """An open file of named arrays. Listing can be slow, so tasks call only `get`."""

    list_keys: Callable[[], list[str]]
    get: Callable[[str], LazyArray]
    #: Whether the file has no random access.
    is_sequential: bool = False
    #: For AnnData only, the key of `obs_names`.
    obs_names_key: str | None = None
    #: Returns the metadata of the matrix with a given key.
    describe: Callable[[str], MatrixMetadata] = lambda key: MatrixMetadata()
    #: Returns a key that `get` resolves without listing, or the array if it is already in memory.
    locate: Callable[[str], str | LazyArray] = lambda key: key
    #: Returns the other files that hold values of the arrays with the given keys.
    find_dependencies: Callable[[Sequence[str]], list[str]] = lambda keys: []
    #: Returns the keys of data frames, which `get` returns as matrices but `list_keys` omits.
    list_frames: Callable[[], list[str]] = list
