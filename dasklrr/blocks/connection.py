"""Calls to a Dask scheduler that time out when the cluster is unresponsive or has no workers."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent import futures as threads
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from distributed import Client, Future, KilledWorker, wait
from distributed.comm import CommClosedError

from dasklrr.blocks.dask_config import get_cluster_timeout
from dasklrr.errors import ClusterError

POLL_SECONDS = 2.0
_DISCONNECT_ERRORS = threads.CancelledError, asyncio.CancelledError, CommClosedError
_DISCONNECT_MESSAGE = "lost the connection to the Dask scheduler; run again once it is back"


class Connection:
    """Wraps `client`, so that blocking calls time out and failures raise `ClusterError`."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.timeout = get_cluster_timeout()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `ClusterError` in place of Dask's errors for killed workers and disconnection."""
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                "workers died repeatedly on one task, most likely out of memory; "
                "raise --memory-limit and run again"
            ) from error
        except ClusterError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, _DISCONNECT_ERRORS) or self.client.status != "running":
                raise ClusterError(_DISCONNECT_MESSAGE) from error
            raise

    def wait_for_workers(self) -> dict[str, dict[str, Any]]:
        """Return the workers' details by address, waiting up to `timeout` for the first one."""
        deadline, placeholder_task = time.monotonic() + self.timeout, None
        with self.translate_errors():
            while not (workers := self._call_with_timeout(self._fetch_identity)["workers"]):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"the Dask cluster has had no workers for {self.timeout:g} s; "
                        "start some and run again"
                    )
                # An adaptive cluster starts workers only while some task waits for one.
                placeholder_task = placeholder_task or self.client.submit(int, pure=False)
                time.sleep(0.2)
        return workers

    def gather_results(self, futures: list[Future[Any]]) -> list[Any]:
        """Wait for `futures` and return their results."""
        if not futures:
            return []
        self.call_client(wait, futures)  # cancelling a pending gather would log spurious errors
        return self.call_client(self.client.gather, futures)

    def call_client(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call the client's `method`. It times out only if no worker is active."""
        last_active = time.monotonic()
        reschedule = partial(self.client.run_on_scheduler, _reschedule_unrunnable_tasks)
        request = partial(method, *args, **options)
        with self.translate_errors(), self._start_request(request) as reply:
            while not threads.wait([reply], POLL_SECONDS).done:
                if any(map(_is_active, self.wait_for_workers().values())):
                    last_active = time.monotonic()
                elif time.monotonic() > last_active + self.timeout:
                    raise ClusterError(
                        f"every worker has been paused for {self.timeout:g} s, short of memory; "
                        "raise --memory-limit and run again"
                    )
                self._call_with_timeout(reschedule)
            return reply.result()

    def _fetch_identity(self) -> Any:
        return cast(Any, self.client.scheduler).identity(n_workers=-1)

    def _call_with_timeout(self, request: Callable[[], Any]) -> Any:
        """Return the result of `request`, which a responsive scheduler answers immediately."""
        with self._start_request(request) as reply:
            if not threads.wait([reply], self.timeout).done:
                raise ClusterError(
                    f"the Dask scheduler has not answered for {self.timeout:g} s; "
                    "restart it and run again"
                )
            if isinstance(error := reply.exception(), OSError):
                raise ClusterError(_DISCONNECT_MESSAGE) from error
            return reply.result()

    @contextmanager
    def _start_request(self, request: Callable[[], Any]) -> Iterator[threads.Future[Any]]:
        """Run `request` on the client's event loop, where its methods return awaitables."""

        async def run() -> Any:
            return await request()

        if self.client.status != "running":
            raise ClusterError(_DISCONNECT_MESSAGE)
        loop: Any = self.client.loop
        reply = asyncio.run_coroutine_threadsafe(run(), loop.asyncio_loop)
        try:
            yield reply
        finally:
            reply.cancel()


def _reschedule_unrunnable_tasks(dask_scheduler: Any) -> None:
    """Reschedule tasks whose owner died while no other worker was running.

    When a worker joins, Dask leaves them in the `no-worker` state although they may run anywhere.
    """
    transitions = {task.key: "processing" for task in dask_scheduler.unrunnable}
    dask_scheduler.transitions(transitions, stimulus_id="reschedule-unrunnable")


def _is_active(worker: dict[str, Any]) -> bool:
    return worker["status"] == "running" or "executing" in worker["metrics"].get("task_counts", {})
