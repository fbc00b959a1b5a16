"""Time and peak memory of calls and commands, and Markdown tables of the results."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil


def time_call(call: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """Return the call's result and its minimum time over `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, min(times)


class Usage(NamedTuple):
    """Wall time, peak resident bytes of a process and of its largest child, and its output."""

    seconds: float
    peak: int
    child_peak: int
    stdout: str


def get_peak_memory(pid: int | str = "self") -> int:
    """Return the peak resident bytes of a Linux process, or 0 once it has exited."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def run_command(argv: Sequence[Any], timeout: float = float("inf"), **options: Any) -> Usage:
    """Run a command to completion; raise if it fails or exceeds `timeout` seconds."""
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start, peak, child_peak = time.perf_counter(), 0, 0
        process = psutil.Popen(
            list(map(str, argv)), stdout=stdout_file, stderr=stderr_file, **options
        )
        children, n_polls = [], 0
        while process.poll() is None:
            if (n_polls := n_polls + 1) % 50 == 0:
                children = process.children(recursive=True)
            if time.perf_counter() - start > timeout:
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                raise TimeoutError(f"{argv} took more than {timeout:g} s")
            peak = max(peak, get_peak_memory(process.pid))
            child_peak = max([child_peak, *(get_peak_memory(child.pid) for child in children)])
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        stdout_file.seek(0), stderr_file.seek(0)
        if process.returncode:
            raise RuntimeError(f"{argv} failed:\n{stderr_file.read()[-3000:]}")
        return Usage(seconds, peak, child_peak, stdout_file.read())


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print rows as a Markdown table."""

    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return f"{value:,}" if type(value) is int else "" if value is None else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    for line in [
        names,
        ["---"] * len(names),
        *([format_cell(r.get(n)) for n in names] for r in rows),
    ]:
        print("|", " | ".join(line), "|", flush=True)
