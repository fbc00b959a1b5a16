"""A Parquet or Arrow IPC file, or a directory of parts, as one table."""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import (
    NUMBER_PATTERN,
    format_truncated_list,
    from_numpy,
    mask_as_null,
    to_string_array,
)
from dasklrr.io.location import FileInfo
from dasklrr.io.readers.arrow_ipc import ArrowFormat


class Part(NamedTuple):
    """One file of a `Dataset`."""

    url: str
    #: The values of its Hive partitions.
    keys: dict[str, str | None]
    #: The first row index of each row group, followed by the stop index of the last.
    starts: list[int]


class ParquetFormat:
    """The operations of `ArrowFormat`, for Parquet."""

    def find_parts(self, url: str, files: Sequence[FileInfo]) -> dict[str, dict[str, str | None]]:
        """Return the partition values of each part of the directory `url`, listed as `files`."""
        from dasklrr.io.readers.parts import find_parts

        return find_parts(url, files)

    def read_layout(self, url: str) -> tuple[pa.Schema, list[int]]:
        """Return the schema of the file `url` and the row count of each row group."""
        with _open_parquet(url) as file:
            metadata = file.metadata
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            return file.schema_arrow, [group.num_rows for group in groups]

    def read_batches(
        self, url: str, groups: list[int], columns: list[str], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of the row `groups` of `url`, at most `batch_rows` rows at a time."""
        buffer_size = min(max((8 << 20) // max(len(columns), 1), 1 << 12), 1 << 22)
        with _open_parquet(url, buffer_size) as file:
            yield from file.iter_batches(batch_rows, groups, columns)


class Dataset:
    """The metadata of a table's parts. It holds no open file, so tasks can pickle it.

    `files` and `file_format` are the result of `find_format(url)`.
    """

    def __init__(self, url: str, files: Sequence[FileInfo], file_format: str = ".parquet") -> None:
        self._format = ArrowFormat() if file_format == ".arrow" else ParquetFormat()
        part_keys = {url: {}} if files[0].url == url else self._format.find_parts(url, files)
        first_url, *other_urls = part_keys
        schema, first_counts = self._format.read_layout(first_url)
        with ThreadPoolExecutor(8) as pool:
            other_counts = pool.map(self._read_row_counts, other_urls, repeat(schema))
            row_counts = [first_counts, *other_counts]
        self.parts: list[Part] = []
        self.n_rows = 0
        for (part_url, keys), counts in zip(part_keys.items(), row_counts, strict=True):
            self.parts.append(Part(part_url, keys, list(accumulate(counts, initial=self.n_rows))))
            self.n_rows += sum(counts)
        key_names = dict.fromkeys(name for part in self.parts for name in part.keys)
        #: Partition columns that only the paths hold, and whether all their values are numeric.
        #: They are read as text, which preserves an id or class such as 007.
        self.path_columns = {
            name: all(re.fullmatch(NUMBER_PATTERN, p.keys.get(name) or "0") for p in self.parts)
            for name in key_names
            if name not in schema.names
        }
        self.names: list[str] = [*schema.names, *self.path_columns]
        #: All partition columns, including those that the writer also stored in each part.
        self.partition_names = [name for name in self.names if name in key_names]
        self.class_names = _get_class_names(schema)
        self.types = dict(zip(schema.names, schema.types, strict=True))
        self.types |= dict.fromkeys([*self.path_columns, *self.class_names], pa.string())
        #: Whether the writer has regrouped the rows by partition, and so lost their order.
        self.is_regrouped = len({frozenset(part.keys.items()) for part in self.parts}) > 1
        entries = (schema.pandas_metadata or {}).get("index_columns", [])
        #: The columns that hold a pandas index.
        self.index_names = [entry for entry in entries if isinstance(entry, str)]
        ranges = [range(e["start"], e["stop"], e["step"]) for e in entries if isinstance(e, dict)]
        ranges = [r for r in ranges if len(r) == self.n_rows and r != range(self.n_rows)]
        #: A pandas `RangeIndex` other than 0, 1, 2..., which is stored as metadata only.
        self.range_index = ranges[0] if ranges and not self.is_regrouped else None

    def iter_record_batches(
        self, columns: Sequence[str], batch_rows: int = 1 << 16, start: int = 0
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield (first row index, record batch of `columns`) from the row group of row `start`."""
        stored_names = [name for name in columns if name not in self.path_columns]
        path_names = [name for name in dict.fromkeys(columns) if name in self.path_columns]
        for url, keys, starts in self.parts:
            groups = [g for g, end in enumerate(starts[1:]) if end > max(start, starts[g])]
            if not groups:
                continue
            first_row = starts[groups[0]]
            for records in self._format.read_batches(url, groups, stored_names, batch_rows):
                for name in path_names:
                    values = _repeat_text(keys.get(name), len(records))
                    records = records.append_column(name, values)
                for name in self.class_names.keys() & stored_names:
                    labels = _decode_classes(records[name], self.class_names[name])
                    records = records.set_column(records.schema.get_field_index(name), name, labels)
                yield first_row, records
                first_row += len(records)

    def _read_row_counts(self, part_url: str, schema: pa.Schema) -> list[int]:
        """Return the row count of each row group of `part_url`, which must match `schema`."""
        with location.translate_io_errors(part_url):
            part_schema, row_counts = self._format.read_layout(part_url)
        if differing := sorted(set(part_schema.names) ^ set(schema.names)):
            raise InputError(
                f"{part_url} and the directory's first file differ in the column "
                f"{format_truncated_list(differing)}; a directory must hold parts of one table"
            )
        return row_counts

    def read_head(self, column: str, n_rows: int) -> pa.Array:
        """Return at most `n_rows` leading values of `column`."""
        for _, records in self.iter_record_batches([column], n_rows):
            return records[column]
        return pa.nulls(0, self.types[column])


def _open_parquet(url: str, buffer_size: int = 0) -> pq.ParquetFile:
    """Open `url` for streaming reads of `buffer_size`; pre-buffering would retain all its bytes."""
    source = location.open_file(url) if location.is_remote(url) else url
    return pq.ParquetFile(source, pre_buffer=False, buffer_size=buffer_size)


def _repeat_text(value: str | None, n_rows: int) -> pa.Array:
    if value is None:
        return pa.nulls(n_rows, pa.string())
    return pa.repeat(to_string_array([value])[0], n_rows)


def _decode_classes(codes: pa.Array, class_names: list[str]) -> pa.Array:
    """Return the entry of `class_names` for each of `codes`, and null for a negative code."""
    is_unlabelled = pc.less(codes, from_numpy(np.zeros(1, np.int64))[0])
    return to_string_array(class_names).take(mask_as_null(is_unlabelled, codes))


def _get_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each Hugging Face `ClassLabel` column of `schema`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        name: feature["names"]
        for name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if name in schema.names and pa.types.is_integer(schema.field(name).type)
    }
