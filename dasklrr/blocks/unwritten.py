"""Reading the rows that a zarr array's unwritten chunks touch as all-zero rows.

zarr omits a chunk that equals the fill value, so the store cannot tell an unwritten chunk from a
valid one. The other values can: a chunk of fill values is unwritten if the fill value is rare in
the rows that have all their chunks. Testing values also covers the inner chunks of shards.
"""

from functools import cached_property
from typing import Any

import numpy as np

from dasklrr.errors import InputError
from dasklrr.types import Array

# Low-dimensional data has at most this many nonzero values in a row, and may include the origin.
MAX_LOW_DIMENSION = 16
# The sample that decides it: the leading rows of evenly spaced chunks.
SAMPLE_CHUNK_COUNT = 16
SAMPLE_ROWS_PER_CHUNK = 256
# 8-bit quantised embeddings have a few percent of zeros; counts and TF-IDF have over half.
MAX_FILL_FRACTION = 0.1


class UnwrittenRowMask:
    """Slices by row the matrix `array`, which has `chunks`, and zeroes the unwritten rows.

    `fill_value` is that of the zarr array; None means 0. In low-dimensional data a zero vector
    does not mark a row as missing, so an unwritten chunk raises `InputError`.
    """

    def __init__(self, array: Any, fill_value: Any) -> None:
        self._array, self._fill_value = array, fill_value or 0
        self._chunk_rows, chunk_columns = array.chunks
        self._column_starts = np.arange(0, array.shape[1], chunk_columns)
        self._widths = np.diff([*self._column_starts, array.shape[1]])
        self._is_narrow = array.shape[1] <= MAX_LOW_DIMENSION

    def __getitem__(self, rows: slice) -> Array:
        block = self._array[rows]
        is_zeroed = self._fill_value == 0 and len(self._column_starts) == 1
        if not len(block) or (is_zeroed and not self._is_narrow):
            return block
        start, stop, _ = rows.indices(self._array.shape[0])
        chunk_starts = np.arange(start - start % self._chunk_rows, stop, self._chunk_rows)
        offsets = np.maximum(chunk_starts - start, 0)
        has_fill_corner = self._is_fill(block[np.ix_(offsets, self._column_starts)]).any(axis=1)
        for first in chunk_starts[has_fill_corner].tolist():
            last = min(first + self._chunk_rows, self._array.shape[0])
            overlap = block[max(first - start, 0) : last - start]
            if self._has_unwritten_chunk(overlap) and (
                len(overlap) == last - first or self._has_unwritten_chunk(self._array[first:last])
            ):
                if self._is_narrow:
                    raise InputError(
                        f"rows {first:,} to {last - 1:,} of the zarr array lie in an unwritten "
                        f"chunk, which holds only the fill value {self._fill_value}; write it, or "
                        "save the array as .npy if those values are data"
                    )
                overlap[:] = 0
        return block

    def _is_fill(self, values: Array) -> Array:
        """Return which `values` equal the fill value."""
        return np.isnan(values) if np.isnan(self._fill_value) else values == self._fill_value

    def _find_empty_chunks(self, values: Array) -> Array:
        """Return, for each column of chunks, whether the rows `values` hold only the fill value."""
        return np.logical_and.reduceat(self._is_fill(values).all(axis=0), self._column_starts)

    def _has_unwritten_chunk(self, values: Array) -> bool:
        """Return whether `values`, rows from one row of chunks, include an unwritten chunk."""
        is_empty = self._find_empty_chunks(values)
        if is_empty.all() and self._fill_value != 0:
            return self._sample is None or bool(self._is_dense.any())
        # One feature can be constant over a range of rows.
        return bool(is_empty.any() and self._widths[is_empty & self._is_dense].sum() > 1)

    @cached_property
    def _sample(self) -> Array | None:
        """Rows that have all their chunks, or else the first in which the fill value is common."""
        chunk_starts = np.arange(0, self._array.shape[0], self._chunk_rows)
        row_count = min(self._chunk_rows, SAMPLE_ROWS_PER_CHUNK)
        complete = []
        for group in np.array_split(chunk_starts, min(len(chunk_starts), SAMPLE_CHUNK_COUNT)):
            values = self._array[int(group[0]) : int(group[0]) + row_count]
            is_written = np.repeat(~self._find_empty_chunks(values), self._widths)
            written = values[:, is_written]
            if written.size and self._is_fill(written).mean() > MAX_FILL_FRACTION:
                return values
            if is_written.all():
                complete.append(values)
        return np.concatenate(complete) if complete else None

    @cached_property
    def _is_dense(self) -> Array:
        """For each column of chunks, whether a whole chunk of fill values cannot be valid data."""
        sample = self._sample
        if sample is None or self._is_fill(sample).mean() > MAX_FILL_FRACTION:
            return np.zeros(len(self._column_starts), bool)
        # Zero is a valid count or indicator, even where the sample has none.
        is_count = ((sample >= 0) & (sample == np.floor(sample))).all(axis=0)
        return ~(np.logical_and.reduceat(is_count, self._column_starts) & (self._fill_value == 0))
