"""The last finished model is served until another is complete."""

import time
import warnings

import numpy as np
import pytest

from dasklrr import pipeline
from dasklrr.blocks import RowBlocks
from dasklrr.cli.report import write_report
from dasklrr.cli.summaries import render_summary
from dasklrr.errors import DasklrrWarning, InputError, StoreError
from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.pipeline.suggest import suggest
from dasklrr.store import job_state
from dasklrr.store.run_store import RunStore
from dasklrr.workflow import graph
from tests.support.synthetic import write_labels

FIXED = {"representation": "lrr", "rank": 9}
OLD_MODEL_WARNING = "using the model of .*X.npy that was finished at .* has not replaced it"


def run_label(files, **settings):
    return pipeline.label(files.data, files.labels, files.out, files.store, **FIXED | settings)


def read_served_outputs(files):
    """Return what predict and suggest write from the store."""
    new, rows = files.out.with_name("new.csv"), files.out.with_name("rows.csv")
    pipeline.predict(files.data, files.store, new)
    suggest(files.store, 5, rows)
    return new.read_text(), rows.read_text()


@pytest.fixture
def first_outputs(files):
    run_label(files)
    with warnings.catch_warnings(action="error", category=DasklrrWarning):
        return read_served_outputs(files)


def run_different_job(files, tmp_path, progress):
    """Run a job in which data, labels and settings all differ."""
    np.save(tmp_path / "other.npy", files.X[::-1])
    write_labels(tmp_path / "other.csv", (files.y[::-1] + 1) % 3, np.arange(40))
    inputs = tmp_path / "other.npy", tmp_path / "other.csv"
    pipeline.label(*inputs, files.out, files.store, progress=progress, **FIXED | {"rank": 8})


@pytest.mark.parametrize(
    ("stage", "error", "state"),
    [
        ("ingest", KeyboardInterrupt, "stopped"),
        ("graph", MemoryError, "failed"),
        ("propagate", KeyboardInterrupt, "stopped"),
    ],
)
def test_unfinished_rerun_preserves_the_served_model(
    files, first_outputs, tmp_path, stage, error, state
):
    def raise_after_stage(event):
        if event.stage == stage and event.done:
            raise error

    with pytest.raises(error):
        run_different_job(files, tmp_path, raise_after_stage)
    with pytest.warns(DasklrrWarning, match=rf"X\.npy .*\(label: {state}\)"):
        assert read_served_outputs(files) == first_outputs
    with pytest.warns(DasklrrWarning, match=OLD_MODEL_WARNING):
        write_report(files.store, tmp_path / "report.html")
    assert "Labels of X.npy" in (tmp_path / "report.html").read_text()
    assert f"the model of {files.data}" in render_summary("status", pipeline.status(files.store))
    assert all(stage["reused"] for stage in run_label(files)["stages"].values())
    assert len(list(files.store.glob("*/v*"))) == 7  # six stages and the job's record


def test_served_model_is_replaced_atomically_when_the_job_finishes(
    files, first_outputs, tmp_path, request
):
    files.store = request.getfixturevalue("s3") + "/run.zarr"
    run_label(files)
    outputs_during_job = []

    def record_outputs(event):
        if event.done:
            with pytest.warns(DasklrrWarning, match=r"\(label: running\)"):
                outputs_during_job.append(read_served_outputs(files))

    run_different_job(files, tmp_path, record_outputs)
    assert outputs_during_job == [first_outputs] * 7
    with warnings.catch_warnings(action="error", category=DasklrrWarning):
        assert read_served_outputs(files)[0] != first_outputs[0]
    assert len((RunStore(files.store).root / "propagate").list_names()) == 2


def test_stage_commands_preserve_the_model_until_propagation(files, first_outputs):
    pipeline.graph(files.store)
    with warnings.catch_warnings(action="error", category=DasklrrWarning):
        assert read_served_outputs(files) == first_outputs
    pipeline.represent(files.store, representation="lrr", rank=3)
    assert "propagate" not in pipeline.status(files.store)["stages"]
    assert pipeline.open_run(files.store).job.config.rank == 3
    with pytest.warns(DasklrrWarning, match=OLD_MODEL_WARNING):
        assert read_served_outputs(files) == first_outputs
    pipeline.propagate(files.store)
    assert read_served_outputs(files) != first_outputs


def test_readers_raise_store_error_without_a_finished_model(files):
    pipeline.ingest(files.data, files.store, files.labels)
    with pytest.raises(StoreError, match="has not finished"):
        read_served_outputs(files)


def test_a_model_finished_during_a_takeover_is_inherited(tmp_path):
    older, newer = RunStore(tmp_path, create=True), RunStore(tmp_path)
    older.acquire_ownership(lambda last: {"model": "first"})

    def copy_record(last):
        older.write_job_record({"model": "second"})
        return last

    newer.acquire_ownership(copy_record)
    assert newer.read_job_record() == {"model": "second"}


def test_default_store_of_another_table_is_not_reused(files, first_outputs, tmp_path):
    np.save(other := tmp_path / "other.npy", files.X[::-1])
    for _ in range(2):
        with pytest.warns(DasklrrWarning, match="another table's model"):
            summary = pipeline.label(other, files.labels, tmp_path / "out.parquet", **FIXED)
        assert summary["store"] == str(tmp_path / "out.parquet.zarr")
    assert read_served_outputs(files) == first_outputs


def test_same_job_with_another_output_format_reuses_the_store(files, first_outputs, tmp_path):
    summary = pipeline.label(files.data, files.labels, tmp_path / "out.parquet", **FIXED)
    assert all(stage["reused"] for stage in summary["stages"].values())


def test_status_reports_a_stall_despite_heartbeats(files, monkeypatch):
    monkeypatch.setattr(job_state, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(job_state, "STALL_SECONDS", 0.05)
    statuses = []

    def wait_for_status(condition):
        while not condition(status := pipeline.status(files.store)):
            assert status["updated"] < status["started"] + 60
            time.sleep(0.01)
        statuses.append(status)

    def run_stalled_stage(*_):
        wait_for_status(
            lambda status: status["stalled"] and (status["now"] or {}).get("stage") == "graph"
        )
        RowBlocks.from_bounds([0, 1]).reduce(len)
        wait_for_status(lambda status: status["progressed"] > statuses[0]["progressed"])
        raise InputError("enough")

    monkeypatch.setattr(graph, "build_graph", run_stalled_stage)
    with pytest.raises(InputError, match="enough"):
        run_label(files)
    assert "alive, but no progress for" in render_summary("status", statuses[0])
    assert not pipeline.status(files.store)["stalled"]


@pytest.mark.parametrize("location", ["disk", "s3"])
@pytest.mark.parametrize("command", ["suggest", "evaluate", "report"])
def test_reader_finishes_on_its_model_while_a_rerun_replaces_it(
    files, tmp_path, request, monkeypatch, command, location
):
    if location == "s3":
        files.store = request.getfixturevalue("s3") + "/run.zarr"
    write_labels(tmp_path / "audit.csv", files.y, np.arange(100, 300))
    read = {
        "suggest": lambda out: suggest(files.store, 5, out),
        "evaluate": lambda out: pipeline.evaluate(files.store, tmp_path / "audit.csv", out=out),
        "report": lambda out: write_report(files.store, out),
    }[command]
    suffix = ".html" if command == "report" else ".csv"
    run_label(files)
    read(expected := tmp_path / f"expected{suffix}")
    load_final_stage = StoredRun.load_final_stage

    def load_after_rerun(run):
        monkeypatch.setattr(StoredRun, "load_final_stage", load_final_stage)
        run_different_job(files, tmp_path, None)
        return load_final_stage(run)

    monkeypatch.setattr(StoredRun, "load_final_stage", load_after_rerun)
    read(actual := tmp_path / f"actual{suffix}")
    assert actual.read_text() == expected.read_text()
    assert pipeline.open_run(files.store).request.data.endswith("other.npy")
    run_different_job(files, tmp_path, None)
    root = RunStore(files.store).root
    assert len((root / "propagate").list_names()) == 2  # the manifest and one version
    assert not [name for name in root.list_names() if name.startswith("reader.")]


def test_reader_without_a_lease_reports_that_the_model_was_replaced(files, tmp_path):
    run_label(files)
    run, lazy_run = pipeline.open_run(files.store), pipeline.open_run(files.store)
    embedding = run.job.representation.fit.embedding
    run_different_job(files, tmp_path, None)
    for read in (embedding.gather, lazy_run.load_final_stage):
        with pytest.raises(StoreError, match=r"a newer job replaced the model in .*out\.zarr wh"):
            read()


def test_expired_lease_is_collected(files, tmp_path, monkeypatch):
    run_label(files)
    monkeypatch.setattr("dasklrr.store.run_store.LEASE_SECONDS", -1)
    with pipeline.open_run(files.store).lease_model():
        run_different_job(files, tmp_path, None)
        assert len(list(files.store.glob("propagate/v*"))) == 1
        assert not list(files.store.glob("reader.*"))
