"""The Dask task graph of one pass, and the assignment of its tasks to workers."""

import uuid
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import reduce
from operator import itemgetter
from typing import Any

import dask
from dask.task_spec import DataNode, List, Task, TaskRef
from distributed import Future, get_worker

from dasklrr.blocks import p2p
from dasklrr.blocks.allocator import configure_allocator
from dasklrr.blocks.fusion import Kernel
from dasklrr.blocks.passes import (
    BlockGroup,
    Pass,
    configure_spill_pool,
    limit_blas_threads,
    load_block,
)
from dasklrr.blocks.reductions import add_partials
from dasklrr.blocks.spill import spill_pool

# The maximum number of runnable tasks per thread. Dask prefetches the inputs of all of them.
TASKS_PER_THREAD = 4


def apply_config(config: dict[str, Any], value: Any) -> Any:
    """Set the job's Dask `config` on this worker, and return `value` unchanged."""
    dask.config.set(config)
    return value


def _run_program(program: Kernel, _dependency: Any, *inputs: Any) -> tuple[Any, ...]:
    """Run `program` on the blocks of `inputs`. `_dependency` only delays the task."""
    configure_spill_pool(get_worker())
    configure_allocator()
    with limit_blas_threads():
        return program(*map(load_block, inputs))


def _run_and_store(*call: Any) -> tuple[Any, ...]:
    *blocks, partial = _run_program(*call)
    return *map(spill_pool.put, blocks), partial


def _store_block(*call: Any) -> Any:
    return _run_and_store(*call)[0]


def _send_block(token: str, source: int, *call: Any) -> int:
    return p2p.send_pieces(token, source, _run_program(*call)[0])


def _sum_partials(*results: tuple[Any, ...]) -> tuple[Any]:
    return (reduce(add_partials, (result[-1] for result in results)),)


def _to_task_argument(handle: Any) -> Any:
    """Return `handle` as a task argument. Values are embedded in the graph, so are recoverable."""
    if isinstance(handle, BlockGroup):
        return Task(None, BlockGroup, List(*map(_to_task_argument, handle)))
    return TaskRef(handle.key) if isinstance(handle, Future) else DataNode(None, load_block(handle))


class PassGraph:
    """The tasks of `block_pass`. Each worker owns a contiguous range of rows.

    Parameters
    ----------
    block_pass : Pass
    thread_counts : dict
        The number of threads by worker address.
    config : dict
        The Dask configuration to set on the workers.

    Attributes
    ----------
    tasks, owners, retries : dict
        The task, its preferred workers and its retry count, by key.
    output_keys : list of list
        The keys of the new blocks of each task or, in a shuffle, of each target.
    total_keys : list
        The key of each worker's sum of partials, which is a tuple of length 1.
    """

    def __init__(
        self, block_pass: Pass, thread_counts: dict[str, int], config: dict[str, Any]
    ) -> None:
        self.block_pass, self.config, self.token = block_pass, config, uuid.uuid4().hex
        self.slots = [name for name in sorted(thread_counts) for _ in range(thread_counts[name])]
        self.tasks: dict[Any, Task] = {}
        self.owners: defaultdict[Any, list[str]] = defaultdict(list)
        self.retries: defaultdict[Any, int] = defaultdict(int)
        self.output_keys: list[list[Any]] = [[] for _ in block_pass.inputs]
        self.total_keys: list[Any] = []
        blocks_by_worker, results = defaultdict(list), []
        for i, owner in enumerate(self._assign_owners(block_pass.relative_positions)):
            blocks_by_worker[owner].append(i)
        for worker, blocks in blocks_by_worker.items():
            window = TASKS_PER_THREAD * thread_counts[worker]
            results += self._add_worker_tasks(worker, blocks, window)
        if block_pass.targets:
            self._add_receiver_tasks(results, self._assign_owners(block_pass.targets))

    def _assign_owners(self, relative_positions: Sequence[float]) -> list[str]:
        return [self.slots[int(position * len(self.slots))] for position in relative_positions]

    def _add_worker_tasks(self, worker: str, blocks: list[int], window: int) -> list[TaskRef]:
        """Add the tasks of `worker` for the indices `blocks`; return those that run the program.

        At most `window` tasks are runnable at once. Each dependency costs a round trip to the
        scheduler. So if all blocks fit in one window, each task embeds the program, and the
        partials of the last window are summed by a single task.
        """

        def add_task(name: str, i: int, *call: Any) -> TaskRef:
            key = (f"{name}-{self.token}", i)
            self.tasks[key], self.owners[key] = Task(key, *call), [worker]
            return TaskRef(key)

        block_pass, results = self.block_pass, []
        has_reduction, n_outputs = block_pass.has_reduction, block_pass.n_outputs
        call = apply_config, DataNode(None, self.config), DataNode(None, block_pass.program)
        is_long = len(blocks) > window
        program = add_task("pass_program", blocks[0], *call) if is_long else Task(None, *call)
        dependencies: deque[TaskRef | None] = deque([None] * window)
        unsummed: list[TaskRef] = []
        for position, i in enumerate(blocks):
            runner = (_run_and_store if has_reduction else _store_block,)
            runner = (_send_block, self.token, i) if block_pass.targets else runner
            inputs = map(_to_task_argument, [*block_pass.broadcasts, *block_pass.inputs[i]])
            last = add_task(block_pass.name, i, *runner, program, dependencies.popleft(), *inputs)
            results.append(last)
            for j in range(n_outputs):
                ref = add_task(f"pass_block{j}", i, itemgetter(j), last) if has_reduction else last
                self.output_keys[i].append(ref.key)
            unsummed.append(last)
            is_sum_due = position < len(blocks) - window or i == blocks[-1]
            if has_reduction and is_sum_due and (n_outputs or len(unsummed) > 1):
                unsummed = [last := add_task("pass_sum", i, _sum_partials, *unsummed)]
            dependencies.append(last)
        if has_reduction:
            self.total_keys.append(unsummed[0].key)
        return results

    def _add_receiver_tasks(self, senders: list[TaskRef], owners: list[str]) -> None:
        barrier, receivers = p2p.make_receiver_tasks(self.token, senders, owners)
        self.tasks |= {task.key: task for task in (barrier, *receivers)}
        self.owners |= {task.key: [owner] for task, owner in zip(receivers, owners, strict=True)}
        self.output_keys = [[task.key] for task in receivers]
        # The barrier times out on an unresponsive worker before the scheduler removes that worker.
        self.retries[barrier.key] = 10
