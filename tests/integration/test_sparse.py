"""Sparse rows stay sparse in the store, and until they are projected."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse as sp
from pyarrow import csv, parquet

import dasklrr
from dasklrr import GraphClassifier, GraphClustering, pipeline
from dasklrr.blocks.sparse import as_sparse_row_blocks, is_wide
from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.readers import ReadOptions, open_features
from dasklrr.linalg.svd import compute_sparse_svd
from dasklrr.preprocessing.projection import SparseProjection

QUICK = {"representation": "neighbors"}


def make_topic_counts(n_rows, n_columns, seed=0):
    """Return counts of 30 words a row, two thirds of them among its class's 60, and the classes."""
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 3
    topic_words = 60 * y[:, None] + rng.integers(60, size=(n_rows, 20))
    words = np.c_[topic_words, rng.integers(n_columns, size=(n_rows, 10))].ravel()
    parts = np.ones(len(words), np.int16), words, np.arange(0, len(words) + 1, 30)
    return sp.csr_array(parts, shape=(n_rows, n_columns)), y  # with repeated entries


def mask_all_but_nine(y):
    return np.where(np.arange(len(y)) < 9, y, -1)


def read_labels(table):
    return csv.read_csv(table)["label"].to_numpy()


@pytest.fixture
def forbid_dense(monkeypatch):
    toarray = sp.csr_array.toarray

    def to_narrow_array(matrix, *args, **options):
        assert matrix.shape[1] < 10_000
        return toarray(matrix, *args, **options)

    monkeypatch.setattr(sp.csr_array, "toarray", to_narrow_array)


def test_sparse_svd_equals_the_svd_of_the_centred_dense_matrix():
    X = make_topic_counts(300, 400)[0].astype(np.float32)
    center = X.toarray().mean(axis=0)
    _, values, vectors = np.linalg.svd(X.toarray() - center)
    result = compute_sparse_svd(X, center, 20)
    np.testing.assert_allclose(result.values[:2], values[:2], rtol=1e-3)
    np.testing.assert_allclose(np.abs(vectors[:2] @ result.vectors[:, :2]), np.eye(2), atol=0.02)
    assert (result.values <= values[:20] * 1.0001).all()


def test_a_projection_of_full_rank_keeps_the_distances_of_weighted_roots():
    X = sp.random_array((60, 40), density=0.4, format="csr", rng=0)
    X.data -= 0.3
    roots = np.sign(X.toarray()) * np.sqrt(np.abs(X.toarray()))
    roots /= np.sqrt((roots != 0).sum(axis=0) + X.nnz / 40)
    roots /= np.linalg.norm(roots, axis=1, keepdims=True)
    roots -= roots.mean(axis=0)
    projection = SparseProjection.fit(as_sparse_row_blocks(X), 0)
    np.testing.assert_allclose(projection(X) @ projection(X).T, roots @ roots.T, atol=2e-3)
    np.testing.assert_allclose(projection(X.toarray() * 1e200), projection(X), atol=1e-6)


def test_narrow_rows_give_the_result_of_the_dense_array(tmp_path):
    X, y = make_topic_counts(300, 200)
    fits = [GraphClassifier(**QUICK).fit(rows, mask_all_but_nine(y)) for rows in (X, X.toarray())]
    np.testing.assert_array_equal(*(fit.label_distributions_ for fit in fits))
    sp.save_npz(tmp_path / "a.npz", X)
    np.save(tmp_path / "b.npy", X.toarray())
    for name in ("a.npz", "b.npy"):
        pipeline.cluster(tmp_path / name, 3, tmp_path / f"{name[0]}.csv", **QUICK)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_wide_counts_give_the_same_result_in_sparse_and_dense_form():
    X, y = make_topic_counts(600, 30_000)
    fits = [GraphClassifier(**QUICK).fit(rows, mask_all_but_nine(y)) for rows in (X, X.toarray())]
    np.testing.assert_allclose(*(fit.label_distributions_ for fit in fits), atol=1e-4)


def test_estimators_project_wide_rows(forbid_dense):
    (X, y), (new, truth) = make_topic_counts(600, 30_000), make_topic_counts(60, 30_000, seed=1)
    model = GraphClassifier(**QUICK).fit(X, mask_all_but_nine(y))
    assert model.choice_["settings"]["scaling"] == "projected-unit"
    assert (model.transduction_ == y).all()
    assert (model.predict(new) == truth).all()
    assert model.unfamiliar(np.zeros((1, 30_000))).all()
    assert len(set(zip(GraphClustering(3, **QUICK).fit_predict(X), y, strict=True))) == 3
    assert set(y[dasklrr.suggest(X, 3)]) == {0, 1, 2}


def test_commands_keep_wide_rows_sparse(tmp_path, monkeypatch, forbid_dense):
    monkeypatch.chdir(tmp_path)
    (X, y), (new, truth) = make_topic_counts(600, 30_000), make_topic_counts(60, 30_000, seed=1)
    assert is_wide(*X.shape)
    sp.save_npz("X.npz", X.tocsc())
    sp.save_npz("new.npz", new)
    pipeline.suggest(data="X.npz", count=6, out="first.csv")
    rows = csv.read_csv("first.csv")["id"].to_numpy()
    np.savetxt("labels.csv", np.c_[rows, y[rows]], "%d", ",", header="id,label", comments="")
    pipeline.label("X.npz", "labels.csv", "out.csv", **QUICK)
    assert (read_labels("out.csv") == y).all()
    assert (pipeline.open_run("out.zarr").data.X.rows().gather() != X).nnz == 0
    assert sum(file.stat().st_size for file in tmp_path.glob("out.zarr/ingest/**/*")) < 200_000
    assert pipeline.label("X.npz", "labels.csv", "out.csv", **QUICK)["stages"]["project"]["reused"]
    pipeline.predict("new.npz", "out.zarr", "new.csv")
    assert (read_labels("new.csv") == truth).all()


def test_matrix_market_files_are_read_in_both_orientations(tmp_path):
    X = make_topic_counts(30, 200)[0]
    with gzip.open(path := tmp_path / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, X.T)
    with pytest.warns(DasklrrWarning, match="200 samples of 30 features"):
        open_features(path)
    (batch,) = open_features(path, ReadOptions(samples="columns")).iter_batches(30, sparse=True)
    np.testing.assert_array_equal(batch.X.toarray(), X.toarray())


def test_hashed_spark_vectors_stay_sparse_or_raise_limit_error(tmp_path, forbid_dense):
    X, y = make_topic_counts(200, 2**20)
    X.sum_duplicates()
    rows = zip(np.split(X.indices, X.indptr[1:-1]), np.split(X.data, X.indptr[1:-1]), strict=True)
    cells = [{"type": 0, "size": 2**20, "indices": i, "values": 1.0 * v} for i, v in rows]
    parquet.write_table(pa.table({"features": cells}), path := tmp_path / "a.parquet")
    pipeline.cluster(path, 3, out := tmp_path / "a.csv", **QUICK)
    assert len(set(zip(read_labels(out), y, strict=True))) == 3
    with pytest.raises(LimitError, match="use scaling=projected-unit"):
        pipeline.cluster(path, 3, out, scaling="unit")


def test_invalid_sparse_rows_raise_an_error_with_the_cause():
    X = make_topic_counts(600, 30_000)[0].astype(float)
    X.data[95] = np.nan
    with pytest.raises(InputError, match=f"NaN in row 3, column {X.indices[95]} "):
        dasklrr.suggest(X)
    with pytest.raises(InputError, match="no two have a value in the same column"):
        dasklrr.suggest(sp.eye_array(5000))
    with pytest.raises(InputError, match="all alike"):
        dasklrr.suggest(sp.vstack([X[:1]] * 600))
