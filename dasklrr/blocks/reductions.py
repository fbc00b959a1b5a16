"""Adding, stacking and indexing blocks, which may be arrays, sparse matrices or tuples of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dasklrr.types import Array


class MaxAccumulator(float):
    """A partial result that is reduced by maximum instead of by sum."""

    def __add__(self, other: float) -> MaxAccumulator:
        return MaxAccumulator(max(float(self), float(other)))


def _make_tuple_like(template: tuple[Any, ...], fields: list[Any]) -> Any:
    """Return `fields` as a tuple, or as a named tuple if `template` is one."""
    constructor: Any = type(template)
    return constructor(*fields) if hasattr(template, "_fields") else tuple(fields)


def add_partials[T](a: T | None, b: T) -> T:
    """Add the partial results `a` and `b`: tuples by field, dicts by key, anything else by `+`.

    None is the identity. Lists are concatenated, in block order.
    """
    if a is None:
        return b
    if b is None:
        return a
    other: Any = b
    if isinstance(a, tuple):
        return _make_tuple_like(a, [add_partials(x, y) for x, y in zip(a, other, strict=True)])
    if isinstance(a, dict):
        return cast(T, {key: add_partials(a.get(key), other.get(key)) for key in a | other})
    return a + other


def stack_blocks[T](blocks: Sequence[T]) -> T:
    """Concatenate `blocks` along the rows; tuples are concatenated by field."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    arrays: Sequence[Any] = blocks
    if isinstance(first, tuple):
        return _make_tuple_like(first, [stack_blocks(field) for field in zip(*arrays, strict=True)])
    if hasattr(first, "tocsr"):
        import scipy.sparse as sp

        return cast(T, sp.vstack(arrays, format="csr"))
    return cast(T, np.concatenate(arrays))


def select_block_rows[T](block: T, rows: Array | slice) -> T:
    """Return a copy of the `rows` of `block`; tuples are indexed by field."""
    if isinstance(block, tuple):
        return _make_tuple_like(block, [select_block_rows(field, rows) for field in block])
    array: Any = block
    if isinstance(rows, slice):
        return array[rows].copy()
    return array.take(rows, axis=0) if isinstance(block, np.ndarray) else array[rows]
