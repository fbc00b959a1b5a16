"""The stored copy of the input data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from dasklrr.errors import InputError
from dasklrr.io.arrow import format_truncated_list, from_numpy
from dasklrr.io.location import list_files
from dasklrr.io.readers.base import normalize_column_name
from dasklrr.store.arrays import StoredArray
from dasklrr.store.blocks import StoredSparse
from dasklrr.types import Array


@dataclass(frozen=True)
class StoredDataset:
    """The stored copy of an input file. `digest` depends only on the values of `X`."""

    X: StoredArray | StoredSparse
    ids: StoredArray | None
    labels: StoredArray | None
    feature_names: tuple[str, ...] | None
    digest: str
    #: The names of the passthrough columns, and their text.
    shown_names: list[str]
    shown: list[StoredArray]

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.X, StoredSparse)

    def measure_text_bytes(self) -> int:
        """Return the size of the largest chunk, summed over the id and passthrough columns."""
        return self._text_bytes

    @cached_property
    def _text_bytes(self) -> int:
        """Cached, because listing the files of a remote store takes requests."""
        columns = filter(None, [self.ids, *self.shown])
        return sum(max((f.size for f in list_files(c.directory.url)), default=0) for c in columns)

    def iter_id_chunks(self) -> Iterator[pa.Array] | None:
        """Return an iterator over the chunks of the id column, or None if there is none."""
        return None if self.ids is None else iter_text_chunks(self.ids)

    def get_ids(self, indices: ArrayLike) -> list[str]:
        """Return the ids of the rows `indices`. Without an id column, these are the indices."""
        if self.ids:
            return _read_text_rows(self.ids, indices)
        return list(map(str, np.asarray(indices, np.int64)))

    def require_passthrough(self, names: Iterable[str], store: str) -> None:
        """Raise `InputError` unless the passthrough columns `names` were copied into `store`."""
        stored_names = set(map(_normalize_base_name, self.shown_names))
        if missing := [name for name in names if _normalize_base_name(name) not in stored_names]:
            raise InputError(
                f"{store} has no copy of the column {format_truncated_list(missing)}; "
                'run "dasklrr label" on the data again, with --show'
            )

    def get_passthrough(self, indices: ArrayLike) -> dict[str, list[str]]:
        """Return the text of the rows `indices` in each passthrough column, by column name."""
        columns = zip(self.shown_names, self.shown, strict=True)
        return {name: _read_text_rows(stored, indices) for name, stored in columns}


def as_floats(block: Array) -> Array:
    """Return `block` as float32, or as float64 if float32 cannot represent its dtype."""
    return block.astype(np.result_type(block.dtype, np.float32), copy=False)


def iter_text_chunks(array: StoredArray) -> Iterator[pa.Array]:
    return map(array.read, array.ranges.spans)


def _normalize_base_name(name: str) -> str:
    return normalize_column_name(name.rpartition("/")[2])


def _read_text_rows(stored: StoredArray, indices: ArrayLike) -> list[str]:
    """Return the rows `indices` of the text column `stored`, reading only their chunks."""
    chunk_indices, offsets = np.divmod(np.asarray(indices, np.int64), stored.chunk_rows)
    texts, spans = np.empty(len(chunk_indices), object), stored.ranges.spans
    for index in np.unique(chunk_indices):
        in_chunk = chunk_indices == index
        texts[in_chunk] = stored.read(spans[index]).take(from_numpy(offsets[in_chunk])).to_pylist()
    return texts.tolist()
