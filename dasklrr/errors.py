"""The exceptions and warnings that users see. Each message names the cause and the remedy."""


class DasklrrError(Exception):
    """Base class of the errors that the command line reports in one line, without a traceback."""


class InputError(DasklrrError, ValueError):
    """Invalid data, labels or settings."""


class LimitError(InputError):
    """A job exceeds a documented size or memory limit."""


class StoreError(DasklrrError, RuntimeError):
    """A run store is corrupt, incomplete, unreachable, or was not written by dasklrr."""


class StorageUnreachableError(StoreError):
    """The server of a run store did not respond within the timeout, `dasklrr.patience`."""


class ClusterError(DasklrrError, RuntimeError):
    """A Dask cluster is unreachable or cannot run the job."""


class DasklrrWarning(UserWarning):
    """A result was computed, but a property of it or of its input needs attention."""
