"""The definition of a pass, and what its tasks need on any executor."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from dasklrr.blocks.spill import PinnedBlock, SpillableBlock, spill_pool
from dasklrr.blocks.system_memory import get_system_memory

# The fraction of a worker's memory for the spill pool. Dask starts to evict blocks at 70% usage.
WORKER_POOL_FRACTION = 0.3


class Pass(NamedTuple):
    """One task per block; task i calls `program(*broadcasts, *inputs[i])`.

    The program returns `(*new blocks, partial)`. `relative_positions[i]`, in [0, 1), is the
    position of block i along the rows, and determines the worker that owns it.

    `targets` are the relative positions of the receiving blocks of a shuffle. Each task then
    outputs `{target: piece}`, and the pass persists each target's pieces as a list in task order.
    """

    name: str
    program: Callable[..., tuple[Any, ...]]
    broadcasts: Sequence[Any]
    inputs: Sequence[Sequence[Any]]
    relative_positions: Sequence[float]
    n_outputs: int
    has_reduction: bool
    targets: Sequence[float] = ()


class _BlasThreadLimiter:
    """Limits BLAS to one thread while any task runs, since the tasks already use every core."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.n_users = 0
        self.limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if not self.n_users:
                self.limiter = _get_blas_controller("scipy.linalg" in sys.modules).limit(limits=1)
            self.n_users += 1
        try:
            yield
        finally:
            with self.lock:
                self.n_users -= 1
                if not self.n_users:
                    self.limiter.restore_original_limits()


@cache
def _get_blas_controller(_with_scipy: bool) -> ThreadpoolController:
    """Scanning libraries is slow, so it is repeated only after SciPy has loaded its BLAS."""
    return ThreadpoolController().select(user_api="blas")


limit_blas_threads = _BlasThreadLimiter()


class BlockGroup(list[Any]):
    """Handles whose blocks are passed to a kernel together, as a list."""


def load_block(handle: Any) -> Any:
    """Return the block of `handle` in this process. Any other value is returned unchanged."""
    if (distributed := sys.modules.get("distributed")) and isinstance(handle, distributed.Future):
        from dasklrr.blocks.connection import Connection

        handle = Connection(handle.client).call_client(handle.client.gather, handle)
    if isinstance(handle, BlockGroup):
        return [load_block(member) for member in handle]
    return handle.value if isinstance(handle, PinnedBlock | SpillableBlock) else handle


def get_worker_memory(worker: Any) -> int:
    return worker.memory_manager.memory_limit or get_system_memory()


def configure_spill_pool(worker: Any) -> None:
    """Set the budget and directory of this process's spill pool from its Dask `worker`."""
    spill_pool.budget = WORKER_POOL_FRACTION * get_worker_memory(worker)
    spill_pool.directory = worker.local_directory
