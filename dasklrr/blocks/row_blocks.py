"""`RowBlocks`: a lazy collection partitioned by row, and the passes that evaluate it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, Concatenate, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from dasklrr.blocks.executors import broadcast_value, get_executor
from dasklrr.blocks.fusion import Broadcast, FusedKernels, FusionPlan, Kernel, Node
from dasklrr.blocks.iteration import report_pass
from dasklrr.blocks.passes import BlockGroup, Pass, load_block
from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.blocks.spill import LowPriorityBlock, PinnedBlock, SpillableBlock
from dasklrr.types import Array

#: What can be passed for a kernel's parameter of type `A`.
type Argument[A] = RowBlocks[A] | Broadcast[A] | A


class RowBlocks[T](Node):
    """Blocks of consecutive rows, each of type `T`, in this process or on a cluster.

    A block is usually an array, or a tuple of arrays, with one row per sample. A kernel is a pure
    function ``kernel(block, *args)`` that does not modify its arguments. An argument that is itself
    a `RowBlocks` is replaced by its matching block; any other is the same for every block.

    `map` is lazy and is fused into the next pass. `reduce`, `map_reduce` and `persist` are passes.
    The type checker verifies a kernel's block and, if it has at most four more, all its arguments.

    Parameters
    ----------
    spans : sequence of range
        The row indices of each block.
    handles : sequence
        The executor's handle of each evaluated block.
    call : tuple of (kernel, arguments), optional
        The lazy computation, in place of `handles`.
    """

    def __init__(
        self,
        spans: Sequence[range],
        handles: Sequence[Any] = (),
        call: tuple[Kernel, tuple[Any, ...]] | None = None,
    ) -> None:
        self.spans, self.handles, self.call = list(spans), list(handles), call

    @staticmethod
    def from_bounds(bounds: Sequence[int] | Array) -> RowBlocks[range]:
        """Return blocks that are their own ranges of row indices, between consecutive `bounds`."""
        spans = [range(start, stop) for start, stop in pairwise(bounds)]
        return RowBlocks(spans, [PinnedBlock(span) for span in spans])

    def __len__(self) -> int:
        return self.spans[-1].stop

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the blocks themselves, since handles are local to a process."""
        return RowBlocks, (self.spans, [PinnedBlock(block) for block in self.iter_blocks()])

    @property
    def bounds(self) -> list[int]:
        """The first row index of each block, followed by the number of rows."""
        return [0, *(span.stop for span in self.spans)]

    @cached_property
    def n_columns(self) -> int:
        """The number of columns. Evaluates the first block."""
        return self.select_blocks([0]).reduce(_get_shape)[1]

    def with_blocks[U](self, values: Sequence[U]) -> RowBlocks[U]:
        """Return a collection with these row ranges whose block i is `values[i]`."""
        return RowBlocks(self.spans, [PinnedBlock(value) for value in values])

    def get_row_ranges(self) -> RowBlocks[range]:
        """Return each block's range of row indices."""
        return self.with_blocks(self.spans)

    def partition_indices(self, indices: ArrayLike, *values: Any) -> RowBlocks[tuple[Any, ...]]:
        """Partition sorted row `indices` by block, as `(indices within the block, *values)`."""
        indices = np.asarray(indices)
        cuts = pairwise(np.searchsorted(indices, self.bounds))
        return self.with_blocks(
            [
                (indices[start:stop] - span.start, *(column[start:stop] for column in values))
                for span, (start, stop) in zip(self.spans, cuts, strict=True)
            ]
        )

    # fmt: off
    @overload
    def map[U](
        self, kernel: Callable[[T], U], /,
    ) -> RowBlocks[U]: ...
    @overload
    def map[A, U](
        self, kernel: Callable[[T, A], U],
        a: Argument[A], /,
    ) -> RowBlocks[U]: ...
    @overload
    def map[A, B, U](
        self, kernel: Callable[[T, A, B], U],
        a: Argument[A], b: Argument[B], /,
    ) -> RowBlocks[U]: ...
    @overload
    def map[A, B, C, U](
        self, kernel: Callable[[T, A, B, C], U],
        a: Argument[A], b: Argument[B], c: Argument[C], /,
    ) -> RowBlocks[U]: ...
    @overload
    def map[A, B, C, D, U](
        self, kernel: Callable[[T, A, B, C, D], U],
        a: Argument[A], b: Argument[B], c: Argument[C], d: Argument[D], /,
    ) -> RowBlocks[U]: ...
    @overload
    def map[U](
        self, kernel: Callable[Concatenate[T, ...], U],
        a: Any, b: Any, c: Any, d: Any, e: Any, /, *args: Any,
    ) -> RowBlocks[U]: ...
    # fmt: on
    def map(self, kernel: Kernel, /, *args: Any) -> RowBlocks[Any]:
        """Apply `kernel(block, *args)` lazily: it runs in every later pass until persisted."""
        return self._map_unchecked(kernel, *args)

    def _map_unchecked(self, kernel: Kernel, *args: Any) -> RowBlocks[Any]:
        return RowBlocks(self.spans, call=(kernel, (self, *args)))

    def map_broadcast[U](self, function: Callable[[T], U]) -> RowBlocks[U]:
        """Like `map`, for a fitted model `function` that is sent to the workers only once."""
        return self._map_unchecked(_apply_function, broadcast_value(function))

    @overload
    def zip[A](self, a: RowBlocks[A], /) -> RowBlocks[tuple[T, A]]: ...
    @overload
    def zip[A, B](self, a: RowBlocks[A], b: RowBlocks[B], /) -> RowBlocks[tuple[T, A, B]]: ...
    @overload
    def zip(self, *others: RowBlocks[Any]) -> RowBlocks[tuple[Any, ...]]: ...
    def zip(self, *others: RowBlocks[Any]) -> RowBlocks[Any]:
        """Return blocks that are tuples of these blocks and the matching blocks of `others`."""
        return self._map_unchecked(_make_tuple, *others)

    @overload
    def get_field[A](
        self: RowBlocks[tuple[A, *tuple[Any, ...]]], index: Literal[0]
    ) -> RowBlocks[A]: ...
    @overload
    def get_field[B](
        self: RowBlocks[tuple[Any, B, *tuple[Any, ...]]], index: Literal[1]
    ) -> RowBlocks[B]: ...
    @overload
    def get_field(self: RowBlocks[tuple[Any, ...]], index: int) -> RowBlocks[Any]: ...
    def get_field(self, index: int) -> RowBlocks[Any]:
        """Return member `index` of blocks that are tuples."""
        return self._map_unchecked(itemgetter(index))

    # fmt: off
    @overload
    def reduce[U](
        self, kernel: Callable[[T], U], /,
    ) -> U: ...
    @overload
    def reduce[A, U](
        self, kernel: Callable[[T, A], U],
        a: Argument[A], /,
    ) -> U: ...
    @overload
    def reduce[A, B, U](
        self, kernel: Callable[[T, A, B], U],
        a: Argument[A], b: Argument[B], /,
    ) -> U: ...
    @overload
    def reduce[A, B, C, U](
        self, kernel: Callable[[T, A, B, C], U],
        a: Argument[A], b: Argument[B], c: Argument[C], /,
    ) -> U: ...
    @overload
    def reduce[A, B, C, D, U](
        self, kernel: Callable[[T, A, B, C, D], U],
        a: Argument[A], b: Argument[B], c: Argument[C], d: Argument[D], /,
    ) -> U: ...
    @overload
    def reduce[U](
        self, kernel: Callable[Concatenate[T, ...], U],
        a: Any, b: Any, c: Any, d: Any, e: Any, /, *args: Any,
    ) -> U: ...
    # fmt: on
    def reduce(self, kernel: Kernel, /, *args: Any) -> Any:
        """Return the sum of `kernel(block, *args)` over the blocks, by `add_partials`."""
        return self._map_unchecked(kernel, *args)._run_pass(n_outputs=0, has_reduction=True)[0]

    # fmt: off
    @overload
    def map_reduce[U, S](
        self, kernel: Callable[[T], tuple[U, S]], /,
    ) -> tuple[RowBlocks[U], S]: ...
    @overload
    def map_reduce[A, U, S](
        self, kernel: Callable[[T, A], tuple[U, S]],
        a: Argument[A], /,
    ) -> tuple[RowBlocks[U], S]: ...
    @overload
    def map_reduce[A, B, U, S](
        self, kernel: Callable[[T, A, B], tuple[U, S]],
        a: Argument[A], b: Argument[B], /,
    ) -> tuple[RowBlocks[U], S]: ...
    @overload
    def map_reduce[A, B, C, U, S](
        self, kernel: Callable[[T, A, B, C], tuple[U, S]],
        a: Argument[A], b: Argument[B], c: Argument[C], /,
    ) -> tuple[RowBlocks[U], S]: ...
    @overload
    def map_reduce[A, B, C, D, U, S](
        self, kernel: Callable[[T, A, B, C, D], tuple[U, S]],
        a: Argument[A], b: Argument[B], c: Argument[C], d: Argument[D], /,
    ) -> tuple[RowBlocks[U], S]: ...
    @overload
    def map_reduce[U, S](
        self, kernel: Callable[Concatenate[T, ...], tuple[U, S]],
        a: Any, b: Any, c: Any, d: Any, e: Any, /, *args: Any,
    ) -> tuple[RowBlocks[U], S]: ...
    # fmt: on
    @overload
    def map_reduce(
        self, kernel: Callable[Concatenate[T, ...], tuple[Any, ...]], /, *args: Any, n_outputs: int
    ) -> tuple[Any, ...]: ...
    def map_reduce(self, kernel: Kernel, /, *args: Any, n_outputs: int = 1) -> tuple[Any, ...]:
        """Run a `kernel` that returns `(new block, partial)`; persist the blocks, sum the partials.

        With `n_outputs` new blocks before the partial, each is stored and spilled separately.
        """
        return self._map_unchecked(kernel, *args)._run_pass(n_outputs, has_reduction=True)

    def persist(self) -> RowBlocks[T]:
        """Evaluate the blocks and keep them, in memory or spilled to disk."""
        return self._run_pass(n_outputs=1, has_reduction=False)[0] if self.call else self

    def persist_to_disk(self) -> RowBlocks[T]:
        """Like `persist`, for large blocks that are seldom read: they are spilled first."""
        return self._map_unchecked(LowPriorityBlock).persist()

    def send_pieces[P](
        self: RowBlocks[Mapping[int, P]], spans: Sequence[range]
    ) -> RowBlocks[list[P]]:
        """Shuffle blocks that are `{target: piece}`: block i of `spans` lists its pieces in order.

        This is a pass with one task per sending or receiving block, not one per pair.
        """
        if len(spans) == 1:
            return self.group_blocks([range(len(self.spans))], spans).map(_flatten_pieces)
        pieces = self if self.call else self._map_unchecked(dict)
        return pieces._run_pass(n_outputs=0, has_reduction=False, targets=spans)[0]

    def _run_pass(
        self, n_outputs: int, has_reduction: bool, targets: Sequence[range] = ()
    ) -> tuple[Any, ...]:
        """Evaluate the lazy kernels; return the new collections, then the sum of the partials."""
        plan = FusionPlan(self)
        program = FusedKernels(
            [*plan.broadcasts, *plan.sources], plan.steps, n_outputs, has_reduction
        )
        block_pass = Pass(
            name=program.name,
            program=program,
            broadcasts=list(plan.broadcasts.values()),
            inputs=list(zip(*plan.sources.values(), strict=True)),
            relative_positions=_compute_relative_positions(self.spans),
            n_outputs=n_outputs,
            has_reduction=has_reduction,
            targets=_compute_relative_positions(targets),
        )
        handles, total = get_executor().run(block_pass)
        report_pass()
        outputs = (
            RowBlocks(targets or self.spans, output) for output in zip(*handles, strict=True)
        )
        return *outputs, total

    def select_blocks(self, indices: Sequence[int]) -> RowBlocks[T]:
        """Return the blocks with these `indices`, in that order, without evaluating any."""
        spans = [self.spans[i] for i in indices]
        if self.call is None:
            return RowBlocks(spans, [self.handles[i] for i in indices])
        kernel, args = self.call
        args = tuple(a.select_blocks(indices) if isinstance(a, RowBlocks) else a for a in args)
        return RowBlocks(spans, call=(kernel, args))

    def group_blocks(
        self, members: Sequence[Sequence[int]], spans: Sequence[range]
    ) -> RowBlocks[Sequence[T]]:
        """Return a collection over `spans` whose block i lists the blocks `members[i]`."""
        handles = self.persist().handles
        return RowBlocks(spans, [BlockGroup(handles[j] for j in group) for group in members])

    def with_bounds(self, bounds: Sequence[int] | Array) -> RowBlocks[T]:
        """Return the same blocks with new `bounds`, after a kernel has changed their lengths."""
        return RowBlocks(RowBlocks.from_bounds(bounds).spans, self.handles, self.call)

    def rechunk(self, bounds: Sequence[int]) -> RowBlocks[T]:
        """Return the same rows, partitioned at `bounds`."""
        old_bounds = self.bounds
        if list(bounds) == old_bounds:
            return self
        ranges = RowBlocks.from_bounds(bounds)
        first = np.searchsorted(old_bounds[1:-1], bounds[:-1], side="right")
        last = np.maximum(np.searchsorted(old_bounds[1:-1], bounds[1:], side="left"), first)
        members = [range(a, b + 1) for a, b in zip(first, last, strict=True)]
        source_spans = ranges.with_blocks([[self.spans[j] for j in group] for group in members])
        return self.group_blocks(members, ranges.spans).map(_slice_and_stack, source_spans, ranges)

    def iter_blocks(self) -> Iterator[T]:
        """Yield the blocks to this process, evaluating a few at a time."""
        for start in range(0, len(self.spans), 4):
            batch = self.select_blocks(range(start, min(start + 4, len(self.spans))))
            is_local = not batch.call and all(
                isinstance(handle, PinnedBlock | SpillableBlock) for handle in batch.handles
            )
            yield from map(load_block, batch.handles) if is_local else batch.reduce(_wrap_in_list)

    def gather(self) -> T:
        """Return all rows, stacked, in this process."""
        return stack_blocks(self.reduce(_wrap_in_list))

    def select_rows(self, indices: Array) -> RowBlocks[T]:
        """Lazily select the increasing row `indices`. The result is only valid for `gather`."""
        blocks = np.unique(np.searchsorted(self.bounds, indices, side="right") - 1).tolist() or [0]
        return self.map(_select_local_rows, self.partition_indices(indices)).select_blocks(blocks)

    def take(self, indices: ArrayLike) -> T:
        """Return the rows `indices` in this process, evaluating only the blocks that hold them."""
        distinct, inverse = np.unique(np.asarray(indices, dtype=np.int64), return_inverse=True)
        return select_block_rows(self.select_rows(distinct).gather(), inverse)

    def sample(self, n_rows: int, seed: int) -> T:
        """Return up to `n_rows` random rows in order. The choice is independent of chunking."""
        return self.take(sample_indices(len(self), n_rows, seed))


def sample_indices(n_rows: int, sample_size: int, seed: int) -> Array:
    """Return up to `sample_size` distinct random indices below `n_rows`, sorted."""
    rng = np.random.default_rng(seed)
    return np.sort(rng.choice(n_rows, min(sample_size, n_rows), replace=False))


def map_parallel[U](function: Callable[..., U], calls: Sequence[tuple[Any, ...]]) -> list[U]:
    """Return `function(*arguments)` for each tuple of arguments in `calls`, in one pass."""
    if not calls:
        return []
    tasks = RowBlocks.from_bounds(range(len(calls) + 1)).with_blocks(calls)
    return tasks.reduce(_call_function, function)


def _compute_relative_positions(spans: Sequence[range]) -> list[float]:
    n_rows = max((span.stop for span in spans), default=0) + 1
    return [(span.start + span.stop) / 2 / n_rows for span in spans]


def _call_function[U](arguments: tuple[Any, ...], function: Callable[..., U]) -> list[U]:
    return [function(*arguments)]


def _apply_function[T, U](block: T, function: Callable[[T], U]) -> U:
    return function(block)


def _get_shape(block: Any) -> tuple[int, ...]:
    return block.shape


def _make_tuple(*blocks: Any) -> tuple[Any, ...]:
    return blocks


def _wrap_in_list[T](block: T) -> list[T]:
    return [block]


def _flatten_pieces[P](blocks: Sequence[Mapping[int, P]]) -> list[P]:
    return [piece for pieces in blocks for piece in pieces.values()]


def _select_local_rows[T](block: T, selection: tuple[Array, ...]) -> T:
    return select_block_rows(block, selection[0])


def _slice_and_stack[T](blocks: Sequence[T], source_spans: list[range], span: range) -> T:
    """Return the rows `span` of the consecutive `blocks`, which cover `source_spans`."""
    cuts = [slice(max(span.start - old.start, 0), span.stop - old.start) for old in source_spans]
    return stack_blocks(
        [
            block if cut.start == 0 and cut.stop >= len(old) else select_block_rows(block, cut)
            for block, cut, old in zip(blocks, cuts, source_spans, strict=True)
        ]
    )
