"""The all-gather collective: every block receives all rows of a collection."""

from dasklrr.blocks.reductions import stack_blocks
from dasklrr.blocks.row_blocks import RowBlocks


def all_gather[T](rows: RowBlocks[T], like: RowBlocks[object]) -> RowBlocks[T]:
    """Return a kernel argument that passes all of `rows`, stacked, to each block of `like`.

    One task stacks the blocks and each worker holds one copy; the driver holds none.
    """
    all_blocks, all_rows = range(len(rows.spans)), range(len(rows))
    stacked = rows.group_blocks([all_blocks], [all_rows]).map(stack_blocks).persist()
    return stacked.select_blocks([0] * len(like.spans))
