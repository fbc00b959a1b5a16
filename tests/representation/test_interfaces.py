"""Every model through the estimators and the run store."""

import dask
import numpy as np
import pyarrow.csv
import pytest
from numpy.testing import assert_array_equal

from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation, pipeline
from dasklrr.config import REPRESENTATIONS
from dasklrr.errors import DasklrrWarning

rng = np.random.default_rng(0)
Y = np.tile(np.arange(3), 40)
X = np.einsum("ik,ikd->id", rng.random((120, 3)), rng.normal(size=(3, 3, 30))[Y])
X += 0.01 * rng.normal(size=X.shape)
PARTIAL_Y = np.where(np.arange(90) < 12, Y[:90], -1)
MODEL_NAMES = [
    name for name in REPRESENTATIONS if name not in ("auto", "neighbors", "klrr", "mklrr")
]
CASES = [{"representation": name} for name in MODEL_NAMES] + [
    {"representation": "lrr", "error": "entries", "affinity": "colinkage", "rank": 9},
    {"representation": "sslrr", "solver": "ladmap", "affinity": "absolute", "rank": 9, "tol": 0.05},
    {"representation": "heat", "label_constraint": True},
]


def format_case_id(case):
    return "-".join(map(str, case.values()))


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_model_labels_predicts_and_clusters_subspaces(case):
    model = GraphClassifier(**case).fit(X[:90], PARTIAL_Y)
    assert (model.transduction_ == Y[:90]).mean() > 0.9
    assert (model.predict(X[90:]) == Y[90:]).mean() > 0.9
    clusters = GraphClustering(n_clusters=3, **case).fit(X[:90], PARTIAL_Y).labels_
    assert (clusters == Y[:90]).mean() > 0.9


@pytest.mark.parametrize("case", [{"representation": n} for n in ("ssl1", "nnlrs")] + CASES[-2:])
def test_each_fit_type_round_trips_through_the_store(case, tmp_path):
    data, new, labels = (tmp_path / file for file in ("x.npy", "new.npy", "labels.csv"))
    np.save(data, X[:90])
    np.save(new, X[90:])
    labels.write_text("id,label\n" + "".join(f"{i},{Y[i]}\n" for i in range(12)))
    store, out = str(tmp_path / "run.zarr"), str(tmp_path / "out.csv")
    with dask.config.set({"dasklrr.checkpoint-interval": "50ms"}):
        pipeline.label(str(data), str(labels), out, store, **case)
    pipeline.predict(str(new), store, out := str(tmp_path / "new.csv"))
    assert (pyarrow.csv.read_csv(out)["label"].to_numpy() == Y[90:]).mean() > 0.9
    stored = pipeline.open_run(store).job.representation.fit
    if case["representation"] == "heat":
        assert_array_equal(stored.constraint.codes, Y[:12])
    else:
        C = stored.coefficients.toarray()
        assert np.linalg.norm(C - np.diag(C.diagonal())) > 1


def test_sparse_coding_predicts_better_than_knn_on_close_subspaces():
    rng = np.random.default_rng(1)
    y = np.tile(np.arange(3), 70)
    bases = rng.normal(size=(8, 60)) + 0.3 * rng.normal(size=(3, 8, 60))
    data = np.einsum("ik,ikd->id", rng.normal(size=(210, 8)), bases[y])
    partial_y = np.where(np.arange(150) < 30, y[:150], -1)

    def compute_accuracy(**settings):
        return GraphClassifier(**settings).fit(data[:150], partial_y).score(data[150:], y[150:])

    assert compute_accuracy(representation="l1") > 0.95
    assert compute_accuracy(representation="heat") < 0.8


def test_large_lam_warns_that_coefficients_are_the_identity():
    with pytest.warns(DasklrrWarning, match="represents itself"):
        LowRankRepresentation(lam=1e4).fit(X[:20])
