"""Fusion of the lazy kernels behind a `RowBlocks` into one callable per pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Broadcast[T]:
    """The `handle` of a constant of type `T` that is already where the tasks run."""

    handle: Any


class Node:
    """A node of the lazy graph: evaluated `handles`, or a `call` of a kernel on other nodes."""

    handles: list[Any]
    call: tuple[Kernel, tuple[Any, ...]] | None


@dataclass(frozen=True)
class _Slot:
    """A reference to an input of a `FusedKernels`, or to the result of an earlier step."""

    index: int


class FusionPlan:
    """The graph below `root`, flattened into `steps`. A shared node is evaluated once.

    `broadcasts` and `sources` give the handles of the inputs, by slot index.
    """

    def __init__(self, root: Node) -> None:
        self.steps: list[tuple[int, Kernel, tuple[Any, ...]]] = []
        self.broadcasts: dict[int, Any] = {}
        self.sources: dict[int, list[Any]] = {}
        self._slots: dict[int, _Slot] = {}
        self._add_node(root)

    def _add_node(self, node: Any) -> Any:
        if not isinstance(node, Node | Broadcast):
            return node
        if id(node) not in self._slots:
            self._slots[id(node)] = _Slot(index := len(self._slots))
            if isinstance(node, Broadcast):
                self.broadcasts[index] = node.handle
            elif node.call:
                self.steps.append((index, node.call[0], tuple(map(self._add_node, node.call[1]))))
            else:
                self.sources[index] = node.handles
        return self._slots[id(node)]


@dataclass(frozen=True)
class FusedKernels:
    """The kernels of one pass. Each step fills a slot from constants and other slots."""

    input_slots: list[int]
    steps: list[tuple[int, Kernel, tuple[Any, ...]]]
    n_outputs: int
    has_reduction: bool

    @property
    def name(self) -> str:
        """The name of the last kernel, for Dask's task keys."""
        return getattr(self.steps[-1][1], "__name__", "kernel").strip("_<>")

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        """Return `(*new blocks, partial)` for the broadcast values and one task's `inputs`."""
        slots = dict(zip(self.input_slots, inputs, strict=True))
        for index, kernel, args in self.steps:
            slots[index] = kernel(*(slots[a.index] if isinstance(a, _Slot) else a for a in args))
        result = slots[self.steps[-1][0]]
        if not self.has_reduction:
            return result, None
        return result if self.n_outputs else (result,)
