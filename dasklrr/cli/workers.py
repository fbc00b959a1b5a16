"""The executor of a command: this process, local worker processes, or a running cluster."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from dask.utils import parse_bytes

from dasklrr.blocks.allocator import configure_allocator
from dasklrr.blocks.system_memory import get_peak_memory, get_system_memory
from dasklrr.cli.logs import discard_dask_logs
from dasklrr.cli.signals import mask_sigint_in_children
from dasklrr.errors import ClusterError, DasklrrWarning, InputError
from dasklrr.io.location import describe_failure

MIN_MEMORY = 200_000_000
CONNECT_TIMEOUT = "10s"
START_TIMEOUT, CLOSE_TIMEOUT = 300, 3
_LOOPBACK = "127.0.0.1"


@contextmanager
def start_executor(
    workers: int | None, memory_limit: str | int | None, scheduler: str | None
) -> Iterator[None]:
    """Select the executor for all passes inside the context, and silence Dask's logs.

    Parameters
    ----------
    workers : int or None
        Number of local worker processes to start.
    memory_limit : str, int or None
        Limit for each worker, or for this process if there are none, such as "2GB".
    scheduler : str or None
        Address of a running Dask scheduler. Excludes the other two parameters.

    Raises
    ------
    InputError
        If a value is invalid.
    ClusterError
        If the scheduler is unreachable or the workers do not start.
    """
    if scheduler is not None and (workers, memory_limit) != (None, None):
        raise InputError("a running cluster has its own workers and limits; pass only --scheduler")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise InputError(f"workers must be an integer of at least 1, not {workers!r}")
    limit = None if memory_limit is None else _parse_memory_limit(memory_limit)
    with ExitStack() as stack:
        stack.enter_context(discard_dask_logs())
        if scheduler is not None:
            stack.callback(_close_quietly, _connect_client(str(scheduler)))
        elif workers:
            _start_workers(workers, limit, stack)
        elif limit:
            stack.enter_context(_use_memory_limit(limit))
        yield


@contextmanager
def _use_memory_limit(limit: int) -> Iterator[None]:
    """Limit this process to `limit` bytes by estimation, and warn if its peak exceeded that."""
    configure_allocator()  # otherwise glibc does not release freed blocks
    initial_peak = get_peak_memory()
    with dask.config.set({"dasklrr.memory": limit}):
        yield
    if initial_peak <= limit < (peak := get_peak_memory()):
        message = f"this job took {peak / 1e6:,.0f} MB, more than its --memory-limit"
        warnings.warn(message, DasklrrWarning, stacklevel=1)


def _parse_memory_limit(size: str | int) -> int:
    with suppress(ValueError):
        if (limit := parse_bytes(str(size))) >= MIN_MEMORY:
            return limit
    raise InputError(f"the memory limit must be a size of 200MB or more, such as 2GB, not {size!r}")


def _connect_client(address: str) -> Any:
    """Return a client of `address`. Dask's configuration supplies TLS files and other timeouts."""
    from distributed import Client

    dask.config.update_defaults(
        {"distributed": {"comm": {"timeouts": {"connect": CONNECT_TIMEOUT}}}}
    )
    try:
        return Client(address)
    except Exception as error:
        cause = describe_failure(error.__cause__ or error)
        raise ClusterError(
            f"cannot connect to a Dask scheduler at {address} ({cause}); check the address"
        ) from error


def _start_workers(n_workers: int, limit: int | None, stack: ExitStack) -> None:
    """Start `n_workers` single-threaded workers that accept only this job's connections."""
    from distributed import Client, LocalCluster

    from dasklrr.blocks.scratch import use_private_scratch_directory
    from dasklrr.blocks.security import PreSharedKeySecurity

    stack.callback(_restore_environment, dict(os.environ))
    stack.enter_context(use_private_scratch_directory())
    # Dask always opens HTTP ports, without authentication. With no routes they serve only 404.
    routes: Any = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}
    stack.enter_context(dask.config.set(routes))
    with mask_sigint_in_children():  # the cluster's own thread, started here, starts the workers
        cluster = LocalCluster(
            n_workers=0,
            threads_per_worker=1,
            memory_limit=limit or get_system_memory() // n_workers,
            host=_LOOPBACK,
            security=PreSharedKeySecurity(),
            dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL + 1,
        )
        stack.callback(_close_quietly, cluster)
    stack.callback(_close_quietly, client := Client(cluster))
    cluster.scale(n_workers)
    try:
        client.wait_for_workers(n_workers, timeout=START_TIMEOUT)
    except TimeoutError as error:
        raise ClusterError(
            f"{n_workers} workers did not start within {START_TIMEOUT} s; pass a lower --workers"
        ) from error


def _restore_environment(saved: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(saved)


def _close_quietly(resource: Any) -> None:
    """Close a client or cluster. A failure must not replace the command's result or error."""
    with suppress(Exception):
        resource.close(timeout=CLOSE_TIMEOUT)
