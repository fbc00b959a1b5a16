"""The command line's logging: the library's records on request, and never Dask's."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import override

from dasklrr.progress_display import print_line

# Importing distributed gives these a handler on stderr, unless the root logger has a handler.
_DASK_LOGGERS = ("distributed", "bokeh", "tornado")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bars replace it."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_line(self.format(record))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write the library's records of level INFO and above to stderr."""
    logger, handler = logging.getLogger("dasklrr"), _StderrHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def discard_dask_logs() -> Iterator[None]:
    """Keep Dask's records off stderr. It logs every failure; a command reports the fatal one."""
    with ExitStack() as stack:
        logging.root.addHandler(null_handler := logging.NullHandler())
        stack.callback(logging.root.removeHandler, null_handler)
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.partition(".")[0] in _DASK_LOGGERS and isinstance(logger, logging.Logger):
                for handler in logger.handlers:
                    handler.addFilter(_drop_record)
                    stack.callback(handler.removeFilter, _drop_record)
        yield


def _drop_record(record: logging.LogRecord) -> bool:
    return False
