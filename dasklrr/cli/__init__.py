"""The command line. A command parses its arguments, calls one function and prints its result.

Each command imports only the libraries that it needs, so `--help` and `status` start quickly.
"""

import gc
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from dasklrr.cli.arguments import EXECUTION_OPTIONS, EXECUTOR_COMMANDS, parse_arguments
from dasklrr.cli.logs import log_to_stderr
from dasklrr.cli.signals import handle_interrupts, report_interruption
from dasklrr.cli.summaries import escape_control_characters, render_summary
from dasklrr.errors import DasklrrError
from dasklrr.progress_display import open_progress_display, print_line
from dasklrr.types import Json

logger = logging.getLogger(__name__)

_FUNCTIONS = {"report": ("dasklrr.cli.report", "write_report")}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Results go to stdout; progress, logs, warnings and errors go to stderr.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program name. Without it, `sys.argv` is used and the command owns
        the process, which it terminates on an interrupt.

    Returns
    -------
    int
        The exit status: 0 on success, 1 after an error, 130 after an interrupt.
    """
    messages: list[str] = []

    def print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if (text := _format_as_line(message)) not in messages:
            messages.append(text)
            print_line(f"warning: {text}")

    if owns_process := argv is None:
        # Never removed: the client of a lost cluster still logs at interpreter exit.
        logging.root.addHandler(logging.NullHandler())
    try:
        with handle_interrupts(owns_process), warnings.catch_warnings():
            warnings.showwarning = print_warning
            arguments = parse_arguments(argv)
            command, as_json = arguments.pop("command"), arguments.pop("json")
            summary = _run_command(command, _load_command(command, owns_process), arguments)
        if as_json:
            print(json.dumps(summary | {"warnings": messages}), flush=True)
        else:
            print(render_summary(command, summary), flush=True)
    except BrokenPipeError:  # as with `| head`; the flush at interpreter exit would raise again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DasklrrError, OSError) as error:
        return _report_error(error)
    except MemoryError:
        return _report_error("out of memory; pass a lower --memory-limit to spill more to disk")
    except KeyboardInterrupt:
        return report_interruption(owns_process)
    return 0


def _load_command(command: str, owns_process: bool) -> Callable[..., Any]:
    """Import the function of `command`, exempting the libraries from garbage collection."""
    if owns_process:
        gc.disable()
    module, name = _FUNCTIONS.get(command, ("dasklrr.pipeline", command))
    function = getattr(import_module(module), name)
    if owns_process:
        gc.freeze()
        gc.enable()
    return function


def _run_command(command: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Json:
    """Call `function` with the logging, executor and progress display that `arguments` select."""
    start = time.perf_counter()
    with ExitStack() as stack:
        if verbose := arguments.pop("verbose", False):
            stack.enter_context(log_to_stderr())
        logger.info("dasklrr %s: started", command)
        if command in EXECUTOR_COMMANDS:
            from dasklrr.cli.workers import start_executor

            options = {name: arguments.pop(name, None) for name in EXECUTION_OPTIONS}
            stack.enter_context(start_executor(**options))
            if not arguments.pop("quiet"):
                display = open_progress_display(print_durations=not verbose)
                arguments["progress"] = stack.enter_context(display)
        summary = function(**arguments) or {"out": arguments["out"]}
        logger.info("dasklrr %s: finished in %.1f s", command, time.perf_counter() - start)
    return summary


def _format_as_line(message: object) -> str:
    return escape_control_characters(" ".join(str(message).splitlines()))


def _report_error(message: object) -> int:
    print_line(f"error: {_format_as_line(message)}")
    return 1
