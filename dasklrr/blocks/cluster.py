"""The executor for a `distributed` cluster."""

import asyncio
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import itemgetter
from typing import Any, cast

import dask
from dask.task_spec import DataNode
from distributed import Client, Future

from dasklrr.blocks.connection import Connection
from dasklrr.blocks.dask_config import get_worker_config
from dasklrr.blocks.passes import Pass
from dasklrr.blocks.reductions import add_partials
from dasklrr.blocks.task_graph import PassGraph, apply_config


async def _run_in_thread(config: dict[str, Any], function: Callable[..., Any], *args: Any) -> Any:
    """Apply the Dask `config`, then call `function(*args)` outside the worker's event loop."""
    return await asyncio.to_thread(apply_config(config, function), *args)


class ClusterExecutor:
    """An `Executor` on the workers of `client`. Each worker owns a contiguous range of rows.

    Ownership is recomputed for every pass, so the load is rebalanced when workers join or restart.
    """

    def __init__(self, client: Client) -> None:
        self.client, self.connection = client, Connection(client)

    @contextmanager
    def _guard_submission(self) -> Iterator[None]:
        """Translate cluster errors, and suppress Dask's warning about large graphs."""
        with self.connection.translate_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            yield

    def get_memory_limits(self) -> tuple[int, int]:
        workers = self.connection.wait_for_workers().values()
        limits = [(w["memory_limit"] or 2**40, w["nthreads"]) for w in workers]
        return min(size // threads for size, threads in limits), sum(size for size, _ in limits)

    def get_task_memory(self) -> int:
        return self.get_memory_limits()[0]

    def count_cores(self) -> int:
        return sum(worker["nthreads"] for worker in self.connection.wait_for_workers().values())

    def broadcast_value(self, value: Any) -> Future[Any]:
        with self._guard_submission():
            return self.client.submit(itemgetter(0), DataNode(None, [value]), pure=False)

    def scatter_value(self, value: Any) -> Future[Any]:
        """Send `value` to one worker. Unlike a broadcast value, it is lost with that worker."""
        self.connection.wait_for_workers()
        return self.connection.call_client(self.client.scatter, value, hash=False)

    def run_on_workers(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Return `function(*args)` by worker address, omitting workers that are lost meanwhile."""
        call = _run_in_thread, get_worker_config(), function, *args
        results = self.connection.call_client(self.client.run, *call, on_error="return")
        for result in results.values():
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise result
        return {name: value for name, value in results.items() if not isinstance(value, OSError)}

    def run(self, block_pass: Pass) -> tuple[list[Any], Any]:
        with self._guard_submission():
            workers = self.connection.wait_for_workers()
            thread_counts = {address: worker["nthreads"] for address, worker in workers.items()}
            graph = PassGraph(block_pass, thread_counts, get_worker_config())
            # Submitting a graph costs as much as many tasks, so one graph covers all workers.
            owner, retries = graph.owners.__getitem__, graph.retries.__getitem__
            keys = [graph.output_keys, graph.total_keys]
            with dask.annotate(workers=owner, retries=retries, allow_other_workers=True):
                outputs, totals = cast(Any, self.client.get(graph.tasks, keys, sync=False))
            partials = (total for (total,) in self.connection.gather_results(totals))
            return outputs, reduce(add_partials, partials, None)
