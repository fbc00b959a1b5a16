"""Row blocks on Dask: the abstraction behind every pass over the samples."""

from dasklrr.blocks.arrays import (
    as_row_blocks,
    as_shards,
    compute_block_rows,
    compute_shard_rows,
    iter_tiles,
    make_even_bounds,
)
from dasklrr.blocks.exchange import FetchPlan, shuffle_records
from dasklrr.blocks.executors import broadcast_value, require_memory, use_local_executor
from dasklrr.blocks.iteration import IterationCallback, IterationContext, use_callback
from dasklrr.blocks.reductions import MaxAccumulator
from dasklrr.blocks.row_blocks import RowBlocks, map_parallel, sample_indices

__all__ = [
    "FetchPlan",
    "IterationCallback",
    "IterationContext",
    "MaxAccumulator",
    "RowBlocks",
    "as_row_blocks",
    "as_shards",
    "broadcast_value",
    "compute_block_rows",
    "compute_shard_rows",
    "iter_tiles",
    "make_even_bounds",
    "map_parallel",
    "require_memory",
    "sample_indices",
    "shuffle_records",
    "use_callback",
    "use_local_executor",
]
