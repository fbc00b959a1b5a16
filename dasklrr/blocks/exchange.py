"""All-to-all exchange of rows, with one task per sending block and one per receiving block."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.blocks.row_blocks import RowBlocks
from dasklrr.types import Array

#: The index of the requesting block, and row indices within the block that owns the rows.
type Request = tuple[int, Array]


def get_block_indices(rows: RowBlocks[object]) -> RowBlocks[int]:
    """Return the index of each block of `rows`."""
    return rows.with_blocks(range(len(rows.spans)))


def find_owner_blocks(indices: Array, bounds: Sequence[int]) -> Array:
    """Return the index of the block that holds each of the row `indices`, given block `bounds`."""
    return np.searchsorted(bounds[1:-1], indices, side="right")


def shuffle_records[T](
    addressed: RowBlocks[tuple[Array, T]], spans: Sequence[range]
) -> RowBlocks[T]:
    """Send records to other blocks in one pass, preserving their order.

    Parameters
    ----------
    addressed : RowBlocks of (targets, records)
        `targets` has shape (n_records,) and gives the index of the block that receives each
        record. `records` is an array, or a tuple of arrays, with n_records rows.
    spans : sequence of range
        The row ranges of the receiving blocks.

    Returns
    -------
    RowBlocks
        Block i holds the records that were sent to i.
    """
    sources = get_block_indices(addressed)
    pieces = addressed.map(_partition_records, sources, len(addressed.spans), len(spans))
    return pieces.send_pieces(spans).map(_stack_pieces)


def _partition_records[T](
    addressed: tuple[Array, T], source: int, n_sources: int, n_targets: int
) -> dict[int, T]:
    """Return the records of block `source` by target block."""
    targets, records = addressed
    counts = np.bincount(targets, minlength=n_targets)
    is_sent = counts > 0
    is_sent[source::n_sources] = True  # every target needs a piece, even empty, for its shape
    order = np.argsort(targets.astype(np.min_scalar_type(n_targets)), kind="stable")
    indices = np.split(order, counts.cumsum()[:-1])
    return {
        i: records if counts[i] == len(targets) else select_block_rows(records, indices[i])
        for i in np.flatnonzero(is_sent).tolist()
    }


def _count_rows(piece: Any) -> int:
    return _count_rows(piece[0]) if isinstance(piece, tuple) else piece.shape[0]


def _stack_pieces[T](pieces: list[T]) -> T:
    """Concatenate `pieces`, without a copy if only one is not empty."""
    return stack_blocks([piece for piece in pieces if _count_rows(piece)] or pieces[:1])


class FetchPlan:
    """A reusable plan by which each block fetches rows from other blocks, as in a halo exchange.

    Parameters
    ----------
    indices : RowBlocks of ndarray
        The increasing row indices that each block fetches.
    bounds : list of int
        The block bounds of the collections that the rows are fetched from.
    """

    def __init__(self, indices: RowBlocks[Array], bounds: list[int]) -> None:
        self.spans = indices.spans
        requests = indices.map(_build_requests, get_block_indices(indices), np.array(bounds))
        self.requests = requests.send_pieces(RowBlocks.from_bounds(bounds).spans)

    def __call__[T](self, source: RowBlocks[T]) -> RowBlocks[T]:
        """Return the rows of `source` that each block requested, in one pass."""
        return source.map(_serve_requests, self.requests).send_pieces(self.spans).map(stack_blocks)


def _build_requests(indices: Array, requester: int, bounds: Array) -> dict[int, Request]:
    """Return the requests by owner block. There is at least one, to obtain the rows' shape."""
    cuts = np.searchsorted(indices, bounds)
    owners = np.flatnonzero(np.diff(cuts)).tolist() or [requester % (len(bounds) - 1)]
    return {
        i: (requester, (indices[cuts[i] : cuts[i + 1]] - bounds[i]).astype(np.int32))
        for i in owners
    }


def _serve_requests[T](block: T, requests: list[Request]) -> dict[int, T]:
    return {requester: select_block_rows(block, indices) for requester, indices in requests}
