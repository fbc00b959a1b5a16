"""The stage cache that persists results in the run store and reuses them by cache key."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, override

import dasklrr
from dasklrr.blocks import use_callback
from dasklrr.blocks.executors import get_cluster_executor, get_executor
from dasklrr.errors import DasklrrError, StorageUnreachableError, StoreError
from dasklrr.io.directory import StorageDirectory
from dasklrr.progress import Event
from dasklrr.store.cache_keys import KeyBuilder
from dasklrr.store.checkpoints import Checkpoints
from dasklrr.store.groups import compute_digest
from dasklrr.store.job_state import JobState
from dasklrr.store.migrations import SCHEMA
from dasklrr.store.run_store import CorruptDataError
from dasklrr.store.schema import OutdatedError
from dasklrr.store.serialization import count_stored_bytes, load_tree, save_tree, to_json_value
from dasklrr.types import Json
from dasklrr.workflow.stages import REVISIONS, StageCache

MAX_REPAIRS = 10


def is_small(n_bytes: int) -> bool:
    """Return whether `n_bytes` of stored rows are small enough to keep in memory as well."""
    return n_bytes < get_executor().get_task_memory() * get_executor().count_cores() / 8


class StoredStageCache(StageCache):
    """The stage cache of a job that owns a run store."""

    def __init__(self, job_state: JobState) -> None:
        super().__init__(job_state.emit_event)
        self.job_state, self.store = job_state, job_state.store
        self.keys = KeyBuilder()
        #: The URLs of the missing or corrupt files that this job has encountered.
        self.corrupt_urls: list[str] = []

    @override
    def get_or_compute[**P, T](
        self, stage: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        key = self.keys.build_key(stage, function, *args, **kwargs)
        result = self.load_or_compute(stage, key, lambda _: function(*args, **kwargs))
        return self.keys.register(result, self.job_state.stages[stage]["version"])

    @override
    def compute_unstored[**P, T](
        self, stage: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        key = self.keys.build_key(stage, function, *args, **kwargs)
        return self.keys.register(function(*args, **kwargs), compute_digest(key))

    @override
    def find_latest(self, stage: str, **arguments: Any) -> Any:
        manifest = self.store.read_manifest(stage)
        expected = {"revision": REVISIONS[stage], **self.keys.encode_value(arguments)}
        if manifest and all(manifest["key"].get(k) == value for k, value in expected.items()):
            return self._load_version(stage, manifest)
        return None

    def load_or_compute[T](
        self, name: str, key: Json, compute: Callable[[StorageDirectory], T]
    ) -> T:
        """Return the result of the stage `name` stored under `key`, or compute and store it.

        `compute` receives the directory of the new version, and may write to it.
        """
        key = to_json_value(key)
        if (result := self.load_stored_result(name, key)) is not None:
            return result
        self.job_state.emit_event(Event(name, 0.0))
        start = time.perf_counter()
        directory = self.store.create_version(name)
        checkpoints = Checkpoints(self.job_state, name, key)
        result = self._run_with_checkpoints(lambda: compute(directory), checkpoints)
        self.job_state.emit_event(Event(name, 1.0, "saving"))
        tree = save_tree(result, directory, SCHEMA)
        seconds = time.perf_counter() - start
        metadata = {"key": key, "dasklrr": dasklrr.__version__, "seconds": round(seconds, 3)}
        manifest = self.store.commit_version(name, directory, metadata | {"result": tree})
        self.job_state.confirm_stage(name, manifest, reused=False)
        checkpoints.delete_saved()
        # Reloading frees the intermediate blocks, and a lost worker then repeats only the read.
        if get_cluster_executor() or not is_small(count_stored_bytes(tree)):
            return load_tree(tree, directory, SCHEMA)
        return result

    def load_stored_result(self, name: str, key: Json | None = None) -> Any:
        """Return a valid stored result of the stage `name` with the cache key `key`, or None.

        The latest version is tried first, then the served model's. Without `key`, only the latest
        is tried, and its key is not compared.
        """
        manifests = [latest := self.store.read_manifest(name)]
        served = self.job_state.model and self.job_state.model["stages"].get(name)
        if key and served and served["version"] != (latest or {}).get("version"):
            manifests.append(self.store.read_manifest(name, served["version"]))
        for manifest in filter(None, manifests):
            result = self._load_version(name, manifest) if key in (None, manifest["key"]) else None
            if result is not None:
                if manifest is not latest:
                    directory = self.store.get_version_directory(name, manifest)
                    self.store.commit_version(name, directory, manifest)
                self.job_state.confirm_stage(name, manifest, reused=True)
                return result
        return None

    def _load_version(self, name: str, manifest: Json) -> Any:
        directory = self.store.get_version_directory(name, manifest)
        if not any(url.startswith(f"{directory.url}/") for url in self.corrupt_urls):
            with suppress(OutdatedError):
                return load_tree(manifest["result"], directory, SCHEMA)
        return None

    def run_with_repair[T](self, run_job: Callable[[], T]) -> T:
        """Return `run_job()`. After a `CorruptDataError`, retry without the corrupt stage."""
        while True:
            try:
                return run_job()
            except StorageUnreachableError:
                raise
            except StoreError as error:
                self.store.check_owner()  # a newer job deletes this one's unfinished files
                if not isinstance(error, CorruptDataError) or len(self.corrupt_urls) >= MAX_REPAIRS:
                    raise
                self.corrupt_urls.append(error.args[0])

    def _run_with_checkpoints[T](self, compute: Callable[[], T], checkpoints: Checkpoints) -> T:
        """Return `compute()`. Delete `checkpoints` if one is corrupt or incompatible."""
        try:
            with use_callback(checkpoints):
                return compute()
        except Exception as error:
            is_corrupt = isinstance(error, CorruptDataError) and checkpoints.prefix in error.args[0]
            is_external = isinstance(error, DasklrrError | OSError | MemoryError)
            is_incompatible = checkpoints.resumed and not is_external
            if is_corrupt or is_incompatible:
                self.store.check_owner()
                checkpoints.delete_saved()
            if is_incompatible:
                raise CorruptDataError(f"{self.store.url}/{checkpoints.prefix}*") from error
            raise
