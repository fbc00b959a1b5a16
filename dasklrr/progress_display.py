"""Progress display: bars in a terminal or a notebook, and plain lines on stderr elsewhere."""

import html
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dasklrr.progress import Event, ProgressListener, StageLogger, logger

#: Minimum seconds between two plain progress lines, and between two updates of a notebook's bar.
LINE_INTERVAL, NOTEBOOK_INTERVAL = 10, 0.2

# rich replaces sys.stderr while it draws, so only one thread at a time may draw bars.
_terminal_lock = threading.Lock()


def print_line(text: str) -> None:
    """Write `text` to the current `sys.stderr`, which places it above any progress bars."""
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # one write: threads do not interleave


@contextmanager
def open_progress_display(print_durations: bool) -> Iterator[ProgressListener]:
    """Yield a listener that displays events. Its bars are removed when the context exits.

    With `print_durations`, the plain lines include the final event of each stage.
    """
    if _is_notebook():
        with _open_notebook_bar() as listener:
            yield listener
    elif sys.stderr and sys.stderr.isatty() and _terminal_lock.acquire(blocking=False):
        try:
            with _open_terminal_bars() as listener:
                yield listener
        finally:
            _terminal_lock.release()
    else:
        yield _LinePrinter(print_durations)


@contextmanager
def open_verbose_display() -> Iterator[ProgressListener]:
    """Yield a listener that displays events and prints the stage log, for `verbose=True`.

    No logger is reconfigured, so fits in other threads are unaffected. If the application's
    handlers already write the stage log to the console, it is not printed a second time.
    """
    print_stage = StageLogger(print_line)
    with open_progress_display(print_durations=False) as display:

        def print_and_display(event: Event) -> None:
            print_stage(event)
            display(event)

        yield display if _is_logged_to_console() else print_and_display


def _is_logged_to_console() -> bool:
    current = logger if logger.isEnabledFor(logging.INFO) else None
    while current:
        for handler in current.handlers:
            is_console = getattr(handler, "stream", False) in (sys.stderr, sys.stdout)
            if is_console and handler.level <= logging.INFO:
                return True
        current = current.parent if current.propagate else None
    return False


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def _open_terminal_bars() -> Iterator[ProgressListener]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    note = TextColumn("{task.fields[note]}", markup=False)
    columns = TextColumn("{task.description:<10}"), BarColumn(), TimeElapsedColumn(), note
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        task_ids: dict[str, TaskID] = {}

        def update_bar(event: Event) -> None:
            if event.stage not in task_ids:
                task_ids[event.stage] = bars.add_task(event.stage, total=1.0, note="")
            completed = 1.0 if event.done else min(event.fraction, 0.99)
            bars.update(task_ids[event.stage], completed=completed, note=event.note)

        yield update_bar


@contextmanager
def _open_notebook_bar() -> Iterator[ProgressListener]:
    """Update one HTML `<progress>` element in place. Unlike rich, this needs no ipywidgets."""
    blank = {"text/html": "", "text/plain": ""}
    handle: Any = sys.modules["IPython.display"].display(blank, raw=True, display_id=True)
    stage, update_time = "", 0.0

    def update_bar(event: Event) -> None:
        nonlocal stage, update_time
        if event.stage != stage or time.monotonic() > update_time + NOTEBOOK_INTERVAL:
            stage, update_time = event.stage, time.monotonic()
            text = _format_event(event)
            bar = f'<progress value="{event.fraction:.3f}"></progress> {html.escape(text)}'
            handle.update({"text/html": bar, "text/plain": text}, raw=True)

    try:
        yield update_bar
    finally:
        handle.update(blank, raw=True)


class _LinePrinter:
    def __init__(self, print_durations: bool) -> None:
        self._print_durations = print_durations
        self._print_time = time.monotonic()

    def __call__(self, event: Event) -> None:
        is_due = time.monotonic() > self._print_time + LINE_INTERVAL
        if self._print_durations if event.done else is_due:
            print_line(_format_event(event))
        if event.done or is_due:
            self._print_time = time.monotonic()


def _format_event(event: Event) -> str:
    percentage = "" if event.done else f"{event.fraction:.0%} "
    return f"{event.stage}: {percentage}{event.note}".rstrip()
