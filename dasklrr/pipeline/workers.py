"""Checks that a cluster's workers can run tasks and access a job's files."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.executors import get_cluster_executor
from dasklrr.errors import ClusterError, DasklrrError
from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.readers import Source
from dasklrr.store.run_store import RunStore


def check_workers(store: RunStore) -> None:
    """Raise `ClusterError` if a worker cannot run dasklrr or read the current state of `store`."""
    results = _evaluate_on_workers(_is_group_visible, store.job or store.root)
    if failed := sorted(worker for worker, is_visible in results.items() if not is_visible):
        raise ClusterError(
            f"{len(failed)} of {len(results)} workers, such as {failed[0]}, do not see "
            f"{store.url}; put it on a shared disk or in object storage"
        )


def can_workers_read(source: Source) -> bool:
    """Return whether the files of `source` have the same fingerprint on every worker."""
    return all(_evaluate_on_workers(_has_fingerprint, source.url, source.version).values())


def _evaluate_on_workers(predicate: Callable[..., bool], *args: Any) -> dict[str, bool]:
    """Return `predicate(*args)` by worker address, after a test task; empty without a cluster."""
    if not (cluster := get_cluster_executor()):
        return {}
    try:
        RowBlocks.from_bounds([0, 1]).reduce(len)
        return cluster.run_on_workers(predicate, *args)
    except DasklrrError:
        raise
    except Exception as error:
        raise ClusterError(
            f"the cluster cannot run dasklrr's tasks ({location.describe_failure(error)}); "
            "install the same dasklrr on the scheduler and on every worker"
        ) from error


def _is_group_visible(directory: StorageDirectory) -> bool:
    return directory.read("zarr.json") is not None


def _has_fingerprint(url: str, fingerprint: str) -> bool:
    with suppress(DasklrrError):
        return location.compute_fingerprint(url) == fingerprint
    return False
