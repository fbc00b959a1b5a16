"""Ingestion: copying the input's features, ids and text columns into the store, by chunks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks, compute_block_rows, require_memory
from dasklrr.blocks.executors import get_executor
from dasklrr.blocks.sparse import is_sparse
from dasklrr.io.annotations import Annotations
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.labels import LabelFile, join_labels, merge_labels
from dasklrr.io.passthrough import unpack_passthrough
from dasklrr.io.readers import Batch, Source
from dasklrr.io.readers.base import rechunk_batches
from dasklrr.linalg.finite import NonFiniteEntry, find_non_finite, raise_if_non_finite
from dasklrr.store.arrays import Chunk, StoredArray, write_chunk
from dasklrr.store.blocks import StoredSparse, write_sparse_chunk
from dasklrr.store.dataset import StoredDataset
from dasklrr.store.groups import compute_digest

# The number of values to buffer from a file of unknown length before the chunk size is fixed.
LOOK_AHEAD_VALUES = 2**24
SPANS_PER_CORE = 16
# A task that stores a chunk of text, or formats it for a table, holds this many copies of it.
TEXT_COPIES = 5


class _CopyResult(NamedTuple):
    """The chunks written, by array name, and the non-finite entries that aborted the copy."""

    chunks: dict[str, list[Chunk]]
    non_finite: list[NonFiniteEntry]


def join_label_files(files: Sequence[LabelFile], data: StoredDataset) -> Annotations:
    """Join `files` to the rows of `data` and merge them. At least one must contain a label."""
    parts = [
        join_labels(file, data.iter_id_chunks(), data.n_rows, allow_empty=len(files) > 1)
        for file in files
    ]
    return merge_labels(parts, [file.url for file in files], data.get_ids)


def copy_source(
    source: Source, directory: StorageDirectory, dtype: np.dtype | None = None
) -> StoredDataset:
    """Copy `source` to `directory` in one pass, casting the features to `dtype` if it is set.

    Tasks copy it in parallel if it has several read ranges; otherwise this process does.
    """
    chunk_rows = source.compute_block_rows()
    if len(source.plan_read_ranges(chunk_rows)) > 1:
        with source.require_unchanged():
            chunks, non_finite = _copy_in_parallel(source, directory, chunk_rows, dtype)
    else:
        batches, chunk_rows = _open_batches(source, chunk_rows)
        batches = _iter_with_progress(batches, source.n_rows)
        chunks, non_finite = _copy_batches(batches, 0, directory, chunk_rows, dtype)
    raise_if_non_finite(non_finite, source.url, source.feature_names)
    features = chunks.pop("X")
    if len(dtypes := {chunk.dtype for chunk in features}) > 1:  # Parquet parts can differ
        return copy_source(source, directory, np.result_type(*dtypes))
    arrays = {
        name: StoredArray.from_chunks(directory / name, chunks[name], chunk_rows) for name in chunks
    }
    array_type = StoredSparse if source.is_sparse else StoredArray
    return StoredDataset(
        array_type.from_chunks(directory / "X", features, chunk_rows),
        arrays.get("ids"),
        arrays.get("labels"),
        source.feature_names,
        compute_digest(features),
        list(source.passthrough_columns),
        [arrays[f"shown.{i}"] for i in range(len(source.passthrough_columns))],
    )


def _open_batches(source: Source, chunk_rows: int) -> tuple[Iterator[Batch], int]:
    """Return the batches of `source` and their number of rows, at most `chunk_rows`.

    A file of unknown length is read ahead, so that a short one is split into smaller chunks.
    """
    batches = source.iter_batches(chunk_rows, sparse=True)
    if source.n_rows is not None:
        return batches, chunk_rows
    buffer: list[Batch] = []
    for batch in batches:
        buffer.append(batch)
        if len(buffer) * (batch.X.size + chunk_rows * source.text_bytes // 4) >= LOOK_AHEAD_VALUES:
            return chain(buffer, batches), chunk_rows
    n_rows = sum(batch.n_rows for batch in buffer)
    chunk_rows = source.limit_rows(compute_block_rows(n_rows, source.n_features))
    return rechunk_batches(buffer, chunk_rows), chunk_rows


def _iter_with_progress(batches: Iterable[Batch], n_rows: int | None) -> Iterator[Batch]:
    loop, n_copied = IterationContext("ingest"), 0
    for batch in batches:
        yield batch
        n_copied += batch.n_rows
        loop.progress(n_copied / n_rows if n_rows else 0.0, f"{n_copied:,} rows")


def _copy_in_parallel(
    source: Source, directory: StorageDirectory, chunk_rows: int, dtype: np.dtype | None
) -> _CopyResult:
    """Copy `SPANS_PER_CORE` read ranges per core and pass, so a non-finite entry aborts early."""
    loop, spans = IterationContext("ingest"), source.plan_read_ranges(chunk_rows)
    step = SPANS_PER_CORE * get_executor().count_cores()
    chunks: dict[str, list[Chunk]] = {}
    for start in range(0, len(spans), step):
        pass_spans = spans[start : start + step]
        tasks = RowBlocks.from_bounds(range(len(pass_spans) + 1)).with_blocks(pass_spans)
        result = tasks.reduce(_copy_span, source, directory, chunk_rows, dtype)
        if result.non_finite:
            break
        for name, new_chunks in result.chunks.items():
            chunks.setdefault(name, []).extend(new_chunks)
        loop.progress((start + len(pass_spans)) / len(spans), f"{pass_spans[-1][1]:,} rows")
    return _CopyResult(chunks, result.non_finite)


def _copy_span(
    span: tuple[int, int | None],
    source: Source,
    directory: StorageDirectory,
    chunk_rows: int,
    dtype: np.dtype | None,
) -> _CopyResult:
    batches = source.iter_batches(chunk_rows, *span, sparse=True)
    return _copy_batches(batches, span[0], directory, chunk_rows, dtype)


def _copy_batches(
    batches: Iterable[Batch],
    first_row: int,
    directory: StorageDirectory,
    chunk_rows: int,
    dtype: np.dtype | None,
) -> _CopyResult:
    """Write each of `batches`, which start at row `first_row`, as one chunk of each array."""
    chunks: dict[str, list[Chunk]] = {}
    for index, batch in enumerate(batches, first_row // chunk_rows):
        start = index * chunk_rows
        if non_finite := find_non_finite(batch.X, range(start, start + batch.n_rows)):
            return _CopyResult(chunks, non_finite)
        if batch.passthrough:  # later rows may have longer text than those that set `chunk_rows`
            n_bytes = TEXT_COPIES * batch.passthrough.nbytes
            description = f"the shown text of {batch.n_rows:,} rows from row {start:,}"
            require_memory(n_bytes, description, "shorten it, or drop --show")
        default_dtype = np.float64 if batch.X.dtype.itemsize > 8 else batch.X.dtype
        X = batch.X.astype(dtype or default_dtype, copy=False)
        blocks = {"X": X, "ids": batch.ids, "labels": batch.labels}
        for i, text in enumerate(unpack_passthrough(batch.passthrough)):
            blocks[f"shown.{i}"] = text
        for name, block in blocks.items():
            path = directory / name
            if is_sparse(block):
                chunks.setdefault(name, []).append(write_sparse_chunk(block, index, path))
            elif block is not None:
                chunks.setdefault(name, []).append(write_chunk(block, index, path, chunk_rows))
    return _CopyResult(chunks, [])
