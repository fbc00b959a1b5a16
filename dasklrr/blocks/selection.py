"""Deleting rows from row blocks, and inserting them again."""

from typing import cast

import numpy as np

from dasklrr.blocks.row_blocks import RowBlocks
from dasklrr.types import Array


def shift_indices(indices: Array, deleted_indices: Array) -> Array:
    """Return what `indices` become once the rows at the sorted `deleted_indices` are deleted."""
    return indices - np.searchsorted(deleted_indices, indices)


def delete_rows[T: Array](rows: RowBlocks[T], indices: Array) -> RowBlocks[T]:
    """Return `rows`, lazily, without those at the sorted `indices` and without empty blocks."""
    bounds = shift_indices(np.array(rows.bounds), indices)
    remaining = rows.map(_delete_from_block, rows.partition_indices(indices))
    nonempty_blocks = np.flatnonzero(np.diff(bounds)).tolist()
    return remaining.select_blocks(nonempty_blocks).with_bounds(np.unique(bounds).tolist())


def insert_rows[T: Array](
    rows: RowBlocks[T], indices: Array, fill_value: float, bounds: list[int]
) -> RowBlocks[T]:
    """Invert `delete_rows`: the result has these `bounds`, and `fill_value` at `indices`."""
    aligned = rows.rechunk(shift_indices(np.array(bounds), indices).tolist()).with_bounds(bounds)
    return aligned.map(_insert_into_block, aligned.partition_indices(indices), fill_value).persist()


def _delete_from_block[T: Array](block: T, deleted: tuple[Array, ...]) -> T:
    return cast(T, np.delete(block, deleted[0], axis=0)) if len(deleted[0]) else block


def _insert_into_block[T: Array](block: T, inserted: tuple[Array, ...], fill_value: float) -> T:
    return cast(T, np.insert(block, inserted[0] - np.arange(len(inserted[0])), fill_value, axis=0))
