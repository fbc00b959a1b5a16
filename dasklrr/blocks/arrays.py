"""Partitioning of arrays into blocks and shards, and of blocks into cache-sized tiles."""

import sys
from collections.abc import Callable, Iterator
from math import ceil
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

import numpy as np

from dasklrr.blocks.executors import (
    get_cluster_executor,
    get_current_worker,
    get_executor,
)
from dasklrr.blocks.passes import load_block
from dasklrr.blocks.row_blocks import RowBlocks
from dasklrr.blocks.unwritten import UnwrittenRowMask
from dasklrr.errors import InputError, LimitError
from dasklrr.types import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TILE_ROWS = 512
TILE_VALUES = 2**16
BLOCK_VALUES = 2**22
MAX_BLOCK_ROWS = 2**15
# Row indices, and edge indices within a shard, are int32.
MAX_ROWS = MAX_SHARD_BYTES = 2**31 - 1


def iter_tiles(n_rows: int, tile_rows: int = TILE_ROWS) -> Iterator[slice]:
    """Yield slices of `tile_rows` rows, so that a kernel's temporaries fit in the CPU cache."""
    return (slice(start, min(start + tile_rows, n_rows)) for start in range(0, n_rows, tile_rows))


def compute_tile_rows(n_columns: int) -> int:
    """Return the number of rows per tile for elementwise work on `n_columns` columns."""
    return max(TILE_VALUES // max(n_columns, 1), 1)


def _validate_row_count(n_rows: int) -> None:
    if n_rows > MAX_ROWS:
        raise LimitError(f"the data has {n_rows:,} rows, and the limit is {MAX_ROWS:,}; split it")


def make_even_bounds(n_rows: int, block_rows: int) -> list[int]:
    """Return the bounds of blocks of `block_rows` rows; the last block may be shorter."""
    _validate_row_count(n_rows)
    return [*range(0, max(n_rows, 1), block_rows), n_rows]


def compute_block_rows(n_rows: int | None, n_columns: int) -> int:
    """Return the rows per block: at most 16 MB of float32, and 8 blocks if `n_rows` allows."""
    max_rows = int(np.clip(BLOCK_VALUES // max(n_columns, 1), 64, MAX_BLOCK_ROWS))
    if n_rows is None:
        return max_rows
    _validate_row_count(n_rows)
    n_blocks = max(ceil(n_rows / max_rows), min(8, n_rows // 2048), 1)
    n_blocks += n_blocks % 2 if n_blocks > 1 else 0
    return max(ceil(n_rows / n_blocks), 1)


def compute_shard_rows(n_rows: int, row_bytes: int) -> int:
    """Return the rows per shard, which is a block in a step that exchanges rows between blocks.

    Fewer shards mean smaller halos, so shards are as large as a task's memory allows at `row_bytes`
    per row, but a small job still gets one per core.
    """
    executor = get_executor()
    max_rows = max(min(executor.get_task_memory() // 24, MAX_SHARD_BYTES) // row_bytes, 1024)
    n_cores = executor.count_cores()
    n_shards = max(min(n_cores, n_rows // 2048), 1)
    if n_rows > max_rows * n_shards:
        n_shards = ceil(n_rows / (max_rows * n_cores)) * n_cores
    return max(ceil(n_rows / n_shards), 1)


def as_row_blocks(array: Any, block_rows: int | None = None) -> RowBlocks[Array]:
    """Partition an array into dense row blocks.

    Parameters
    ----------
    array : NumPy, SciPy sparse, zarr or Dask array of shape (n_rows, ...)
        A zarr array in a local directory must be visible to every worker.
    block_rows : int, optional
        The number of rows per block. By default, `compute_block_rows` chooses it.

    Returns
    -------
    RowBlocks of ndarray

    Raises
    ------
    LimitError
        If `array` has more than `MAX_ROWS` rows.
    """
    n_rows = array.shape[0]
    block_rows = block_rows or compute_block_rows(n_rows, int(np.prod(array.shape[1:])))
    ranges = RowBlocks.from_bounds(make_even_bounds(n_rows, block_rows))
    if hasattr(array, "dask"):
        return _from_dask(array.rechunk((block_rows, *array.shape[1:])), ranges)
    if hasattr(array, "store"):
        return _from_zarr(array, ranges)
    array = array.tocsr() if hasattr(array, "tocsr") else array
    return send_row_blocks(array, block_rows).map(_to_ndarray)


def send_row_blocks(
    array: Any, block_rows: int, convert: Callable[[Any], Any] = lambda block: block
) -> RowBlocks[Any]:
    """Slice `array` into blocks of `block_rows` rows, `convert` each and send it to the workers."""
    spans = RowBlocks.from_bounds(make_even_bounds(array.shape[0], block_rows)).spans
    blocks = (convert(array[span.start : span.stop]) for span in spans)
    return RowBlocks(spans, list(map(get_executor().broadcast_value, blocks)))


def as_dask(rows: RowBlocks[Array]) -> Any:
    """Persist the dense `rows` and return a Dask array over their blocks, without a copy."""
    import dask.array as da

    rows, name = rows.persist(), f"rows-{uuid4().hex}"
    graph = {(name, i, 0): (load_block, handle) for i, handle in enumerate(rows.handles)}
    chunks = tuple(map(len, rows.spans)), (rows.n_columns,)
    return da.Array(graph, name, chunks, meta=rows.take([0])[:0])  # pyright: ignore[reportCallIssue]


def as_shards(matrix: csr_array, row_bytes: int) -> RowBlocks[csr_array]:
    """Partition the CSR `matrix`, which needs `row_bytes` per row, into sparse shards."""
    return send_row_blocks(matrix, compute_shard_rows(matrix.shape[0], row_bytes))


def _read_zarr_rows(span: range, array: Any) -> Array:
    rows = UnwrittenRowMask(array, array.fill_value) if array.ndim == 2 else array
    return rows[span.start : span.stop]


def _read_local_zarr_rows(span: range, directory: str, shape: tuple[int, ...]) -> Array:
    """Reopen the array on each read: zarr would read a missing `directory` as fill values."""
    import zarr

    try:
        array = zarr.open_array(directory, mode="r")
    except OSError, ValueError:
        array = None
    if array is None or array.shape != shape:
        raise InputError(
            f"the zarr array is not at {directory} for the process that reads it; on a cluster, "
            "put it on a disk that all workers share, or in object storage"
        )
    return _read_zarr_rows(span, array)


def _from_zarr(array: Any, ranges: RowBlocks[range]) -> RowBlocks[Array]:
    """Send workers only a local path: any other store may hold credentials, so is read here."""
    if type(array.store).__name__ == "LocalStore":
        directory = str(array.store.root.absolute() / array.path)
        return ranges.map(_read_local_zarr_rows, directory, array.shape)
    if cluster := get_cluster_executor():
        handles = [cluster.scatter_value(_read_zarr_rows(span, array)) for span in ranges.spans]
        return RowBlocks(ranges.spans, handles)
    return ranges.map(_read_zarr_rows, array)


def _to_ndarray(block: Any) -> Array:
    return block.toarray() if hasattr(block, "toarray") else np.asarray(block)


def _compute_locally(block: Any) -> Array:
    return _to_ndarray(block.compute(scheduler="synchronous"))


def _compute_on_cluster(block: Any) -> Array:
    """Compute the delayed `block` on the cluster. The calling task secedes while it waits."""
    from distributed import worker_client

    with worker_client() as client:
        return _to_ndarray(cast(Any, client.compute(block)).result())


def _from_dask(array: Any, ranges: RowBlocks[range]) -> RowBlocks[Array]:
    blocks = list(array.to_delayed().ravel())
    if cluster := get_cluster_executor():
        return RowBlocks(ranges.spans, cast(Any, cluster.client.compute(blocks))).map(_to_ndarray)
    is_persisted = get_current_worker() and sys.modules["distributed"].futures_of(array)
    kernel = _compute_on_cluster if is_persisted else _compute_locally
    return ranges.with_blocks(blocks).map(kernel).persist()
