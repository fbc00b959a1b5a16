"""Checkpoints of the iterative methods in a stage."""

import time
from collections import Counter
from typing import override

import dask
from dask.utils import parse_timedelta

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.executors import get_cluster_executor
from dasklrr.blocks.iteration import IterationState
from dasklrr.store.job_state import JobState
from dasklrr.store.serialization import load_tree, save_tree
from dasklrr.types import Json
from dasklrr.workflow.stages import ProgressCallback

# Minimum ratio of the time between two checkpoints to the time that the first took to write.
# Reading the state back takes about as long as writing it, so the total overhead is 10%.
MIN_INTERVAL_RATIO = 20


class Checkpoints(ProgressCallback):
    """Stores the latest state of each loop as a stage named checkpoint.STAGE.LOOP.

    Loops with the same name are numbered in the order in which they begin. A checkpoint is resumed
    only if it was written under the same `cache_key`.
    """

    def __init__(self, job_state: JobState, stage: str, cache_key: Json) -> None:
        super().__init__(stage, job_state.emit_event)
        self.store, self.cache_key = job_state.store, cache_key
        self.prefix = f"checkpoint.{stage}."
        names = self.store.root.list_names()
        self._saved_keys = {name for name in names if name.startswith(self.prefix)}
        self.interval = parse_timedelta(dask.config.get("dasklrr.checkpoint-interval", "60s"))
        self.resumed = False
        self._loop_counts: Counter[str] = Counter()
        self._due_times: dict[str, float] = {}

    @override
    def begin_loop(self, name: str) -> str:
        self._loop_counts[name] += 1
        key = f"{self.prefix}{name}-{self._loop_counts[name]}"
        self._due_times[key] = time.monotonic() + self.interval
        return key

    @override
    def load_checkpoint(self, key: str) -> IterationState | None:
        manifest = self.store.read_manifest(key) if key in self._saved_keys else None
        if manifest is None or manifest["key"] != self.cache_key:
            return None
        self.resumed = True
        self._loop_counts = Counter(
            manifest["loops"]
        )  # count the inner loops before the checkpoint
        self.progress(key, 0.0, "resuming from a checkpoint")
        return self._load_state(key, manifest)

    @override
    def save_checkpoint(self, key: str, state: IterationState) -> IterationState:
        if (start := time.monotonic()) < self._due_times[key]:
            return state
        previous, directory = self.store.read_manifest(key), self.store.create_version(key)
        self._saved_keys.add(key)
        metadata = {"key": self.cache_key, "loops": dict(self._loop_counts)}
        tree = save_tree(state, directory, ragged=True)
        manifest = self.store.commit_version(key, directory, metadata | {"result": tree})
        if get_cluster_executor():
            state = self._load_state(key, manifest)
        if previous:
            self.store.get_version_directory(key, previous).remove()
        now = time.monotonic()
        delay = self.interval and max(self.interval, MIN_INTERVAL_RATIO * (now - start))
        self._due_times[key] = now + delay
        return state

    def delete_saved(self) -> None:
        """Delete the stage's checkpoints."""
        for key in self._saved_keys:
            (self.store.root / key).remove()

    def _load_state(self, key: str, manifest: Json) -> IterationState:
        state = load_tree(manifest["result"], self.store.get_version_directory(key, manifest))
        return {k: v.persist() if isinstance(v, RowBlocks) else v for k, v in state.items()}
