"""Features from Parquet or Arrow IPC: a column per feature, or one vector column."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.blocks.sparse import is_sparse, to_canonical_csr, to_dense
from dasklrr.errors import InputError
from dasklrr.io.arrow import as_text, format_truncated_list, from_numpy, is_list, to_string_array
from dasklrr.io.classes import validate_single_label
from dasklrr.io.location import FileInfo
from dasklrr.io.options import ReadOptions
from dasklrr.io.passthrough import pack_passthrough
from dasklrr.io.readers.base import (
    Batch,
    Source,
    normalize_column_name,
    validate_n_features,
    warn_user,
)
from dasklrr.io.readers.columns import (
    as_matrix,
    assign_roles,
    check_not_row_numbers,
    find_column,
    find_passthrough_columns,
    make_non_numeric_error,
    warn_of_unused_columns,
)
from dasklrr.io.readers.dataset import Dataset
from dasklrr.io.readers.inferred_labels import (
    drop_inferred_labels,
    find_status_column,
    warn_of_inferred_labels,
)
from dasklrr.io.readers.vectors import VectorColumn, find_vector_columns, is_numeric

# Each task parses a file's entire footer, so the number of tasks per file is bounded.
_MAX_RANGES_PER_FILE = 32
_HEAD_ROWS = 64


class ParquetSource(Source):
    """A Parquet or Arrow IPC table, read by row group. The arguments are `open_features`'s."""

    def __init__(
        self,
        url: str,
        options: ReadOptions,
        files: Sequence[FileInfo],
        file_format: str,
        fitted_features: Collection[str] = (),
    ) -> None:
        self.url, self._table = url, (table := Dataset(url, files, file_format))
        self.n_rows, names = table.n_rows, table.names
        self.interpreted_columns = (*table.partition_names, *table.class_names)
        vector_names = find_vector_columns(table.types, lambda name: table.read_head(name, 1))
        roles = assign_roles(names, options, url, table.index_names, vector_names)
        self._id, self._label = (None if i is None else names[i] for i in (roles.id, roles.label))
        self._range_index = table.range_index if self._id is None else None
        self.has_ids = self._id is not None or self._range_index is not None
        self.has_labels, self._status = self._label is not None, None
        if self._label is not None:
            validate_single_label(table.types[self._label], self._label, url)
            self._select_status(self._label)
        passthrough = find_passthrough_columns(names, options, url)
        self.passthrough_columns = tuple(names[i] for i in passthrough)
        for name in self.passthrough_columns:
            dtype = table.types[name]
            if pa.types.is_nested(getattr(dtype, "storage_type", dtype)):
                raise InputError(f"column {name!r} of {url} holds {dtype}; --show takes text")
        self._features, self._vector = [names[i] for i in roles.features], None
        if roles.is_vector:
            self._open_vector_column(options, [names[i] for i in roles.beside])
        elif options.key is not None:
            raise InputError(f"{url} has no column of vectors {options.key!r}; check --key")
        else:
            self._select_partitions(options, fitted_features)
            for name in self._features:
                if not table.path_columns.get(name, is_numeric(table.types[name])):
                    dtype = table.types[name]
                    content = "text" if name in table.path_columns else f"{dtype} values"
                    raise make_non_numeric_error(name, content, url)
            self.n_features, self.feature_names = len(self._features), tuple(self._features)
        validate_n_features(self.n_features, url, self.is_sparse)
        first = self._features[0]
        if pa.types.is_integer(table.types[first]) and self.n_features > 1 and not self.has_ids:
            head = table.read_head(first, _HEAD_ROWS)
            check_not_row_numbers(first, head.drop_null().to_pylist(), url)
        self._is_boolean = all(_is_boolean_type(table.types[name]) for name in self._features)
        self.preserves_row_order = not table.is_regrouped
        self.has_part_ids = table.is_regrouped and not self.has_ids
        self.has_ids |= self.has_part_ids

    def _select_status(self, label_name: str) -> None:
        """Find the status column of `label_name`, and warn of the inferred labels."""
        table = self._table
        if (index := find_status_column(table.names, label_name)) is None:
            return
        name = table.names[index]
        if is_numeric(table.types[name]) or pa.types.is_nested(table.types[name]):
            return
        n_inferred = sum(
            drop_inferred_labels(as_text(records[label_name]), as_text(records[name]))[1]
            for _, records in table.iter_record_batches([label_name, name])
        )
        warn_of_inferred_labels(n_inferred, self.url)
        if n_inferred:
            self._status = name
            self.interpreted_columns += (name,)

    def _open_vector_column(self, options: ReadOptions, unused_names: list[str]) -> None:
        """Measure the vector column, and warn of numeric columns among `unused_names`."""
        table, (name,) = self._table, self._features
        if options.feature_partitions:
            problem = f"the features of {self.url} are the vectors in {name!r}"
            raise InputError(f"{problem}; drop --feature-partitions")
        self._vector = VectorColumn(name, self.url, table.read_head(name, 1))
        self.n_features = self._vector.n_features
        if table.n_rows and pa.types.is_struct(table.types[name]):
            head = self._vector.to_matrix(table.read_head(name, _HEAD_ROWS), 0)
            self.n_stored = table.n_rows * head.nnz // head.shape[0] if is_sparse(head) else None
        numeric_names = [n for n in unused_names if is_numeric(table.types[n])]
        head_readers = {n: partial(self._read_head_text, n) for n in numeric_names}
        warn_of_unused_columns(name, self.n_features, head_readers, self.has_ids, self.url)

    def _read_head_text(self, name: str) -> list[str]:
        return as_text(self._table.read_head(name, _HEAD_ROWS)).to_pylist()

    def _select_partitions(self, options: ReadOptions, fitted_features: Collection[str]) -> None:
        """Keep among the features only the partitions in `options` or in `fitted_features`."""
        names = self._table.partition_names
        fitted = set(map(normalize_column_name, fitted_features))
        selected = {name for name in names if normalize_column_name(name) in fitted}
        for requested in options.feature_partitions:
            if (index := find_column(names, requested, (), self.url)) is None:
                problem = f"{self.url} has no partition column {requested!r}"
                raise InputError(f"{problem}; check --feature-partitions")
            selected.add(names[index])
        if conflicts := [name for name in names if name in selected & {self._id, self._label}]:
            raise InputError(
                f"the partition column {format_truncated_list(conflicts)} of {self.url} holds the "
                "ids or labels, so it cannot be a feature; check --feature-partitions"
            )
        if excluded := [name for name in self._features if name in names and name not in selected]:
            warn_user(
                f"the partition column {format_truncated_list(excluded)} of {self.url} is left "
                "out; see --feature-partitions, --label-column and --ignore-columns"
            )
        self._features = [name for name in self._features if name not in names]
        self._features += [name for name in names if name in selected]

    def _make_part_ids(self, first_row: int, row_count: int) -> pa.Array:
        """Return ids of the form PART#ROW for `row_count` rows of one part, from `first_row`."""
        parts = self._table.parts
        part = parts[bisect_right(parts, first_row, key=lambda part: part.starts[0]) - 1]
        indices = from_numpy(np.arange(row_count) + first_row - part.starts[0]).cast(pa.string())
        path, separator = to_string_array([part.url[len(self.url) + 1 :], "#"])
        return pc.binary_join_element_wise(path, indices, separator)

    def _iter_seek_rows(self, batch_rows: int) -> Iterable[int]:
        for part in self._table.parts:
            yield from part.starts[:: math.ceil(len(part.starts) / _MAX_RANGES_PER_FILE)]

    def _iter_raw_batches(
        self, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[tuple[int, Batch]]:
        # Decoding takes several times the memory of its result, so `step` is small. It is no power
        # of two, with which all columns would share cache sets and transpose many times slower.
        max_rows = batch_rows // 4 if self.is_sparse else (1 << 20) // self.n_features
        step = max(max_rows, 0 if self._vector else 2048) // 32 * 32 + 16
        if self.passthrough_columns:  # text can be far larger than the features
            step = min(step, batch_rows)
        optional = self._id, self._label, self._status
        names = dict.fromkeys((*self._features, *optional, *self.passthrough_columns))
        columns = [name for name in names if name is not None]
        for first_row, records in self._table.iter_record_batches(columns, step, start):
            if first_row + len(records) <= start:
                continue
            ids, labels, status = (None if n is None else as_text(records[n]) for n in optional)
            if status is not None:
                labels, _ = drop_inferred_labels(labels, status)
            if self._range_index is not None:
                index = self._range_index[first_row : first_row + len(records)]
                ids = from_numpy(np.arange(index.start, index.stop, index.step)).cast(pa.string())
            elif self.has_part_ids:
                ids = self._make_part_ids(first_row, len(records))
            if self._vector:
                X = self._vector.to_matrix(records[self._vector.name], first_row)
                X = to_canonical_csr(X) if self.is_sparse else to_dense(X)
            else:
                X = as_matrix(records.select(self._features))
            if self._is_boolean and not np.isnan(X).any():
                X = X.astype(np.uint8)
            passthrough = pack_passthrough([records[name] for name in self.passthrough_columns])
            yield first_row, Batch(X, ids, labels, passthrough)


def _is_boolean_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is bool, or a list or tensor of bool."""
    dtype = getattr(dtype, "storage_type", dtype)
    return _is_boolean_type(dtype.value_type) if is_list(dtype) else pa.types.is_boolean(dtype)
