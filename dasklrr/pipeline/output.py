"""Streaming output of a result table whose chunks are computed by tasks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import dask
import pyarrow as pa

from dasklrr.blocks import RowBlocks, make_even_bounds
from dasklrr.blocks.executors import get_cluster_executor, get_executor
from dasklrr.errors import DasklrrWarning
from dasklrr.io import location
from dasklrr.io.output_file import Output
from dasklrr.io.table import to_csv_lines, write_part, write_table
from dasklrr.io.table_parts import PartStaging, open_part_staging

ONE_FILE_ROWS = 2_000_000
# A part has about PART_CELLS cells. A process buffers at most MAX_BUFFERED_CELLS, or one chunk.
PART_CELLS, MAX_BUFFERED_CELLS = 2**22, 2**24
CHUNKS_PER_CORE = 8

type ChunkCounter = Callable[[pa.Table], dict[str, int]]


def _count_rows(chunk: pa.Table) -> dict[str, int]:
    return {"n_rows": len(chunk)}


@dataclass(frozen=True)
class ResultTable:
    """A lazy table.

    Attributes
    ----------
    chunks : iterable of RowBlocks
        The rows, in order. Each block is an Arrow table.
    n_rows : int or None
        None if the length of the input is unknown.
    n_columns : int
        The approximate number of cells per row.
    class_names : pyarrow.Array
        The values of the column `label`, in the order of the probability columns, if any.
    count_chunk : callable
        Returns the counts of a chunk, for `WriteCounters`.
    """

    chunks: Iterable[RowBlocks[pa.Table]]
    n_rows: int | None
    n_columns: int
    class_names: pa.Array
    count_chunk: ChunkCounter = _count_rows

    def iter_batches(self, get_max_chunks: Callable[[int], int]) -> Iterator[RowBlocks[pa.Table]]:
        """Yield batches of at most `get_max_chunks(cells per chunk)` chunks, and at least one."""
        for chunks in self.chunks:
            step = max(get_max_chunks(self.n_columns * max(map(len, chunks.spans))), 1)
            for start, stop in pairwise(make_even_bounds(len(chunks.spans), step)):
                batch = chunks.select_blocks(range(start, stop))
                # Blocks are assigned to workers by row index: restart at 0 to use all workers.
                yield batch.with_bounds([0, *(s.stop - batch.spans[0].start for s in batch.spans)])


class WriteCounters:
    """Running sums of `ResultTable.count_chunk`. `progress` gets the number of rows written."""

    def __init__(self, progress: Callable[[int], None] = lambda n_rows: None) -> None:
        self.progress, self.counts = progress, Counter[str]()

    def add_counts(self, counts: dict[str, int]) -> None:
        self.counts.update(counts)
        self.progress(self.counts["n_rows"])


def is_partitioned_output(url: str, n_rows: int | None) -> bool:
    """Return whether a table of `n_rows` at `url` is written as a directory of Parquet parts."""
    max_rows = float(dask.config.get("dasklrr.one-file-rows", ONE_FILE_ROWS))
    return location.get_suffix(url) == ".parquet" and (n_rows or 0) > max_rows


def write_result(output: Output, result: ResultTable, counters: WriteCounters) -> None:
    """Write `result` to `output`: one file or, for a long Parquet table, a directory of parts.

    An existing table is replaced only after `counters` has counted the last row.
    """
    url = output.url
    if is_partitioned_output(url, result.n_rows):
        with open_part_staging(url, output.permissions) as staging:
            if _can_workers_write(staging):
                staging.commit_parts(_write_parts(staging, result, counters), output.guard)
                return
        warnings.warn(
            f"{url} is written as one file by this process, which is slower: parts need a "
            "directory that all workers can write to, and where files can be listed and deleted",
            DasklrrWarning,
            stacklevel=2,
        )
    encode = to_csv_lines if location.get_suffix(url) == ".csv" else None
    write_table(output, iter_table_chunks(result, counters, encode))


def iter_table_chunks[T = pa.Table](
    result: ResultTable, counters: WriteCounters, encode: Callable[[pa.Table], T] | None = None
) -> Iterator[T]:
    """Yield the chunks of `result` to this process in order. Their tasks apply `encode`."""
    max_chunks = CHUNKS_PER_CORE * get_executor().count_cores()
    for batch in result.iter_batches(lambda cells: min(max_chunks, MAX_BUFFERED_CELLS // cells)):
        chunks, counts = batch.reduce(_encode_chunk, encode, result.count_chunk)
        yield from chunks
        del chunks
        counters.add_counts(counts)


def _encode_chunk[T](
    chunk: pa.Table, encode: Callable[[pa.Table], T] | None, count_chunk: ChunkCounter
) -> tuple[list[T], dict[str, int]]:
    return [encode(chunk) if encode else chunk], count_chunk(chunk)


def _can_workers_write(staging: PartStaging) -> bool:
    cluster = get_cluster_executor()
    probes = cluster.run_on_workers(staging.write_probe).values() if cluster else ()
    return staging.verify_probes([staging.write_probe(), *probes])


def _write_parts(staging: PartStaging, result: ResultTable, counters: WriteCounters) -> list[str]:
    """Write `result` to `staging`, one part per core and pass; return the parts' checksums."""
    n_cores, checksums = get_executor().count_cores(), list[str]()
    for batch in result.iter_batches(lambda cells: n_cores * max(PART_CELLS // cells, 1)):
        bounds = make_even_bounds(len(batch.spans), -(-len(batch.spans) // n_cores))
        spans = RowBlocks.from_bounds([batch.bounds[i] for i in bounds]).spans
        parts = batch.group_blocks([range(*pair) for pair in pairwise(bounds)], spans)
        indices = parts.with_blocks(range(len(checksums), len(checksums) + len(spans)))
        new_checksums, counts = parts.reduce(_write_part, indices, staging, result.count_chunk)
        checksums += new_checksums
        counters.add_counts(counts)
    return checksums


def _write_part(
    chunks: Sequence[pa.Table], index: int, staging: PartStaging, count_chunk: ChunkCounter
) -> tuple[list[str], dict[str, int]]:
    """Write `chunks` as the part `index`, and return `([checksum], counters)`."""
    part = pa.concat_tables(chunks)
    return [write_part(staging.get_part_url(index), part)], count_chunk(part)
