"""The interface of the stage cache. A stage's cache key is derived from its arguments."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from typing import Any, override

from dasklrr.blocks import IterationCallback, use_callback
from dasklrr.progress import Event, ProgressListener, StageLogger

# Increment a stage's revision when its result changes for the same arguments. A rerun then
# recomputes that stage and its dependants. Readers ignore keys, and serve the stored results.
REVISIONS = {
    "project": 1,
    "prepare": 1,
    "choose": 1,
    "represent": 1,
    "graph": 1,
    "propagate": 1,
    "cluster": 1,
}


def select_fields[T](value: T, base_class: type[T]) -> T:
    """Copy the dataclass `value` as an instance of `base_class`, dropping all other fields.

    A stage that is passed the copy cannot read those fields, so they need not be in its key.
    """
    declared_fields = fields(base_class)  # pyright: ignore[reportArgumentType]
    return base_class(**{field.name: getattr(value, field.name) for field in declared_fields})


class ProgressCallback(IterationCallback):
    """Reports the progress of the iterative methods in `stage` to `listener`."""

    def __init__(self, stage: str, listener: ProgressListener) -> None:
        self.stage, self.listener = stage, listener

    @override
    def progress(self, key: str, fraction: float, note: str) -> None:
        self.listener(Event(self.stage, fraction, note))


class StageCache:
    """Runs, logs and memoises the stages of a job. This base class stores nothing.

    A stage is a pure function of its arguments: never a closure over settings or data. Each
    argument is a JSON value, an array, a sparse matrix, a result of this cache, or a dataclass of
    those.

    Parameters
    ----------
    listener : callable, optional
        Receives the `Event`s of each stage.
    """

    def __init__(self, listener: ProgressListener | None = None) -> None:
        self.listener = listener

    def get_or_compute[**P, T](
        self, stage: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `function(*args, **kwargs)`, or the result stored for the same arguments.

        `stage` is a key of `REVISIONS`. The result is a dataclass in `store/migrations.py`.
        """
        log_stage, start = StageLogger(), time.perf_counter()

        def emit_event(event: Event) -> None:
            log_stage(event)
            if self.listener:
                self.listener(event)

        emit_event(Event(stage, 0.0))
        with use_callback(ProgressCallback(stage, emit_event)) if self.listener else nullcontext():
            result = function(*args, **kwargs)
        emit_event(Event(stage, 1.0, f"{time.perf_counter() - start:.1f} s", done=True))
        return result

    def compute_unstored[**P, T](
        self, stage: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `function(*args, **kwargs)` without storing it, for use as a stage's argument."""
        return function(*args, **kwargs)

    def find_latest(self, stage: str, **arguments: Any) -> Any:
        """Return the latest result of `stage` if its arguments include `arguments`, else None."""
        return None


NO_CACHE = StageCache()
