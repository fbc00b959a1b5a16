"""Zero vectors among embeddings are missing data; the novelty of new rows in a clustering."""

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import dasklrr
from dasklrr import GraphClassifier, GraphClustering, pipeline
from dasklrr.blocks import as_row_blocks
from dasklrr.blocks.selection import delete_rows, insert_rows
from dasklrr.cli import main
from dasklrr.errors import DasklrrWarning, InputError

RNG = np.random.default_rng(0)
TRUTH = np.arange(600) % 3
EMBEDDINGS = (1 + 0.6 * RNG.normal(size=(3, 48))[TRUTH] + RNG.normal(size=(600, 48))).astype("f4")
Y = np.where(np.arange(600) < 15, TRUTH, -1)
IS_ZERO = np.arange(600) // 200 == 1
X = EMBEDDINGS * ~IS_ZERO[:, None]


@pytest.mark.parametrize("indices", [[0], [9], [3, 4, 5], [0, 1, 2, 3, 9], [2, 6, 7, 8, 9]])
def test_inserting_rows_inverts_deleting_them(indices):
    values, indices = np.arange(20).reshape(10, 2), np.array(indices)
    rows = as_row_blocks(values, 3)
    remaining = delete_rows(rows, indices)
    assert_array_equal(remaining.take(range(len(remaining))), np.delete(values, indices, axis=0))
    restored = insert_rows(remaining, indices, -1, rows.bounds).gather()
    assert_array_equal(restored, np.where(np.isin(range(10), indices)[:, None], -1, values))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"representation": "neighbors", "scaling": "none"},
        {"representation": "neighbors", "scaling": "standard"},
        {"representation": "lrr", "rank": 8},
        {"representation": "lrr", "rank": 8, "affinity": "absolute"},
        {"representation": "klrr", "rank": 8, "scaling": "robust"},
    ],
    ids=str,
)
def test_zero_vectors_are_flagged_and_do_not_affect_the_other_rows(settings):
    expected = GraphClassifier(**settings).fit(X[~IS_ZERO], Y[~IS_ZERO])
    with pytest.warns(DasklrrWarning, match="200 of the rows of X are zero vectors"):
        model = GraphClassifier(**settings).fit(X, Y)
    assert model.unfamiliar_[IS_ZERO].all()
    assert (set(model.transduction_[IS_ZERO]), set(model.confidence_[IS_ZERO])) == ({-1}, {0})
    assert np.mean(model.transduction_[~IS_ZERO] == expected.transduction_) > 0.97
    assert_allclose(model.choice_["estimate"], expected.choice_["estimate"], atol=0.02)
    assert not IS_ZERO[model.suggest(30)].any()
    with pytest.warns(DasklrrWarning, match="unfamiliar"):
        assert expected.predict(X[199:201]).tolist() == [expected.predict(X[199:200])[0], -1]


def test_zero_vectors_stay_missing_after_batch_correction():
    with pytest.warns(DasklrrWarning, match="200 of the rows of X are zero vectors"):
        model = GraphClassifier().fit(X, Y, batch=np.arange(600) % 2)
    assert_array_equal(model.transduction_ < 0, IS_ZERO)
    assert np.mean(model.transduction_[~IS_ZERO] == TRUTH[~IS_ZERO]) > 0.95


def test_the_first_suggestions_exclude_zero_vectors():
    assert not IS_ZERO[dasklrr.suggest(X, 20)].any()


@pytest.mark.parametrize("label", [0, 3])
def test_a_labelled_zero_vector_keeps_its_label_and_does_not_propagate_it(label):
    y = Y.copy()
    y[200] = label
    with pytest.warns(DasklrrWarning):
        model, clustering = GraphClassifier().fit(X, y), GraphClustering(4).fit(X, y)
    assert model.transduction_[200:202].tolist() == clustering.labels_[200:202].tolist()
    assert model.transduction_[200:202].tolist() == [label, -1]
    assert np.mean(model.transduction_[~IS_ZERO] == TRUTH[~IS_ZERO]) > 0.95


def test_labels_on_zero_vectors_alone_raise_an_error():
    with pytest.raises(InputError, match="every labelled row is a zero vector"):
        GraphClassifier("neighbors").fit(X, np.roll(Y, 200))


@pytest.mark.parametrize("n_clusters", [3, "auto"])
def test_zero_vectors_get_no_cluster(n_clusters):
    expected = GraphClustering(n_clusters).fit(X[~IS_ZERO])
    with pytest.warns(DasklrrWarning, match="200 of the rows of X are zero vectors"):
        model = GraphClustering(n_clusters).fit(X)
    assert_array_equal(model.unfamiliar_, IS_ZERO)
    assert (set(model.labels_[IS_ZERO]), set(model.confidence_[IS_ZERO])) == ({-1}, {0})
    assert adjusted_rand_score(model.labels_[~IS_ZERO], expected.labels_) > 0.97


@pytest.mark.parametrize("kind", ["low-dimensional", "binary", "ordinal"])
def test_the_origin_is_an_ordinary_row_of_tabular_data(kind):
    rng, truth = np.random.default_rng(0), np.arange(300) % 2
    features = {
        "low-dimensional": rng.normal(size=(300, 5)) + 6 * truth[:, None],
        "binary": rng.random((300, 30)) < 0.05 + 0.7 * truth[:, None],
        "ordinal": rng.binomial(4, 0.02 + 0.6 * truth[:, None], (300, 30)),
    }[kind]
    features[100] = 0
    model = GraphClassifier().fit(features, np.where(np.arange(300) < 20, truth, -1))
    assert (model.transduction_[100], model.unfamiliar_[100]) == (0, False)
    assert model.confidence_[100] > 0.8


@pytest.mark.parametrize("command", ["label x.zarr --labels y.csv", "cluster x.zarr"])
def test_unwritten_zarr_chunks_are_counted_and_flagged(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    array = zarr.create_array("x.zarr", shape=X.shape, chunks=(100, 48), dtype=X.dtype)
    array[:200], array[400:] = X[:200], X[400:]
    pd.DataFrame({"id": range(15), "label": TRUTH[:15]}).to_csv("y.csv", index=False)
    assert main([*command.split(), "--out", "r.csv"]) == 0
    assert "200 zero vectors" in capsys.readouterr().out
    assert main(["report", "--store", "r.zarr"]) == 0
    if command.startswith("label"):
        pipeline.suggest("r.zarr", 30)
        assert not IS_ZERO[pd.read_csv("suggestions.csv").id].any()
    pipeline.predict("x.zarr", "r.zarr", "new.csv")
    for table in map(pd.read_csv, ["r.csv", "new.csv"]):
        assert_array_equal(table.label.isna(), IS_ZERO)
        assert table.unfamiliar[IS_ZERO].all()
        assert not table.confidence[IS_ZERO].any()


def test_random_vectors_are_novel_to_a_clustering(tmp_path):
    rng = np.random.default_rng(0)
    latent = 2 * rng.normal(size=(3, 8))[TRUTH] + rng.normal(size=(600, 8))
    embeddings = latent @ rng.normal(size=(8, 64)) + rng.normal(size=(600, 64))
    np.save(tmp_path / "x.npy", embeddings[:400])
    pipeline.cluster(tmp_path / "x.npy", 3, tmp_path / "r.csv")
    predictor = pipeline.open_run(tmp_path / "r.zarr").load_final_stage().predictor
    probabilities, unfamiliar, novelty = predictor(embeddings.std() * rng.normal(size=(200, 64)))
    assert unfamiliar.all()
    assert novelty.min() > 0
    assert probabilities.max(axis=1).mean() < 0.5
    probabilities, unfamiliar, _ = predictor(embeddings[400:])
    assert unfamiliar.mean() < 0.06
    assert probabilities.max(axis=1).mean() > 0.9
