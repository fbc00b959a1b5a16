"""Progress and checkpoint hooks, which decouple iterative methods from the job that runs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: A loop's variables by name: arrays, JSON values, and `RowBlocks` of arrays or plain tuples.
type IterationState = dict[str, Any]


class IterationCallback:
    """The hooks that the iterative methods of one stage call. The defaults do nothing."""

    def begin_loop(self, name: str) -> str:
        """Return a key for a new loop called `name`. A rerun of the stage gets the same key."""
        return name

    def load_checkpoint(self, key: str) -> IterationState | None:
        """Return the last checkpoint of the loop `key`, or None."""
        return None

    def save_checkpoint(self, key: str, state: IterationState) -> IterationState:
        """Save `state` if a checkpoint is due, and return it backed by storage.

        Continuing from the returned state truncates the lineage that a lost block recomputes.
        """
        return state

    def progress(self, key: str, fraction: float, note: str) -> None:
        """Receive the completed `fraction` of the loop `key`, and a `note` for display."""


_callback: ContextVar[IterationCallback | None] = ContextVar("callback", default=None)


@contextmanager
def use_callback(callback: IterationCallback) -> Iterator[None]:
    """Report the loops that begin inside this context to `callback`."""
    with _callback.set(callback):
        yield


_pass_listener: ContextVar[Callable[[], None]] = ContextVar("pass_listener", default=lambda: None)


@contextmanager
def use_pass_listener(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` whenever a pass that began inside this context ends."""
    with _pass_listener.set(listener):
        yield


def report_pass() -> None:
    """Notify the current pass listener that a pass has ended."""
    _pass_listener.get()()


class IterationContext:
    """One run of the iterative method `name`, bound to the current `IterationCallback`."""

    def __init__(self, name: str) -> None:
        self.callback = _callback.get() or IterationCallback()
        self.key = self.callback.begin_loop(name)

    def load_checkpoint(self) -> IterationState | None:
        """Return the last checkpoint, or None."""
        return self.callback.load_checkpoint(self.key)

    def save_checkpoint(self, state: IterationState) -> IterationState:
        """Offer `state` for a checkpoint, and return the state to continue from."""
        return self.callback.save_checkpoint(self.key, state)

    def progress(self, fraction: float, note: str = "") -> None:
        """Report the completed `fraction`, clipped to [0, 1]."""
        self.callback.progress(self.key, min(max(fraction, 0.0), 1.0), note)
