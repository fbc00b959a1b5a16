"""Fault injection into `dasklrr label` jobs on a `LocalDeployment`."""

import csv
import json
import os
import secrets
import subprocess
import threading
import time
import warnings
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

import numpy as np

from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.pipeline import predict, status
from tests.support.commands import DASKLRR
from tests.support.servers import LocalDeployment, wait_until
from tests.support.synthetic import make_subspaces

STAGES = ("ingest", "choose", "represent", "graph", "propagate", "table")
CORRUPTION_KINDS = ("deleted", "flipped")
FAULT_KINDS = (
    *("worker", "driver", "scheduler", "minio"),
    *("frozen worker", "frozen scheduler", "frozen storage", "throttled storage"),
    *("input replaced", "failed rerun", *CORRUPTION_KINDS),
)
# Key fragments of the chunks that a job killed in each stage reads when it resumes.
REQUIRED_CHUNKS = {
    "choose": ("/X/c.",),
    "represent": ("/X/c.", "/block."),
    "graph": ("/fit.embedding/c.",),
    "propagate": ("/targets/c.", "/weights/c.", "/block."),
    "table": ("/probabilities/c.", "/outliers/c."),
}
MIN_AGREEMENT = 0.999
N_WORKERS = 3
# Timeouts of seconds instead of minutes. S3 requests are retried for a quarter of TIMEOUT.
TIMEOUT = 16
THROTTLED_SECONDS = 2


class Fault(NamedTuple):
    """A fault, injected after `delay_fraction` of the stage's time in the baseline run."""

    kind: str
    stage: str
    delay_fraction: float
    seed: int


def plan_faults(count: int, seed: int) -> list[Fault]:
    """Return `count` faults, in shuffled rounds of every kind in every stage."""
    rng, faults = np.random.default_rng(seed), []
    cases = [
        (k, s)
        for k, s in product(FAULT_KINDS, STAGES)
        if s in REQUIRED_CHUNKS or k not in CORRUPTION_KINDS
    ]
    while len(faults) < count:
        for i in rng.permutation(len(cases)):
            faults.append(Fault(*cases[i], rng.uniform(0, 0.8), int(rng.integers(2**31))))
    return faults[:count]


class LabelJob:
    """One `dasklrr label` process, and the stages that it has completed."""

    def __init__(
        self, deployment: LocalDeployment, name: str, data_url: str, timeout: float
    ) -> None:
        self.out, self.store, self.data_url = f"{name}.csv", f"{name}.zarr", data_url
        settings = {"CHECKPOINT_INTERVAL": "0.1s", "PATIENCE": str(timeout)}
        argv = [*DASKLRR, "label", data_url, "--labels", f"{deployment.bucket}/y.csv"]
        argv += ["--out", self.out, "--representation", "lrr", "--rank", "20", "--json"]
        argv += ["--propagation", "lgc", "--alpha", "0.8", "--tol", "0.01"]  # few iterations
        self._previous_versions = set((StorageDirectory(self.store) / "ingest").list_names())
        self.process = subprocess.Popen(
            [*argv, "--scheduler", deployment.address],
            env=os.environ | {f"DASK_DASKLRR__{key}": value for key, value in settings.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stderr_lines: list[str] = []
        self.completed_stages: set[str] = set()
        self._reader = threading.Thread(target=self._read_stderr)
        self._reader.start()

    def _read_stderr(self) -> None:
        for line in self.process.stderr:
            self.stderr_lines.append(line.rstrip())
            if line.endswith((" s\n", "reused\n")):
                self.completed_stages.add(line.partition(":")[0])

    @property
    def stage(self) -> str | None:
        return next((stage for stage in STAGES if stage not in self.completed_stages), None)

    def wait_for_stage(self, stage: str) -> None:
        if stage == "ingest":
            wait_until(self._is_ingesting, "the job to begin")
        earlier_stages = set(STAGES[: STAGES.index(stage)]) | (
            {"labels"} if stage != "ingest" else set()
        )
        while self.process.poll() is None and not earlier_stages <= self.completed_stages:
            time.sleep(0.005)

    def _is_ingesting(self) -> bool:
        versions = (
            set((StorageDirectory(self.store) / "ingest").list_names()) - self._previous_versions
        )
        return bool(versions or self.completed_stages)

    def wait_for_summary(self) -> dict | None:
        """Return the summary, or None after a kill or a one-line error."""
        try:
            code = self.process.wait(150)
        finally:
            self.process.kill()
            self._reader.join()
        with self.process:
            output = self.process.stdout.read()
        unexpected_lines = [
            line for line in self.stderr_lines if not line.partition(": ")[0].isidentifier()
        ]
        if unexpected_lines or (code > 0 and not self.stderr_lines[-1].startswith("error: ")):
            raise AssertionError("\n".join(["unexpected output on stderr:", *self.stderr_lines]))
        return json.loads(output) if code == 0 else None


def read_labels(url: str) -> np.ndarray:
    with location.open_file(url) as file:
        return np.array([row[1] for row in csv.reader(file.read().decode().splitlines())][1:])


def write_array(url: str, X: np.ndarray) -> str:
    with location.open_atomic_writer(url) as file:
        np.save(file, X)
    return url


class FaultExperiment:
    """Fault trials against a baseline run, which is made unless `deployment` already has it."""

    def __init__(self, deployment: LocalDeployment, timeout: float = TIMEOUT) -> None:
        self.deployment, self.timeout = deployment, timeout
        self.baseline, self.data_url = f"{deployment.bucket}/baseline", f"{deployment.bucket}/X.npy"
        self.X, y = make_subspaces(4096, 32, n_classes=4, noise=0.5)
        if not location.list_files(f"{self.baseline}.csv"):
            write_array(self.data_url, self.X)
            labelled = np.unique(y, return_index=True)[1]  # one label per class: one solve
            table = np.c_[labelled, y[labelled]]
            with location.open_atomic_writer(f"{deployment.bucket}/y.csv") as file:
                np.savetxt(file, table, "%d", ",", header="id,label", comments="")
            job = LabelJob(deployment, self.baseline, self.data_url, TIMEOUT)
            assert job.wait_for_summary(), job.stderr_lines
        self.expected = read_labels(f"{self.baseline}.csv")
        assert np.mean(self.expected == y.astype(str)) > 0.9
        stages = status(f"{self.baseline}.zarr")["stages"]
        self.stage_seconds = {"table": 0.0} | {name: stages[name]["seconds"] for name in stages}

    def run_trial(self, fault: Fault) -> dict:
        """Inject `fault` into a new job; return the outcome and the agreement with the baseline."""
        self.deployment.start()
        job = self._start_job_in_stage(fault)
        with ExitStack() as cleanup:
            self._inject_fault(fault, job, cleanup)
            summary, outcome = job.wait_for_summary(), "continued"
        error = job.stderr_lines[-1] if job.process.returncode > 0 else None
        if fault.kind in CORRUPTION_KINDS:
            self._corrupt_chunk(fault, job)
        if fault.kind == "failed rerun":
            if status(job.store)["state"] == "finished":  # the fault came too late
                return self.run_trial(fault)
            assert np.array_equal(
                self._predict_labels(job.store), self._predict_labels(f"{self.baseline}.zarr")
            )
        elif summary is None and location.list_files(job.out):
            assert np.mean(read_labels(job.out) == self.expected) >= MIN_AGREEMENT
        if summary is None:
            self.deployment.start()
            job = LabelJob(self.deployment, job.out.removesuffix(".csv"), self.data_url, TIMEOUT)
            summary = job.wait_for_summary()
            assert summary, job.stderr_lines
            outcome = "repaired" if summary["repaired"] else "resumed"
        agreement = float(np.mean(read_labels(job.out) == self.expected))
        return {**fault._asdict(), "outcome": outcome, "agreement": agreement, "error": error}

    def _predict_labels(self, store: str) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            summary = predict(self.data_url, store, f"{self.deployment.bucket}/new.csv")
        return read_labels(summary["out"])

    def _start_job(self, fault: Fault) -> LabelJob:
        """Start a job in a new store. A rerun gets other data and the whole baseline store."""
        name, data_url = f"{self.deployment.bucket}/{secrets.token_hex(4)}", self.data_url
        is_rerun = fault.kind == "failed rerun"
        copied_prefixes = [*STAGES[: STAGES.index(fault.stage)], "zarr.json"]
        for file in location.list_files(f"{self.baseline}.zarr"):
            prefix = file.url.removeprefix(f"{self.baseline}.zarr/").partition("/")[0]
            if is_rerun or prefix in copied_prefixes:
                bucket, key = location.get_bucket(file.url)
                bucket.copy(key, location.get_bucket(file.url.replace(self.baseline, name))[1])
        if is_rerun or fault.kind == "input replaced":
            data_url = write_array(f"{name}.npy", self.X[::-1] if is_rerun else self.X)
        return LabelJob(self.deployment, name, data_url, self.timeout)

    def _start_job_in_stage(self, fault: Fault) -> LabelJob:
        """Start a job and wait for the fault's delay; retry if its stage has completed by then."""
        for delay_fraction in (fault.delay_fraction, 0, 0, 0, 0):
            job = self._start_job(fault)
            job.wait_for_stage(fault.stage)
            time.sleep(delay_fraction * self.stage_seconds[fault.stage])
            if job.stage == fault.stage:
                return job
            job.process.kill()
            job.wait_for_summary()
            self.stage_seconds[fault.stage] /= 2
        raise AssertionError(f"stage {fault.stage} completed before the fault in every attempt")

    def _inject_fault(self, fault: Fault, job: LabelJob, cleanup: ExitStack) -> None:
        deployment = self.deployment
        worker = deployment.workers[fault.seed % len(deployment.workers)]
        match fault.kind:
            case "worker" | "minio":
                server = deployment.minio if fault.kind == "minio" else worker
                server.kill()
                server.start()
                server.wait()
            case "frozen worker":
                cleanup.callback(worker.kill)  # the scheduler has removed it by then
                cleanup.enter_context(worker.freeze_process())
            case "scheduler":
                # Workers do not outlive the scheduler.
                for server in (deployment.scheduler, *deployment.workers):
                    server.kill()
            case "frozen scheduler":
                for server in (deployment.scheduler, *deployment.workers):
                    cleanup.callback(server.kill)
                cleanup.enter_context(deployment.scheduler.freeze_process())
            case "frozen storage":
                cleanup.enter_context(deployment.minio.freeze_process())
            case "throttled storage":
                deployment.throttled.set()
                time.sleep(THROTTLED_SECONDS)
                deployment.throttled.clear()
            case "input replaced":
                write_array(job.data_url, self.X[::-1])
            case "failed rerun" if fault.seed % 2:
                job.process.terminate()
            case _:
                job.process.kill()

    def _corrupt_chunk(self, fault: Fault, job: LabelJob) -> None:
        rng = np.random.default_rng(fault.seed)
        urls = [file.url for file in location.list_files(job.store)]
        urls = [url for url in urls if any(part in url for part in REQUIRED_CHUNKS[fault.stage])]
        bucket, key = location.get_bucket(urls[rng.integers(len(urls))])
        if fault.kind == "deleted":
            bucket.delete(key)
        else:
            content = bytearray(bucket.get(key).bytes())
            content[rng.integers(len(content))] ^= 1 << rng.integers(8)
            bucket.put(key, content)
