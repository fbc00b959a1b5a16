"""Stores written by each release (see archives/make.py) open whole."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dasklrr import pipeline
from dasklrr.cli.report import write_report
from dasklrr.errors import DasklrrWarning
from dasklrr.pipeline.suggest import suggest
from dasklrr.store.migrations import SCHEMA
from dasklrr.workflow.stages import REVISIONS

LABELLINGS = ["default", "lrr", "kernel", "sparse", "constrained"]
RUNS = {
    "0.1.0": [*LABELLINGS, "clusters"],
    "0.2.0": [*LABELLINGS, "large", "projected", "batch", "graph", "clusters", "auto_clusters"],
}
ALL_RUNS = [(release, name) for release, names in RUNS.items() for name in names]
LABELLING_RUNS = [(release, name) for release, name in ALL_RUNS if "clusters" not in name]
all_releases = pytest.mark.parametrize("release", RUNS)


@pytest.fixture
def old(release, tmp_path):
    with tarfile.open(Path(__file__).with_name("archives") / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same_table(actual_path, expected_path):
    expected, actual = pd.read_csv(expected_path), pd.read_csv(actual_path)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=2e-3)


def rerun_job(directory, name):
    """Repeat the stored request of the run `name`, and write its table to again.csv."""
    store, out = directory / f"{name}.zarr", directory / "again.csv"
    request = pipeline.open_run(store).request
    data = directory / Path(request.data).name
    if request.n_clusters:
        return pipeline.cluster(data, request.n_clusters, out, store)
    settings = request.settings | {"batch": request.batch}
    settings["graph"] = request.graph and directory / Path(request.graph).name
    return pipeline.label(data, directory / "labels.csv", out, store, **settings)


@all_releases
def test_archives_cover_stored_types_and_hold_only_known_tags(old):
    manifests = "".join(path.read_text() for path in old.glob("*.zarr/*/zarr.json"))
    tags = set(re.findall(r'"\$": "([A-Z][\w.]*)"', manifests))
    expected = {"Metric", "Regression", "Nystrom", "Factors", "Sparse", "Labels"}
    assert expected <= {tag.partition(".")[0] for tag in tags}
    assert tags <= {*SCHEMA.types, *SCHEMA.migrations}
    assert not SCHEMA.types.keys() & SCHEMA.migrations.keys()


@pytest.mark.parametrize(("release", "name"), [run for run in ALL_RUNS if "batch" not in run])
def test_predict_reproduces_the_stored_predictions(old, name):
    query = old / ("new_counts.npz" if name == "projected" else "new.npy")
    pipeline.predict(query, old / f"{name}.zarr", old / "actual.csv")
    assert_same_table(old / "actual.csv", old / f"{name}.predicted.csv")


@pytest.mark.parametrize(("release", "name"), ALL_RUNS)
def test_report_and_open_run_read_the_stored_model(old, name):
    write_report(old / f"{name}.zarr", old / "report.html")
    run = pipeline.open_run(old / f"{name}.zarr")
    assert f"of {Path(run.request.data).name}" in (old / "report.html").read_text("utf-8")
    assert len(run.job.representation.fit.embedding.gather()) == 260


@all_releases
def test_migrated_clustering_scores_the_novelty_of_new_rows(old):
    predictor = pipeline.open_run(old / "clusters.zarr").load_final_stage().predictor
    X = np.load(old / "new.npy")
    noise = 3 * X.std() * np.random.default_rng(0).normal(size=(200, X.shape[1]))
    _, is_flagged, novelty = predictor(noise)
    assert is_flagged.mean() > 0.9
    assert (novelty[is_flagged] > 0).all()
    assert predictor(X)[1].mean() < 0.1


@pytest.mark.parametrize(("release", "name"), LABELLING_RUNS)
def test_suggest_returns_unlabelled_rows_with_their_stored_predictions(old, name):
    suggest(old / f"{name}.zarr", 5, old / "actual.csv")
    suggestions = pd.read_csv(old / "actual.csv")
    stored = pd.read_csv(old / f"{name}.csv").loc[suggestions.id]
    assert stored.status.tolist() == ["inferred"] * 5
    assert suggestions.guess.tolist() == stored.label.tolist()


@pytest.mark.filterwarnings("ignore:.*is not symmetric")
@pytest.mark.parametrize(("release", "name"), ALL_RUNS)
def test_rerun_on_an_old_store_labels_every_row(old, name):
    rerun_job(old, name)
    assert len(pd.read_csv(old / "again.csv").label.dropna()) == 260
    assert pipeline.open_run(old / f"{name}.zarr").summary["out"] == str(old / "again.csv")


@all_releases
def test_an_old_model_outlives_an_interrupted_rerun(old):
    def raise_interrupt(event):
        if event.stage == "table":
            raise KeyboardInterrupt

    store = old / "default.zarr"
    with pytest.raises(KeyboardInterrupt):
        pipeline.label(
            old / "X.npy",
            old / "labels.csv",
            old / "a.csv",
            store,
            rank=3,
            progress=raise_interrupt,
        )
    with pytest.warns(DasklrrWarning, match="the model of /data/X.npy"):
        pipeline.predict(old / "new.npy", store, old / "actual.csv")
    assert_same_table(old / "actual.csv", old / "default.predicted.csv")


@pytest.mark.parametrize(
    ("method", "recomputed"),
    [
        (None, set()),
        ("choose", {"choose", "propagate"}),
        ("represent", {"represent", "graph", "propagate"}),
        ("propagate", {"propagate"}),
        ("cluster", set()),
    ],
)
def test_a_revised_method_is_computed_again_and_still_read(files, monkeypatch, method, recomputed):
    job = files.data, files.labels, files.out
    pipeline.label(*job, representation="neighbors")
    if method:
        monkeypatch.setitem(REVISIONS, method, REVISIONS[method] + 1)
    assert pipeline.predict(files.data, files.store, files.out.with_name("new.csv"))["n_rows"]
    stages = pipeline.label(*job, representation="neighbors")["stages"]
    assert {name for name, stage in stages.items() if not stage["reused"]} == recomputed


@all_releases
def test_an_old_model_is_evaluated_and_compared_with_the_next_round(old, release):
    stored = pd.read_csv(old / "default.csv")
    stored.loc[stored.status == "inferred", ["id", "label"]].to_csv(old / "gold.csv", index=False)
    result = pipeline.evaluate(old / "default.zarr", old / "gold.csv", out=old / "actual.csv")
    assert (result["accuracy"], result["coverage"]) == (1, 1)
    actual = pd.read_csv(old / "actual.csv")
    assert (actual.label.equals(stored.label), actual.accepted.all()) == (True, True)
    assert actual.unfamiliar.isna().all() == (release == "0.1.0")  # it did not measure novelty
    changes = rerun_job(old, "default")["changes"]
    moved = pd.read_csv(old / "again.csv").label != stored.label
    assert (changes["n_new_labels"], changes["n_changed_rows"]) == (0, moved.sum())
