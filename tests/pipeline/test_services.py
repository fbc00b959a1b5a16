"""Against real MinIO, `dask scheduler` and `dask worker` processes."""

import os
import shutil
import time

import dask
import distributed.client
import pytest
from distributed import Client

from dasklrr import pipeline
from dasklrr.errors import ClusterError, StoreError
from dasklrr.io import location
from dasklrr.store.run_store import RunStore
from tests.support.faults import (
    CORRUPTION_KINDS,
    FAULT_KINDS,
    MIN_AGREEMENT,
    N_WORKERS,
    STAGES,
    Fault,
    FaultExperiment,
    LabelJob,
    plan_faults,
)
from tests.support.servers import start_deployment


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    with start_deployment(tmp_path_factory.mktemp("deployment"), N_WORKERS) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def experiment(deployment):
    return FaultExperiment(deployment)


def test_fault_plan_covers_every_kind_in_every_stage():
    cases = {fault[:2] for fault in plan_faults(70, 0)}
    assert cases >= {(kind, stage) for kind in FAULT_KINDS for stage in STAGES[1:]}
    assert cases >= {(kind, "ingest") for kind in FAULT_KINDS if kind not in CORRUPTION_KINDS}


def test_s3_store_is_readable_from_another_process(experiment, deployment):
    store = f"{experiment.baseline}.zarr"
    assert pipeline.status(store)["summary"]["out"] == f"{experiment.baseline}.csv"
    summary = pipeline.predict(
        f"{deployment.bucket}/X.npy", store, f"{deployment.bucket}/new.parquet"
    )
    assert summary["n_rows"] == len(experiment.expected)


def test_credentials_are_absent_from_tasks_logs_and_store(experiment, deployment, monkeypatch):
    written, serialize = [], distributed.client.serialize

    def record_frames(*args, **kwargs):
        header, frames = serialize(*args, **kwargs)
        written.extend(map(bytes, frames))
        return header, frames

    monkeypatch.setattr(distributed.client, "serialize", record_frames)
    with Client(deployment.address):
        pipeline.ingest(f"{deployment.bucket}/X.npy", f"{deployment.bucket}/secret.zarr")
    assert any(b"s3://runs/secret.zarr" in frame for frame in written)
    written += [path.read_bytes() for path in deployment.directory.glob("*.log")]
    for file in location.list_files(f"{experiment.baseline}.zarr"):
        with location.open_file(file.url) as content:
            written.append(content.read())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert not any(os.environ[name].encode() in content for content in written)


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (Fault("worker", "represent", 0.5, 0), "continued"),
        (Fault("scheduler", "propagate", 0.3, 0), "resumed"),
        (Fault("flipped", "graph", 0.0, 0), "repaired"),
        (Fault("failed rerun", "graph", 0.0, 1), "resumed"),
    ],
    ids=["worker", "scheduler", "driver and chunk", "failed rerun"],
)
def test_job_recovers_from_injected_fault(experiment, fault, outcome):
    result = experiment.run_trial(fault)
    assert result["outcome"] == outcome
    assert result["agreement"] >= MIN_AGREEMENT


@pytest.mark.parametrize(
    ("kind", "message"),
    [("frozen scheduler", "scheduler has not answered for 4 s"), ("frozen storage", "timed out")],
)
def test_frozen_server_causes_one_line_timeout_error(experiment, monkeypatch, kind, message):
    monkeypatch.setattr(experiment, "timeout", 4)
    result = experiment.run_trial(Fault(kind, "represent", 0.3, 0))
    assert message in result["error"]
    assert (result["outcome"], result["agreement"] >= MIN_AGREEMENT) == ("resumed", True)


@pytest.mark.parametrize("frozen", ["scheduler", "minio"])
def test_sigterm_interrupts_job_blocked_on_frozen_server(experiment, deployment, frozen):
    deployment.start()
    job = LabelJob(deployment, f"{deployment.bucket}/{frozen}", experiment.data_url, timeout=86_400)
    job.wait_for_stage("ingest")
    with getattr(deployment, frozen).freeze_process():
        time.sleep(0.5)  # until the job blocks
        job.process.terminate()
        job.wait_for_summary()
    assert job.process.returncode == 130
    assert job.stderr_lines[-1].startswith("error: interrupted")


def test_s3_outage_raises_store_error_and_job_resumes(deployment, files):
    def kill_minio_when_saving(event):
        if (event.stage, event.note) == ("graph", "saving"):
            deployment.minio.kill()

    job = files.data, files.labels, files.out, f"{deployment.bucket}/outage.zarr"
    short_timeout = dask.config.set({"dasklrr.patience": 4})
    with short_timeout, pytest.raises(StoreError, match="could not be reached"):
        pipeline.label(*job, representation="neighbors", progress=kill_minio_when_saving)
    deployment.start()
    assert pipeline.label(*job, representation="neighbors")["stages"]["represent"]["reused"]


def pause_worker(dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False
    dask_worker.status = distributed.Status.paused


@pytest.mark.parametrize(("n_workers", "message"), [(0, "no workers"), (1, "paused")])
def test_absent_or_paused_workers_raise_cluster_error(files, monkeypatch, n_workers, message):
    monkeypatch.setattr("dasklrr.blocks.connection.POLL_SECONDS", 0.05)
    ports = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "processes": False, **ports}
    with distributed.LocalCluster(n_workers=n_workers, **options) as cluster, Client(cluster) as c:
        c.run(pause_worker)
        with dask.config.set({"dasklrr.patience": 2}), pytest.raises(ClusterError, match=message):
            pipeline.label(files.data, files.labels, files.out)
    assert message in pipeline.status(files.store)["error"]


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux")
@pytest.mark.parametrize("worker", range(3))
def test_store_visibility_is_verified_on_every_worker(
    deployment, files, tmp_path, monkeypatch, worker
):
    """The store's path resolves per process, and to a different store on one worker."""
    RunStore(tmp_path / "elsewhere/run.zarr", create=True)
    monkeypatch.chdir(tmp_path)
    deployment.start()
    with Client(deployment.address) as client:
        address = sorted(client.nthreads())[worker]
        client.run(os.chdir, tmp_path)
        client.run(os.chdir, tmp_path / "elsewhere", workers=[address])
        with pytest.raises(ClusterError, match=f"1 of 3 workers, such as {address}, do not see"):
            pipeline.label(files.data, files.labels, files.out, "/proc/self/cwd/run.zarr")
