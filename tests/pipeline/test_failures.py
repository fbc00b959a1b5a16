import errno
import os
import time

import dask
import numpy as np
import pandas as pd
import pytest

from dasklrr import pipeline
from dasklrr.blocks import IterationContext
from dasklrr.errors import StoreError
from dasklrr.store import job_state
from dasklrr.store.job_state import JobState
from dasklrr.store.run_store import RunStore
from dasklrr.store.stage_cache import StoredStageCache
from tests.support.synthetic import make_subspaces, write_labels

FIXED = {"representation": "lrr", "rank": 9, "scaling": "unit", "n_neighbors": 10}


@pytest.fixture
def iterative_solver(monkeypatch):
    """Make a small graph's solve iterate as a large one's does."""
    monkeypatch.setattr("dasklrr.linalg.aggregates.MIN_AGGREGATES", 1)


def run_label(files, **settings):
    return pipeline.label(files.data, files.labels, files.out, **FIXED | settings)


@pytest.fixture
def expected_labels(files, tmp_path):
    pipeline.label(files.data, files.labels, tmp_path / "clean.csv", **FIXED)
    return pd.read_csv(tmp_path / "clean.csv").label.tolist()


@pytest.fixture
def eager_checkpoints():
    with dask.config.set({"dasklrr.checkpoint-interval": 0}):
        yield


def run_until_interrupted(files, stage, note="iteration 4", **settings):
    def on_event(event):
        if event.stage == stage and event.note.startswith(note):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_label(files, progress=on_event, **settings)


def collect_notes(files, stage, **settings):
    events = []
    run_label(files, progress=events.append, **settings)
    return [event.note for event in events if event.stage == stage and event.note]


@pytest.mark.parametrize("stage", ["represent", "propagate"])
@pytest.mark.usefixtures("iterative_solver")
def test_interrupted_solver_resumes_from_its_checkpoint(
    files, expected_labels, eager_checkpoints, stage
):
    run_until_interrupted(files, stage)
    assert pipeline.status(files.store)["state"] == "stopped"
    assert not files.out.exists()
    assert len(list(files.store.glob("checkpoint.*/v*"))) == 1
    notes = collect_notes(files, stage)
    assert notes[0] == "resuming from a checkpoint"
    assert notes[1].startswith("iteration 4")
    assert pd.read_csv(files.out).label.tolist() == expected_labels
    assert not list(files.store.glob("checkpoint.*"))


def test_local_checkpoint_resumes_on_a_cluster(files, eager_checkpoints, request, tmp_path):
    pipeline.ingest(files.data, tmp_path / "clean.zarr")
    expected = pipeline.represent(tmp_path / "clean.zarr", **FIXED)
    run_until_interrupted(files, "represent")
    request.getfixturevalue("client")
    events = []
    summary = pipeline.represent(files.store, progress=events.append)
    assert "resuming from a checkpoint" in [event.note for event in events]
    assert summary["solver"]["n_iter"] == expected["solver"]["n_iter"]
    assert summary["objective"] == pytest.approx(expected["objective"], rel=1e-5)


def test_propagation_resumes_with_a_different_shard_count(files, eager_checkpoints):
    X, y = make_subspaces(4200, 12, n_classes=3, dimension=3, noise=0.3)
    np.save(files.data, X)
    write_labels(files.labels, y, np.arange(60))
    settings = {"propagation": "lgc", "alpha": 0.8}
    with dask.config.set(num_workers=2):
        run_until_interrupted(files, "propagate", **settings)
    with dask.config.set(num_workers=1):
        summary = run_label(files, progress=(events := []).append, **settings)
    assert "resuming from a checkpoint" in [event.note for event in events]
    assert not summary["repaired"]
    assert summary["propagation"]["converged"]


def test_checkpoint_is_ignored_when_settings_change(files, eager_checkpoints):
    run_until_interrupted(files, "represent", rank=5)
    assert collect_notes(files, "represent")[0].startswith("iteration 1")


def test_corrupt_checkpoint_is_discarded(files, expected_labels, eager_checkpoints):
    run_until_interrupted(files, "represent")
    next(files.store.glob("checkpoint.*/v*/state/block.0")).write_bytes(b"damaged")
    assert run_label(files)["repaired"]
    assert pd.read_csv(files.out).label.tolist() == expected_labels


@pytest.fixture
def run_stage(tmp_path, eager_checkpoints):
    """Return a function that runs a computation as a stage of one store."""

    def run_stage(compute):
        with JobState(RunStore(tmp_path, create=True), "test", {}, None) as state:
            cache = StoredStageCache(state)
            return cache.run_with_repair(
                lambda: cache.load_or_compute("stage", {}, lambda directory: compute())
            )

    return run_stage


def test_inner_loop_resumes_only_in_the_same_outer_iteration(run_stage):
    def run_rounds(last_round):
        outer, resumed = IterationContext("outer"), []
        for number in range((outer.load_checkpoint() or {"round": 0})["round"], 4):
            inner = IterationContext("inner")
            resumed.append(inner.load_checkpoint())
            inner.save_checkpoint({"round": number})
            if number == last_round:
                raise KeyboardInterrupt
            outer.save_checkpoint({"round": number + 1})
        return resumed

    with pytest.raises(KeyboardInterrupt):
        run_stage(lambda: run_rounds(last_round=2))
    assert run_stage(lambda: run_rounds(last_round=None)) == [{"round": 2}, None]


@pytest.mark.parametrize(
    "settings",
    [
        {"representation": "sslrr"},
        {"representation": "lrr", "solver": "ladmap", "tol": 0.2},
        {"representation": "nnlrs", "tol": 0.2},
        {"representation": "lrr", "joint": 2, "propagation": "lgc", "alpha": 0.8},
    ],
    ids=["sslrr", "ladmap", "admm", "joint"],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.usefixtures("iterative_solver")
def test_each_solver_resumes_to_the_same_labels(files, tmp_path, eager_checkpoints, settings):
    def run_label(out, progress=None):
        return pipeline.label(
            files.data, files.labels, out, progress=progress, max_iter=12, **settings
        )

    def stop_after_checkpoint(event):
        if list(files.store.glob(pattern)) and event.note.startswith("iteration"):
            raise KeyboardInterrupt

    pattern = "checkpoint.propagate.neighbours-1" if "joint" in settings else "checkpoint.*"
    with dask.config.set({"dasklrr.checkpoint-interval": "1h"}):
        run_label(tmp_path / "clean.csv")
    with pytest.raises(KeyboardInterrupt):
        run_label(files.out, stop_after_checkpoint)
    assert not run_label(files.out, (events := []).append)["repaired"]
    assert "resuming from a checkpoint" in [event.note for event in events]
    assert pd.read_csv(files.out).label.equals(pd.read_csv(tmp_path / "clean.csv").label)


def test_memory_error_in_a_resumed_stage_keeps_its_checkpoints(run_stage):
    def save_checkpoint_and_raise(error):
        loop = IterationContext("loop")
        loop.save_checkpoint(loop.load_checkpoint() or {"iteration": 7})
        raise error

    for error in (KeyboardInterrupt, MemoryError):
        with pytest.raises(error):
            run_stage(lambda error=error: save_checkpoint_and_raise(error))
    assert run_stage(lambda: IterationContext("loop").load_checkpoint()) == {"iteration": 7}


def test_incompatible_checkpoint_is_discarded(run_stage):
    def save_checkpoint_and_interrupt():
        IterationContext("loop").save_checkpoint({"x": np.ones(2)})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_stage(save_checkpoint_and_interrupt)
    assert (
        run_stage(
            lambda: (
                (IterationContext("loop").load_checkpoint() or {"x": np.ones(3)})["x"] @ np.ones(3)
            )
        )
        == 3
    )


@pytest.mark.parametrize(
    ("pattern", "next_stage"),
    [
        ("ingest/v*/X/c.0.0", "represent"),
        ("labels/v*/codes/c.0", None),
        ("represent/v*/fit.embedding/c.0.0", "graph"),
        ("graph/v*/weights/c.0.0", "propagate"),
        ("graph/zarr.json", None),
        ("propagate/v*/probabilities/c.0.0", None),
    ],
)
def test_corrupt_stage_is_recomputed(files, expected_labels, pattern, next_stage):
    run_label(files)
    path = next(files.store.glob(pattern))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)
    if next_stage:
        (files.store / next_stage / "zarr.json").unlink()
    assert not run_label(files)["stages"][pattern.partition("/")[0]]["reused"]
    assert pd.read_csv(files.out).label.tolist() == expected_labels


def test_unrepairable_corruption_raises_store_error(files, tmp_path):
    run_label(files)
    next(files.store.glob("propagate/v*/predictor*/c.*")).unlink()
    with pytest.raises(StoreError, match=r"damaged; delete \S+out.zarr/propagate and run"):
        pipeline.predict(files.data, files.store, tmp_path / "new.csv")
    files.data.unlink()
    next(files.store.glob("ingest/v*/X/c.0.0")).unlink()
    with pytest.raises(StoreError, match="no valid copy"):
        pipeline.represent(files.store, rank=3)


@pytest.mark.parametrize("stage", ["ingest", "represent", "table"])
def test_newer_job_takes_ownership_of_the_store(files, expected_labels, tmp_path, stage):
    newer_summaries = []

    def on_event(event):
        if event.stage == stage and not newer_summaries:
            newer_summaries.append(run_label(files))

    with pytest.raises(StoreError, match="a newer job has taken over"):
        run_label(files, progress=on_event, rank=2)
    assert pd.read_csv(files.out).label.tolist() == expected_labels
    assert pipeline.status(files.store)["summary"] == newer_summaries[0]
    assert all(stage["reused"] for stage in run_label(files)["stages"].values())


def test_full_disk_raises_store_error_and_rerun_resumes(files, expected_labels, monkeypatch):
    def raise_disk_full(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def on_event(event):
        if (event.stage, event.note) == ("graph", "saving"):
            monkeypatch.setattr(os, "replace", raise_disk_full)

    with pytest.raises(StoreError, match="No space left on device"):
        run_label(files, progress=on_event)
    monkeypatch.undo()
    assert not list(files.store.glob("graph/v*"))
    assert run_label(files)["stages"]["represent"]["reused"]
    assert pd.read_csv(files.out).label.tolist() == expected_labels


def test_status_reports_progress_and_heartbeat_expiry(files, monkeypatch):
    monkeypatch.setattr(job_state, "HEARTBEAT_SECONDS", 0.01)
    statuses = []

    def on_event(event):
        if event.stage == "represent" and event.note.startswith("iteration 2,"):
            for _ in range(1000):
                status = pipeline.status(files.store)
                if (status["now"] or {}).get("note") == event.note:
                    break
                time.sleep(0.01)
            monkeypatch.setattr(job_state, "HEARTBEAT_TIMEOUT", -1)
            statuses.extend([status, pipeline.status(files.store)])

    run_label(files, progress=on_event)
    assert [status["state"] for status in statuses] == ["running", "silent"]
    assert statuses[0]["now"]["note"].startswith("iteration 2,")
    assert {"ingest", "labels"} <= statuses[0]["stages"].keys() <= {"ingest", "labels", "choose"}
    assert pipeline.status(files.store)["state"] == "finished"
