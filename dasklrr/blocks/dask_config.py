"""The Dask configuration keys that a job reads, and those that it sends to its workers."""

import tempfile
from typing import Any

import dask.config
from dask.utils import parse_timedelta

_CLUSTER_KEY, _STORAGE_KEY = "dasklrr.patience", "dasklrr.storage-timeout"
_DEFAULT_TIMEOUT = "120s"
#: Internal: the (URL, digest) pairs of the job's downloads, so that no worker reads an older copy.
DOWNLOADS_KEY = "dasklrr.downloads"


def get_cluster_timeout() -> float:
    """Return the seconds to wait for a worker or for the scheduler's response."""
    return parse_timedelta(dask.config.get(_CLUSTER_KEY, _DEFAULT_TIMEOUT))


def get_storage_timeout() -> float:
    """Return the seconds within which a storage request fails: at most the cluster timeout."""
    timeout = parse_timedelta(dask.config.get(_STORAGE_KEY, _DEFAULT_TIMEOUT))
    return min(timeout, get_cluster_timeout())


def get_temporary_directory() -> str:
    """Return Dask's `temporary-directory`, or the system's if that key is not set."""
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


def get_worker_config() -> dict[str, Any]:
    """Return the Dask configuration that this process sends with each pass."""
    return {
        _CLUSTER_KEY: get_cluster_timeout(),
        _STORAGE_KEY: get_storage_timeout(),
        DOWNLOADS_KEY: dask.config.get(DOWNLOADS_KEY, ()),
    }
