"""Prompt termination on SIGINT (Ctrl-C), or on the SIGTERM that batch systems send."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

EXIT_INTERRUPTED = 130
# Seconds allowed for cleanup after a signal. The store stays consistent even without cleanup.
CLEANUP_TIMEOUT = 8

_report_lock = threading.Lock()


@contextmanager
def handle_interrupts(owns_process: bool) -> Iterator[None]:
    """Raise KeyboardInterrupt on either signal and, if `owns_process`, start a watchdog."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if owns_process:
        threading.Thread(target=_run_watchdog, args=_open_wakeup_sockets(), daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def report_interruption(owns_process: bool) -> int:
    """Print the error line and, if `owns_process`, exit without joining any thread."""
    with _report_lock, suppress(OSError):
        print("error: interrupted; run the same command to go on from here", file=sys.stderr)
        sys.stderr.flush()
        if owns_process:
            os._exit(EXIT_INTERRUPTED)
    return EXIT_INTERRUPTED


@contextmanager
def mask_sigint_in_children() -> Iterator[None]:
    """Block SIGINT, which a terminal sends to the process group, in children started inside.

    New threads and processes inherit the signal mask, so restarted workers are covered
    too. Python's resource tracker unblocks SIGINT as it starts, so it starts first.
    """
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    # Suppress the tracker's warning when it frees the semaphores of a killed process.
    warning_filter = "ignore::UserWarning:multiprocessing.resource_tracker"
    sys.warnoptions.append(warning_filter)
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.remove(warning_filter)
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _open_wakeup_sockets() -> tuple[socket.socket, socket.socket]:
    """Return a socket pair to which the C-level handler writes each signal number."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    return reader, writer


def _run_watchdog(reader: socket.socket, _writer: socket.socket) -> None:
    """Exit `CLEANUP_TIMEOUT` seconds after a signal arrives on `reader`.

    Python runs handlers only between bytecodes, and a call to hung storage can block for minutes.
    """
    while reader.recv(1)[0] not in (signal.SIGINT, signal.SIGTERM):
        pass
    time.sleep(CLEANUP_TIMEOUT)
    report_interruption(owns_process=True)
