"""Progress events and the stage log, shared by the estimators and the pipeline.

The log holds only stage names and durations: no location, setting or error text, which could
contain a secret. This module imports no numerical library.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

logger = logging.getLogger(__name__)

#: The `note` of the final event of a stage whose stored result was used.
REUSED = "reused"


class Event(NamedTuple):
    """A progress report from one stage.

    Attributes
    ----------
    stage : str
        Name of the stage, such as "graph".
    fraction : float
        Completed fraction, in [0, 1], of the stage or of its current iterative method.
    note : str
        Status text. In the final event it is the duration, such as "1.2 s", or "reused".
    done : bool
        Whether this is the final event of the stage.
    """

    stage: str
    fraction: float
    note: str = ""
    done: bool = False


type ProgressListener = Callable[[Event], None]


class StageLogger:
    """A listener that passes each stage's start, and its duration or reuse, to `write`."""

    def __init__(self, write: Callable[[str], None] = logger.info) -> None:
        self._write = write
        self._running: set[str] = set()

    def __call__(self, event: Event) -> None:
        if event.done:
            self._running.discard(event.stage)
            outcome = REUSED if event.note == REUSED else f"finished in {event.note}"
            self._write(f"{event.stage}: {outcome}")
        elif event.stage not in self._running:
            self._running.add(event.stage)
            self._write(f"{event.stage}: started")
