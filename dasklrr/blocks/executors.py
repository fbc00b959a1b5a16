"""Executors of passes (Dask's threaded scheduler or a `distributed` client), and memory limits."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import reduce
from typing import TYPE_CHECKING, Any, Protocol

import dask
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from dasklrr.blocks.dask_config import get_temporary_directory
from dasklrr.blocks.fusion import Broadcast
from dasklrr.blocks.passes import (
    BlockGroup,
    Pass,
    configure_spill_pool,
    get_worker_memory,
    limit_blas_threads,
    load_block,
)
from dasklrr.blocks.reductions import add_partials
from dasklrr.blocks.spill import PinnedBlock, spill_pool
from dasklrr.blocks.system_memory import get_system_memory
from dasklrr.errors import LimitError

if TYPE_CHECKING:
    from dasklrr.blocks.cluster import ClusterExecutor

# The planned memory per core of a process without a limit, if the machine has that much.
CORE_BYTES = 2**31
# The memory of the interpreter and the libraries, including the table writers.
BASE_BYTES = 185_000_000


class Executor(Protocol):
    """Runs passes and reports the resources that they can use."""

    def run(self, block_pass: Pass) -> tuple[list[Any], Any]:
        """Return the output handles of each task or target, and the sum of the partials."""
        ...

    def broadcast_value(self, value: Any) -> Any:
        """Return a handle to `value`, which many passes will read."""
        ...

    def get_memory_limits(self) -> tuple[int, int]:
        """Return the memory limit in bytes of one task, and that of all workers together."""
        ...

    def get_task_memory(self) -> int:
        """Return the planned bytes per task, from which block sizes are derived."""
        ...

    def count_cores(self) -> int:
        """Return the number of concurrent tasks."""
        ...


_force_local: ContextVar[bool] = ContextVar("force_local", default=False)


@contextmanager
def use_local_executor() -> Iterator[None]:
    """Run passes in this process even if there is a Dask client: for work on small samples."""
    with _force_local.set(True):
        yield


def get_executor() -> Executor:
    """Return the executor for the current Dask client, or for this process if there is none."""
    return get_cluster_executor() or LocalExecutor(get_current_worker())


def get_cluster_executor() -> ClusterExecutor | None:
    """Return the executor of the current Dask client, or None if passes run in this process.

    A Dask task runs its passes itself: if every thread waited for other tasks, they would deadlock.
    """
    distributed = sys.modules.get("distributed")
    if not distributed or _force_local.get() or get_current_worker():
        return None
    try:
        client = distributed.default_client()
    except ValueError:
        return None
    from dasklrr.blocks.cluster import ClusterExecutor

    return ClusterExecutor(client)


def broadcast_value[T](value: T) -> Broadcast[T]:
    """Send the large constant `value` once. Pass the result to kernels instead of `value`."""
    return Broadcast(get_executor().broadcast_value(value))


def get_current_worker() -> Any:
    """Return the Dask worker whose task this thread is running, if any."""
    with suppress(ValueError):
        if distributed := sys.modules.get("distributed"):
            return distributed.get_worker()
    return None


def require_memory(n_bytes: float, description: str, advice: str, *, pooled: bool = False) -> None:
    """Check that an operation fits in memory before it starts.

    Parameters
    ----------
    n_bytes : float
        The estimated memory of the operation.
    description, advice : str
        The name of the operation and the remedy, for the error message.
    pooled : bool, default=False
        Compare with the memory of all workers together, instead of that of one task.

    Raises
    ------
    LimitError
        If `n_bytes` exceeds the limit.
    """
    limit = get_executor().get_memory_limits()[pooled]
    if n_bytes > limit:
        subject = "the workers have" if pooled else "a task has"
        raise LimitError(
            f"{description} needs about {n_bytes / 1e9:.3g} GB "
            f"and {subject} {limit / 1e9:.3g} GB; {advice}"
        )


#: The `fixed_bytes` and `task_bytes` of the enclosing `reserve_memory`.
_reservation: ContextVar[tuple[int, int]] = ContextVar("reservation", default=(0, 0))


@contextmanager
def reserve_memory(fixed_bytes: int, task_bytes: int, description: str) -> Iterator[None]:
    """Keep this process within its memory limit while it holds `fixed_bytes` besides the blocks.

    The remainder is divided between the spill pool and as many tasks of `task_bytes` as fit. If
    none fits, raises a `LimitError` that names `description`. This has no effect on a cluster,
    where Dask monitors the workers' memory.
    """
    executor, fixed_bytes = get_executor(), fixed_bytes + BASE_BYTES
    is_local, n_bytes = isinstance(executor, LocalExecutor), fixed_bytes + task_bytes
    if is_local and n_bytes > (limit := executor.get_memory_limits()[1]):
        raise LimitError(
            f"{description} needs about {n_bytes / 1e6:,.0f} MB in this process, which has "
            f"{limit / 1e6:,.0f} MB; raise --memory-limit"
        )
    with _reservation.set((fixed_bytes, task_bytes) if is_local else (0, 0)):
        yield


class LocalExecutor:
    """An `Executor` in this process: on all cores or, in a task of `worker`, on that thread."""

    def __init__(self, worker: Any = None) -> None:
        self.worker = worker

    def get_memory_limits(self) -> tuple[int, int]:
        available = self._get_available_memory()
        return available // self.count_cores(), available

    def get_task_memory(self) -> int:
        is_limited = self.worker or dask.config.get("dasklrr.memory", None)
        task_limit = self.get_memory_limits()[0]
        return task_limit if is_limited else min(task_limit, CORE_BYTES)

    def count_cores(self) -> int:
        n_cores = 1 if self.worker else dask.config.get("num_workers", None) or CPU_COUNT
        if task_bytes := _reservation.get()[1]:
            return max(min(n_cores, self._get_available_memory() // 2 // task_bytes), 1)
        return n_cores

    def _get_available_memory(self) -> int:
        if self.worker:
            total = get_worker_memory(self.worker) // self.worker.state.nthreads
        else:
            total = parse_bytes(dask.config.get("dasklrr.memory", None) or get_system_memory())
        return total - _reservation.get()[0]

    def _compute_pool_budget(self) -> float:
        """Return half the planned memory, or half the available memory if disk space is low."""
        available = self._get_available_memory()
        max_budget = min(available / 2, available - _reservation.get()[1])
        with suppress(OSError):
            if shutil.disk_usage(get_temporary_directory()).free > max_budget:
                return min(max_budget, self.get_task_memory() * self.count_cores() / 2)
        return max_budget

    def broadcast_value(self, value: Any) -> PinnedBlock:
        return PinnedBlock(value)

    def run(self, block_pass: Pass) -> tuple[list[Any], Any]:
        if self.worker:
            configure_spill_pool(self.worker)
        else:
            spill_pool.directory = None
            spill_pool.budget = self._compute_pool_budget()
        handles: list[Any] = [None] * len(block_pass.inputs)

        def run_block(i: int) -> Any:
            inputs = [*block_pass.broadcasts, *block_pass.inputs[i]]
            *blocks, partial = block_pass.program(*map(load_block, inputs))
            if block_pass.targets:
                handles[i] = {target: spill_pool.put(piece) for target, piece in blocks[0].items()}
            else:
                handles[i] = [spill_pool.put(block) for block in blocks]
            return partial

        total = self._run_blocks(run_block, block_pass)
        if not block_pass.targets:
            return handles, total
        received = [BlockGroup() for _ in block_pass.targets]
        for pieces in handles:
            for target, piece in pieces.items():
                received[target].append(piece)
        return [[group] for group in received], total

    def _run_blocks(self, run_block: Callable[[int], Any], block_pass: Pass) -> Any:
        """Call `run_block` on each block index, and return the sum of the results."""
        from dask.threaded import get

        n_blocks = len(block_pass.inputs)
        if n_blocks == 1 or self.worker:
            return reduce(add_partials, map(run_block, range(n_blocks)))
        graph = {("block", i): Task(("block", i), run_block, i) for i in range(n_blocks)}
        keys = list(graph)
        if block_pass.has_reduction and n_blocks > self.count_cores():
            # A running sum frees each partial as soon as it is added.
            total = None
            for i, block in enumerate(keys):
                graph["sum", i] = Task(("sum", i), add_partials, total, TaskRef(block))
                total = TaskRef(("sum", i))
            keys = [("sum", i)]
        with limit_blas_threads() if self.count_cores() > 1 else nullcontext():
            return reduce(add_partials, get(graph, keys, num_workers=self.count_cores()))
