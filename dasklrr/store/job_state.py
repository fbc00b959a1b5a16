"""The job record in a run store: the request, the progress, a heartbeat and the served model."""

import threading
import time
from contextlib import suppress
from typing import Self

from dasklrr.errors import DasklrrError, StorageUnreachableError, StoreError
from dasklrr.io.location import Location
from dasklrr.progress import REUSED, Event, ProgressListener, StageLogger
from dasklrr.store.run_store import RunStore
from dasklrr.types import Json

HEARTBEAT_SECONDS = 3
HEARTBEAT_TIMEOUT = 60
STALL_SECONDS = 60
# Seconds allowed for recording a failure, whose cause may be unreachable storage.
FAILURE_WRITE_TIMEOUT = 3
FINAL_STAGES = {"propagate", "cluster"}


def get_finished_model(record: Json) -> Json | None:
    """Return the "request", "stages" and "summary" of the model that `record` serves."""
    if record.get("model") or not FINAL_STAGES & record.get("stages", {}).keys():
        return record.get("model")
    # The record is from release 0.1.0, or from a first job that could not write its table.
    return _as_model(record)


def _as_model(record: Json) -> Json:
    parts = {name: record[name] for name in ("request", "stages", "summary")}
    return parts | {"finished": record["updated"]}


def get_job_status(record: Json) -> str:
    """Return the "state" of `record`, or "silent" if the heartbeat of a running job expired."""
    is_silent = record["state"] == "running" and time.time() - record["updated"] > HEARTBEAT_TIMEOUT
    return "silent" if is_silent else record["state"]


def format_local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp))


class JobState:
    """The record of a running job. As a context manager, it owns the store and runs the heartbeat.

    The record's "stages" are those that are valid for its "request". They are inherited from the
    previous job until the request or an earlier stage changes. Its "model" is the last finished
    run, which stays in the store until the final write of a job that completes another.

    Parameters
    ----------
    store : RunStore
    command : str
        Name of the command, such as "label".
    request : dict
        The inputs and settings of the job.
    listener : callable or None
        Receives each progress `Event`.
    """

    def __init__(
        self, store: RunStore, command: str, request: Json, listener: ProgressListener | None
    ) -> None:
        self.store, self.request, self.listener = store, request, listener
        self.record: Json = {"command": command, "state": "running", "now": None, "error": None}
        self.record |= dict.fromkeys(("started", "updated", "progressed"), time.time())
        #: The stages that this job has computed or reused.
        self.stages: dict[str, Json] = {}
        self._log_stage = StageLogger()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._outage: StorageUnreachableError | None = None

    def __enter__(self) -> Self:
        self.store.acquire_ownership(self._merge_previous_record)
        self._collect_garbage()
        threading.Thread(target=self._run_heartbeat, daemon=True).start()
        return self

    def __exit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        if error is not None:
            writer = threading.Thread(target=self._record_failure, args=[error], daemon=True)
            writer.start()
            writer.join(FAILURE_WRITE_TIMEOUT)
            return
        self.store.check_owner()
        is_complete = FINAL_STAGES & self.stages.keys()
        model = _as_model(self.record | {"updated": time.time()}) if is_complete else self.model
        self.write(state="finished", now=None, model=model)
        with suppress(StoreError):  # the job has succeeded, and the next one retries this
            self._collect_garbage()

    @property
    def model(self) -> Json | None:
        return self.record["model"]

    def write(self, **changes: object) -> None:
        """Store the record with `changes`.

        If a concurrent write times out first, raise its error instead of waiting a second time.
        """
        previous_outage = self._outage
        with self._lock:
            self.record |= changes | {"updated": time.time()}
            if self._outage and self._outage is not previous_outage:
                raise self._outage
            try:
                self.store.write_job_record(dict(self.record))
            except StorageUnreachableError as error:
                self._outage = error
                raise

    def record_progress(self) -> None:
        """Record the time of progress. The heartbeat shows only that the process is alive."""
        self.record["progressed"] = time.time()

    def emit_event(self, event: Event) -> None:
        """Record and log `event`, and pass it to the listener."""
        now = {"stage": event.stage, "fraction": float(event.fraction), "note": event.note}
        self.record["now"] = None if event.done else now
        self.record_progress()
        self._log_stage(event)
        if self.listener:
            self.listener(event)

    def confirm_stage(self, stage: str, manifest: Json, reused: bool) -> None:
        """Record that the version of `stage` in `manifest` is valid for the request."""
        entry = {"version": manifest["version"], "seconds": manifest["seconds"], "reused": reused}
        if self.stages.get(stage, {}).get("version") != entry["version"]:
            self.stages[stage] = entry
        recorded_stages = self.record["stages"]
        if recorded_stages.get(stage, {}).get("version") != entry["version"]:
            self._reset_record()
        elif stage not in ("ingest", "labels"):
            self.write(stages=recorded_stages | self.stages)
        note = REUSED if reused else f"{entry['seconds']:.1f} s"
        self.emit_event(Event(stage, 1.0, note, done=True))

    def accept_request(self) -> None:
        """Record the request. Call this after validation, so that invalid inputs change nothing."""
        if self.record["request"] != self.request:
            self._reset_record()

    def _merge_previous_record(self, previous: Json) -> Json:
        self.record |= {"request": previous.get("request"), "stages": previous.get("stages", {})}
        self.record |= {"summary": previous.get("summary"), "model": get_finished_model(previous)}
        return self.record

    def _reset_record(self) -> None:
        self.write(request=self.request, stages=dict(self.stages), summary=None)

    def _collect_garbage(self) -> None:
        stages = self.model["stages"].values() if self.model else ()
        self.store.collect_garbage({stage["version"] for stage in stages})

    def _record_failure(self, error: BaseException) -> None:
        # Only the messages of a DasklrrError are known to contain no secret.
        cause = str(error) if isinstance(error, DasklrrError) else type(error).__name__
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else cause
        state = "failed" if isinstance(error, Exception) else "stopped"
        with suppress(DasklrrError):
            self.write(state=state, error=cause)
        with suppress(DasklrrError):
            self._collect_garbage()
            self.write()  # a full disk may have free space only now

    def _run_heartbeat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(DasklrrError):  # the main thread gets the same error, and reports it
                self.write()


def status(store: Location) -> Json:
    """Describe the latest job of a run store, which may be running on another machine.

    Parameters
    ----------
    store : str or path
        Path or URL of the run store.

    Returns
    -------
    dict
        The job record. "state" is "running", "finished", "failed", "stopped" (interrupted) or
        "silent" (no heartbeat for 60 s, so the process was probably killed). "stalled" is True if
        a running job has made no progress for 60 s. "now" holds the current stage and its
        progress. "model" is the run that `predict`, `report` and `suggest` serve.

    Raises
    ------
    StoreError
        If `store` is not a run store, is unreachable, or has no job record.
    """
    run_store = RunStore(store)
    record = run_store.read_job_record()
    if record is None:
        raise StoreError(f'{run_store.url} has no record of a job; run "dasklrr label"')
    record["state"] = get_job_status(record)
    idle_seconds = record["updated"] - record.setdefault("progressed", record["updated"])
    stalled = record["state"] == "running" and idle_seconds > STALL_SECONDS
    model = get_finished_model(record)
    return {"store": run_store.url, **record, "stalled": stalled, "model": model}
