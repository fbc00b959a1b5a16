"""Transfer of block pieces between workers, by Dask's peer-to-peer (P2P) shuffle.

A shuffle has one task per sender, a barrier, and one task per receiver. Dask moves the pieces, and
restarts the shuffle if a worker is lost. Its built-in shuffles accept only data frames and regular
arrays, and assign receivers anew each time. This one sends any piece to the owner of its block.
"""

import logging
import pickle
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from dask.task_spec import Task, TaskRef
from distributed.shuffle import _core as core
from distributed.shuffle._limiter import ResourceLimiter

from dasklrr.blocks.passes import BlockGroup, configure_spill_pool
from dasklrr.blocks.spill import SpillableBlock, receive_block, serialize_block, spill_pool
from dasklrr.errors import LimitError

# A sender blocks while its send buffer exceeds this. Dask's default is 1 GiB.
MAX_UNSENT_BYTES = 2**26

# The scheduler would warn at the start and at the end of each shuffle.
logging.getLogger("distributed.shuffle._scheduler_plugin").addFilter(
    lambda record: not str(record.msg).startswith(("Shuffle %s init", "Shuffle %s deact"))
)


class _PieceShuffleRun(core.ShuffleRun[int, Any]):
    """One worker's side of a shuffle. Received pieces are stored in its spill pool."""

    def __init__(self, worker_for: dict[int, str], **options: Any) -> None:
        super().__init__(**options)
        self.worker_for = worker_for
        self.stored: defaultdict[int, dict[int, SpillableBlock]] = defaultdict(dict)

    @override
    def _get_assigned_worker(self, i: int) -> str:
        return self.worker_for[i]

    @override
    def _shard_partition(self, data: dict[int, Any], partition_id: int) -> dict[str, Any]:
        outgoing = defaultdict(list)
        for target, piece in data.items():
            if (owner := self.worker_for[target]) == self.local_address:
                self.stored[target][partition_id] = spill_pool.put(piece)
            else:
                frames = [np.frombuffer(frame, np.uint8) for frame in serialize_block(piece)]
                outgoing[owner].append((target, frames))
        return {owner: (partition_id, pieces) for owner, pieces in outgoing.items()}

    @override
    async def _receive(self, data: list[tuple[int, Any]]) -> None:
        await self.offload(self._store_pieces, data)

    def _store_pieces(self, data: list[tuple[int, Any]]) -> None:
        for source, pieces in data:
            for target, (header, *buffers) in pieces:
                self.stored[target][source] = receive_block(pickle.loads(header, buffers=buffers))

    @override
    def _get_output_partition(self, partition_id: int, key: Any, **_: Any) -> BlockGroup:
        pieces = self.stored[partition_id]
        return BlockGroup(pieces[source] for source in sorted(pieces))

    @override
    async def close(self) -> None:
        await super().close()
        self.stored.clear()  # the run itself is freed only by the garbage collector

    @override
    def read(self, path: Any) -> Any:
        raise TypeError("pieces are stored in the spill pool, not in Dask's files")

    @override
    def deserialize(self, buffer: Any) -> Any:
        return self.read(buffer)


@dataclass(frozen=True)
class _PieceShuffleSpec(core.ShuffleSpec[int]):
    """A shuffle whose output partition i goes to the worker `owners[i]`, if that is alive."""

    owners: Sequence[str]

    @property
    def output_partitions(self) -> Generator[int]:
        yield from range(len(self.owners))

    @override
    def pick_worker(self, partition: int, workers: Sequence[str]) -> str:
        owner = self.owners[partition]
        return owner if owner in workers else sorted(workers)[partition % len(workers)]

    @override
    def create_run_on_worker(
        self, run_id: int, span_id: str | None, worker_for: dict[int, str], plugin: Any
    ) -> _PieceShuffleRun:
        configure_spill_pool(worker := plugin.worker)
        return _PieceShuffleRun(
            worker_for,
            id=self.id,
            run_id=run_id,
            span_id=span_id,
            local_address=worker.address,
            directory=worker.local_directory,
            executor=plugin._executor,
            rpc=worker.rpc,
            digest_metric=worker.digest_metric,
            scheduler=worker.scheduler,
            memory_limiter_disk=plugin.memory_limiter_disk,
            memory_limiter_comms=ResourceLimiter(MAX_UNSENT_BYTES, "p2p-comms-limiter"),
            disk=self.disk,
            loop=worker.loop,
        )


def send_pieces(token: Any, source: int, pieces: dict[int, Any]) -> int:
    """Add the `pieces` of block `source` to shuffle `token`. The task must return the result."""
    with core.handle_transfer_errors(token):
        try:
            return core.get_worker_plugin().add_partition(pieces, source, token)
        except LimitError as error:
            spill_error = error
    raise spill_error  # outside Dask's handler, which would wrap it in a RuntimeError


def _collect_pieces(token: Any, run_id: int, target: int) -> BlockGroup:
    with core.handle_unpack_errors(token):
        return core.get_worker_plugin().get_output_partition(token, run_id, target)


def make_receiver_tasks(
    token: Any, senders: list[TaskRef], owners: list[str]
) -> tuple[Task, list[Task]]:
    """Return the barrier after `senders`, and one task per target that lists its pieces."""
    spec = _PieceShuffleSpec(token, disk=False, owners=owners)
    key = core.barrier_key(token)
    barrier = core.P2PBarrierTask(key, core.p2p_barrier, token, *senders, spec=spec)
    return barrier, [
        Task((f"pass_pieces-{token}", target), _collect_pieces, token, barrier.ref(), target)
        for target in range(len(owners))
    ]
