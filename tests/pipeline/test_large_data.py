"""The defaults for large data, with the size threshold lowered."""

import numpy as np
import pytest
from pyarrow import csv
from sklearn.datasets import make_blobs

from dasklrr import pipeline
from dasklrr.blocks import as_row_blocks
from dasklrr.labels import Labels
from dasklrr.model_selection import candidates
from dasklrr.model_selection.supervised import select_model_by_labels
from tests.support.synthetic import make_subspaces, write_labels


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "LARGE_VALUES", 1000)
    X, y = make_subspaces(3100, 24, n_classes=4, dimension=3, noise=0.5)
    np.save(tmp_path / "X.npy", X)

    def run_label(rows, classes=y, **settings):
        write_labels(tmp_path / "y.csv", classes, rows)
        paths = (tmp_path / name for name in ("X.npy", "y.csv", "out.csv"))
        summary = pipeline.label(*paths, **settings)
        predicted = csv.read_csv(tmp_path / "out.csv")["label"].to_numpy()
        return summary, np.mean(predicted == classes)

    return run_label, X, y


def test_coefficient_factors_are_recomputed_instead_of_stored(job, tmp_path):
    run_label, X, _ = job
    assert run_label(np.arange(40), rank=12)[1] > 0.9
    stored = {path.name for path in tmp_path.glob("out.zarr/represent/*/*")}
    assert "fit.embedding" in stored
    assert not stored & {"fit.coefficients.left", "fit.coefficients.right"}
    representation = pipeline.open_run(tmp_path / "out.zarr").job.representation.attach_rows(
        as_row_blocks(X)
    )
    T, U = (factor.gather() for factor in representation.fit.coefficients.get_factors())
    F = representation.features(X)
    errors = np.linalg.norm(F - T @ (U.T @ F), axis=1)
    np.testing.assert_allclose(errors, representation.fit.errors.gather(), atol=5e-3)


def test_n_components_grows_with_the_number_of_classes(monkeypatch):
    monkeypatch.setattr(candidates, "LARGE_VALUES", 1000)
    X, y = make_blobs(600, 200, centers=40, random_state=0)
    rows, user_params = np.arange(200), {"scaling": "robust-unit"}
    few = select_model_by_labels(
        as_row_blocks(X), Labels(rows[:20], y[:20] % 2, 2), user_params
    ).config
    assert few.directions < 100
    many = select_model_by_labels(
        as_row_blocks(X), Labels(rows, y[rows], 40), user_params, few
    ).config
    assert many.directions == 160


def test_graph_is_reused_when_labels_are_added(job):
    run_label, _, _ = job
    first = run_label(np.arange(12))[0]
    second, accuracy = run_label(np.arange(24))
    assert second["stages"]["graph"]["reused"]
    assert second["choice"]["chosen"] == first["choice"]["chosen"]
    assert "the last round's" in second["choice"]["reason"]
    assert accuracy > 0.9
