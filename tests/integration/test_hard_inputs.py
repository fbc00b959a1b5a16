"""Inputs on which label propagation, spectral clustering and Dask's linear algebra often fail."""

import re
import tracemalloc
from dataclasses import fields

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, make_circles
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import KFold, cross_val_score

from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation, pipeline, propagate
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.linalg.svd import compute_randomized_svd
from dasklrr.pipeline.suggest import suggest
from tests.support.synthetic import make_close_subspaces, mask_labels, sample_labelled_indices

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_blobs(count=2, size=50, per_class=4):
    """Return rows, their classes, and the classes with all but `per_class` masked."""
    truth = np.repeat(np.arange(count), size)
    X = 12 * np.eye(5)[truth] + np.random.default_rng(0).normal(size=(len(truth), 5))
    return X, truth, np.where(np.arange(len(truth)) % size < per_class, truth, -1)


def fit(X, y, **settings):
    return GraphClassifier(**settings).fit(X, y)


def label_files(directory, X, labels, ids=None):
    """Label CSV files; return the result table as text."""
    frame = pd.DataFrame(X).add_prefix("f")
    (frame if ids is None else frame.assign(id=ids)).to_csv(directory / "X.csv", index=False)
    (directory / "labels.csv").write_text("id,label\n" + labels)
    pipeline.label(directory / "X.csv", directory / "labels.csv", directory / "out.csv")
    return pd.read_csv(directory / "out.csv", dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def digits():
    X, truth = (part[:600] for part in load_digits(return_X_y=True))
    y = mask_labels(truth, sample_labelled_indices(truth, 3, 0))
    return X, truth, y, fit(X, y)


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_labels_are_scale_invariant(digits, scale):
    X, truth, y, model = digits
    assert np.mean(model.transduction_ == truth) > 0.85
    assert_array_equal(fit(X * scale, y).transduction_, model.transduction_)


def test_text_labels_with_none_nan_and_empty_cells():
    X, truth, y = make_blobs()
    names = np.array(["Big cat", "Zoë"], object)
    text = np.where(y < 0, np.resize(np.array([None, np.nan, ""], object), len(y)), names[y])
    model = fit(X, text)
    assert model.classes_.tolist() == names.tolist()
    assert_array_equal(model.transduction_, names[truth])


@pytest.mark.parametrize("names", [np.arange(1, 11), np.arange(10) ** 2 + 3], ids=["1..10", "gaps"])
def test_labels_are_invariant_to_class_ids(digits, names):
    X, _, y, model = digits
    renamed = fit(X, np.where(y < 0, -1, names[y]))
    assert_array_equal(renamed.transduction_, names[model.transduction_])


@pytest.mark.parametrize("names", [("-1", "+1"), ("NA", "None")])
def test_classes_and_ids_from_a_file_are_kept_as_written(tmp_path, names):
    X, truth, _ = make_blobs()
    ids = [f"{i:03}" for i in range(100)]
    labels = "".join(f"{ids[i]},{names[truth[i]]}\n" for i in (7, 8, 57, 58))
    table = label_files(tmp_path, X, labels, ids)
    assert table.id.tolist() == ids
    assert_array_equal(table.label, np.take(names, truth))
    assert table.id[table.status == "given"].tolist() == ["007", "008", "057", "058"]


def test_text_minus_one_is_never_silently_a_class(tmp_path):
    X, _, y = make_blobs()
    with pytest.raises(InputError, match='"-1"'):
        fit(X, y.astype(str))
    text = np.array(["cat", "dog", "-1"])[y]
    with pytest.raises(InputError, match="--unlabelled=-1"):
        label_files(tmp_path, X, "".join(f"{i},{name}\n" for i, name in enumerate(text)))


def test_far_unlabelled_blob_is_unreached(tmp_path):
    X, truth, y = make_blobs(3)
    X[truth == 2] *= 5
    y[truth == 2] = -1
    with pytest.warns(DasklrrWarning, match="reaches 50 rows"):
        model = fit(X, y)
    assert_array_equal(model.transduction_, np.where(truth == 2, -1, truth))
    assert np.isfinite(model.label_distributions_).all()
    with pytest.warns(DasklrrWarning, match="reaches 50 rows"):
        table = label_files(tmp_path, X, "0,a\n1,a\n50,b\n51,b\n")
    assert_array_equal(table.status == "unreached", truth == 2)
    assert_array_equal(table.label, np.take(["a", "b", ""], truth))


@pytest.mark.parametrize("kind", ["elsewhere", "same direction"])
def test_far_new_row_is_unfamiliar(digits, kind):
    X, _, _, model = digits
    far = 1000 * X[0] if kind == "same direction" else np.random.default_rng(0).normal(0, 1e3, 64)
    new = np.vstack([X[:5], far])
    with pytest.warns(DasklrrWarning, match="unfamiliar"):
        assert_allclose(model.predict_proba(new).sum(axis=1), 1)
    assert model.unfamiliar(new).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("representation", ["neighbors", "lrr"])
def test_duplicates_of_a_row_do_not_change_other_labels(digits, representation):
    X, _, y, _ = digits
    settings = {"representation": representation, "n_neighbors": 10, "scaling": "unit"}
    settings |= {"rank": 20} if representation == "lrr" else {}
    expected = fit(X, y, **settings).transduction_
    model = fit(np.vstack([X, X[[100] * 14]]), np.r_[y, [-1] * 14], **settings)
    assert np.isfinite(model.label_distributions_).all()
    assert set(model.transduction_[600:]) == {expected[100]}
    assert np.mean(model.transduction_[:600] == expected) > 0.98


@pytest.mark.parametrize("representation", ["auto", "lrr"])
@pytest.mark.parametrize("kind", ["zero row", "constant column", "wide", "few rows"])
def test_degenerate_shapes(kind, representation):
    X, truth, y = make_blobs(size=3, per_class=1) if kind == "few rows" else make_blobs()
    if kind == "zero row":
        X[-1] = 0
    elif kind == "constant column":
        X[:, 4] = 7
    elif kind == "wide":
        X = X @ np.random.default_rng(1).normal(size=(5, 400))
    model = fit(X, y, representation=representation)
    assert np.isfinite(model.label_distributions_).all()
    assert np.isfinite(model.outlier_scores_).all()
    assert np.mean(model.transduction_ == truth) > (0.6 if kind == "few rows" else 0.9)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_features_are_located(tmp_path, value):
    X, _, y = make_blobs()
    X[17, 3] = X[60, 1] = value
    with pytest.raises(InputError, match=r"17.*3.*60"):
        fit(X, y)
    with pytest.raises(InputError, match=r"17.*f3.*60"):
        label_files(tmp_path, X, "0,a\n50,b\n")
    assert not pipeline.status(tmp_path / "out.zarr")["stages"]


def test_only_labelled_rows_are_scored():
    X, _, y = make_blobs(per_class=9)
    assert fit(X, y).score(X, y) == 1
    folds = KFold(3, shuffle=True, random_state=0)
    assert cross_val_score(GraphClassifier("neighbors"), X, y, cv=folds).tolist() == [1, 1, 1]


def test_no_labels_one_class_and_one_label():
    X, truth, y = make_blobs()
    with pytest.raises(InputError, match="no row has a label"):
        fit(X, np.full(100, -1))
    with pytest.warns(DasklrrWarning, match="only one class"):
        assert set(fit(X[:50], y[:50]).transduction_) == {0}
    y[51:] = -1
    assert_array_equal(fit(X, y).transduction_, truth)


def test_one_label_per_class_on_many_rows_does_not_collapse():
    truth = np.arange(70_000) % 5
    X = 4 * np.eye(5, 8)[truth] + np.random.default_rng(0).normal(size=(70_000, 8))
    predicted = fit(X, mask_labels(truth, np.arange(5))).transduction_
    assert np.bincount(predicted).max() < 0.35 * len(predicted)
    assert np.mean(predicted == truth) > 0.8


def make_six_node_graph():
    W = np.random.default_rng(0).random((6, 6))
    return W + W.T, np.array([0, -1, -1, 1, -1, -1])


@pytest.mark.parametrize("method", ["lgc", "harmonic", "poisson"])
def test_isolated_node_and_negative_weights(method):
    W, y = make_six_node_graph()
    W[5] = W[:, 5] = 0
    with pytest.warns(DasklrrWarning, match="reaches 1 "):
        result = propagate(sp.csr_array(W), y, method)
    assert (result.labels < 0).tolist() == [False] * 5 + [True]
    assert np.isfinite(result.scores).all()
    W[0, 1] = -0.5
    with pytest.raises(InputError, match="negative"):
        propagate(sp.csr_array(W), y, method)


def test_small_graph_equals_the_dense_formula():
    W, y = make_six_node_graph()
    scores = propagate(sp.csr_array(W), y, "lgc", alpha=0.9).scores
    np.fill_diagonal(W, 0)
    S = W / np.sqrt(np.outer(W.sum(axis=1), W.sum(axis=1)))
    assert_allclose(scores, 0.1 * np.linalg.solve(np.eye(6) - 0.9 * S, y[:, None] == [0, 1]))


def test_partial_svd_of_a_low_rank_matrix():
    rng = np.random.default_rng(0)
    M = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 30))
    values, vectors = compute_randomized_svd(as_row_blocks(M, 64), 5)
    _, expected, Vt = np.linalg.svd(M)
    assert_allclose(values, expected[:5], rtol=1e-5)
    assert_allclose(vectors @ vectors.T, Vt[:5].T @ Vt[:5], atol=1e-5)
    assert_allclose(M @ vectors @ vectors.T, M, atol=1e-4)


def test_memory_follows_the_chunks_of_a_zarr_array(tmp_path):
    rng, limit = np.random.default_rng(0), 128e6
    X = zarr.create_array(
        tmp_path / "X.zarr", shape=(256_000, 500), chunks=(8000, 500), dtype="f4", compressors=None
    )
    basis = rng.standard_normal((4, 500), np.float32)
    for start in range(0, X.shape[0], 8000):
        X[start : start + 8000] = rng.standard_normal((8000, 4), np.float32) @ basis
    assert X.nbytes == 4 * limit
    tracemalloc.start()
    try:
        with dask.config.set({"dasklrr.memory": int(limit)}):
            model = LowRankRepresentation(lam=1.0).fit(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.rank_ == 4
    assert peak < 1.5 * limit


def iter_boundary_settings(n_rows=30):
    for declared in fields(ModelConfig):
        if declared.metadata["kind"] in (int, float):
            for value in (0, 1, n_rows):
                yield declared.name, value


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "value"), list(iter_boundary_settings()))
def test_boundary_setting_works_or_raises_an_error_that_names_it(name, value):
    X, _, y = make_blobs(size=15)
    kernel = {"representation": "mklrr"}
    needs = dict.fromkeys(("bandwidth", "landmarks", "gamma"), kernel) | {
        "degree": kernel | {"kernel": "polynomial"},
        "alpha": {"propagation": "lgc"},
        "beta": {"representation": "glrr"},
        "candidates": {"representation": "spg"},
        "links": {"affinity": "absolute"},
        "threshold": {"affinity": "absolute"},
    }
    settings = {"representation": "lrr", **needs.get(name, {})}
    try:
        model = fit(X, y, **settings, **{"random_state" if name == "seed" else name: value})
    except InputError as error:
        message = str(error)
    else:
        assert np.isfinite(model.label_distributions_).all()
        assert_array_equal(model.transduction_[y >= 0], y[y >= 0])
        return
    assert name in message


def test_cluster_count_at_its_limits():
    X = make_blobs(size=6)[0]
    for count in (1, 12):
        assert len(set(GraphClustering(count).fit(X).labels_)) == count
    for count in (0, 13):
        with pytest.raises(InputError, match="n_clusters"):
            GraphClustering(count).fit(X)


def test_concentric_rings_are_clustered():
    X, truth = make_circles(600, noise=0.05, factor=0.5, random_state=0)
    assert adjusted_rand_score(truth, GraphClustering(2).fit(X).labels_) > 0.99


def test_close_subspaces_are_separated():
    X, truth = make_close_subspaces()
    assert (
        np.mean(
            fit(X, mask_labels(truth, sample_labelled_indices(truth, 5, 0))).transduction_ == truth
        )
        >= 0.99
    )


def test_unknown_repeated_and_conflicting_ids(tmp_path):
    X, truth, _ = make_blobs()
    labels = "0,a\n50,b\n50,b\n777,a\nx,b\n"
    with pytest.warns(DasklrrWarning) as caught:
        table = label_files(tmp_path, X, labels)
    messages = "\n".join(str(warning.message) for warning in caught)
    assert re.search(r"1 of the ids .* are repeated .* '50'", messages)
    assert re.search(r"2 of the 4 ids .* are not in the data .* '777', 'x'", messages)
    assert_array_equal(table.label, np.take(["a", "b"], truth))
    with pytest.raises(InputError, match=r"1 of the ids .* conflicting labels: '0'"):
        label_files(tmp_path, X, "0,a\n50,b\n0,b\n")


@pytest.mark.filterwarnings("ignore:no label reaches")
def test_label_validation_lists_singleton_classes():
    X, truth, y = make_blobs(4, per_class=6)
    y[101:] = -1
    model = fit(X, np.where(y < 0, None, np.take(["ant", "bee", "wasp", "moth"], truth)))
    assert_array_equal(np.isfinite(model.suspect_scores_), (y == 0) | (y == 1))
    assert [value is None for value in model.choice_["per_class"]] == [False, False, True]
    assert any("wasp" in note for note in model.choice_["notes"])


def test_ten_suggestions_are_spread_over_the_classes(digits, tmp_path):
    X, truth, y, model = digits
    label_files(tmp_path, X, "".join(f"{row},{y[row]}\n" for row in np.flatnonzero(y >= 0)))
    suggest(tmp_path / "out.zarr", 10, tmp_path / "next.csv")
    for rows in (model.suggest(10), pd.read_csv(tmp_path / "next.csv").id):
        assert len(set(rows)) == 10
        assert (y[rows] < 0).all()
        assert np.bincount(truth[rows]).max() <= 4
        assert len(set(truth[rows])) >= 5
