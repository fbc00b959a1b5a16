"""Results as one table, as Parquet parts and as a copy of an AnnData input."""

import os
from itertools import product
from types import SimpleNamespace

import anndata
import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy.spatial.distance import cdist

from dasklrr import pipeline
from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io import h5ad, location, table_parts
from dasklrr.io.readers import Source, find_format
from dasklrr.io.readers.dataset import Dataset
from dasklrr.pipeline import destination, output, prediction
from dasklrr.pipeline.stored_run import open_model
from tests.support.synthetic import make_subspaces

SETTINGS = {"representation": "lrr", "rank": 9, "scaling": "unit", "n_neighbors": 10}
CLASSES = ["B", "CD4+/CD25 T", "confidence"]
PROBABILITY_COLUMNS = [f"probability_{name}" for name in CLASSES]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a completed run on AnnData in five chunks, and its result table."""
    directory = tmp_path_factory.mktemp("outputs")
    X, y = make_subspaces(300, 12, n_classes=3, dimension=3, noise=0.2)
    obs = pd.DataFrame(index=[f"cell é{i}" for i in range(300)])
    obs["label"] = pd.Categorical.from_codes(np.where(np.arange(300) < 30, y, -1), CLASSES)
    adata = anndata.AnnData(sp.csr_matrix(X), obs, uns={"note": "mine", "nothing": None})
    adata.write_h5ad(data := directory / "cells.h5ad")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Source, "compute_block_rows", lambda self: 64)
        pipeline.label(data, None, out := directory / "run.parquet", probabilities=True, **SETTINGS)
    store, table = directory / "run.zarr", pd.read_parquet(out)
    return SimpleNamespace(X=X, y=y, adata=adata, data=data, store=store, table=table)


@pytest.fixture
def partitioned_output(monkeypatch):
    monkeypatch.setattr(output, "PART_CELLS", 1)
    monkeypatch.setattr(prediction, "MAX_ROWS", 64)
    with dask.config.set({"dasklrr.one-file-rows": 299}):
        yield


def list_urls(url):
    return [file.url for file in location.list_files(str(url))]


def read_table(url):
    dataset = Dataset(url, find_format(url)[0])
    return pa.Table.from_batches(
        part for _, part in dataset.iter_record_batches(dataset.names)
    ).to_pandas()


def test_table_probabilities_equal_stored_probabilities(run):
    scores = run.table[PROBABILITY_COLUMNS].to_numpy()
    assert_array_equal(scores, open_model(run.store).load_final_stage().probabilities.gather())
    assert_allclose(scores.sum(axis=1), 1, atol=1e-5)
    assert_array_equal(scores.max(axis=1)[30:], run.table.confidence[30:])
    assert_array_equal(np.take(CLASSES, scores.argmax(axis=1))[30:], run.table.label[30:])
    assert run.table.id.tolist() == run.adata.obs_names.tolist()


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_parts_and_single_files_replace_each_other(
    run, tmp_path, request, partitioned_output, storage
):
    directory = request.getfixturevalue("s3") if storage == "s3" else tmp_path
    url = f"{directory}/table.parquet"
    for max_rows, n_files in [(300, 1), (299, 5), (299, 5), (300, 1)]:
        with dask.config.set({"dasklrr.one-file-rows": max_rows}):
            pipeline.propagate(run.store, out=url, probabilities=True)
        assert len(list_urls(directory)) == n_files + 1  # and the checksum file
        assert_frame_equal(read_table(url), run.table)


def test_workers_write_the_parts(run, tmp_path, partitioned_output, client, monkeypatch):
    monkeypatch.setattr(output, "iter_table_chunks", None)
    pipeline.propagate(run.store, out=tmp_path / "t.parquet", probabilities=True)
    assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), run.table)


def test_failed_partitioned_write_preserves_old_table_and_foreign_files(
    run, tmp_path, partitioned_output, monkeypatch
):
    out, new_data = tmp_path / "t.parquet", tmp_path / "new.npy"
    np.save(new_data, run.X)
    pipeline.predict(new_data, run.store, out)
    before = location.compute_fingerprint(str(out))
    np.save(new_data, np.r_[run.X, np.full((1, 12), np.nan)])
    with pytest.raises(InputError, match="NaN in row 300"):
        pipeline.predict(new_data, run.store, out)
    assert location.compute_fingerprint(str(out)) == before
    assert sorted(os.listdir(tmp_path)) == [".t.parquet.dasklrr", "new.npy", "t.parquet"]

    def add_notes(event):
        (out / "notes.txt").write_text("mine")

    for progress in (add_notes, None):  # during a job, then before one
        with pytest.raises(InputError, match=r"did not write: 'notes\.txt'"):
            pipeline.predict(run.data, run.store, out, progress=progress)
        assert len(list_urls(out)) == 6


def test_failed_worker_probe_falls_back_to_single_file(
    run, tmp_path, partitioned_output, monkeypatch
):
    monkeypatch.setattr(table_parts.PartStaging, "write_probe", lambda self: None)
    with pytest.warns(DasklrrWarning, match="as one file"):
        pipeline.propagate(run.store, out=tmp_path / "t.parquet", probabilities=True)
    assert sorted(os.listdir(tmp_path)) == [".t.parquet.dasklrr", "t.parquet"]
    assert pq.ParquetFile(tmp_path / "t.parquet").metadata.num_rows == 300


@pytest.mark.parametrize(("name", "out"), [("a.npy", "t.csv"), ("a.csv", "t.parquet")])
def test_predict_output_matches_stored_predictor(
    run, tmp_path, partitioned_output, each_executor, name, out
):
    np.save(tmp_path / "a.npy", run.X)
    np.savetxt(tmp_path / "a.csv", run.X, delimiter=",")
    summary = pipeline.predict(tmp_path / name, run.store, tmp_path / out, probabilities=True)
    table = (pd.read_csv if out == "t.csv" else pd.read_parquet)(tmp_path / out)
    scores, unfamiliar, _ = open_model(run.store).load_final_stage().predictor(run.X)
    assert table.id.tolist() == list(range(300))
    assert_allclose(table[PROBABILITY_COLUMNS], scores, atol=1e-4)
    assert (summary["n_rows"], summary["n_unfamiliar"]) == (300, unfamiliar.sum())


def test_predict_raises_when_input_is_replaced(run, tmp_path, partitioned_output):
    np.save(new_data := tmp_path / "a.npy", run.X)
    with pytest.raises(InputError, match="changed"):
        pipeline.predict(
            new_data, run.store, tmp_path / "t.csv", progress=lambda _: np.save(new_data, -run.X)
        )
    assert os.listdir(tmp_path) == ["a.npy"]


def test_anndata_copy_has_results_and_preserves_input_elements(run, tmp_path):
    before = run.data.read_bytes()
    pipeline.propagate(run.store, out=tmp_path / "out.h5ad")
    result, job = anndata.read_h5ad(tmp_path / "out.h5ad"), open_model(run.store).result
    assert run.data.read_bytes() == before
    assert_array_equal(result.X.toarray(), run.X)
    assert_frame_equal(result.obs[["label"]], run.adata.obs)
    for name in ("label", "confidence", "status", "runner_up", "unfamiliar"):
        assert result.obs[f"dasklrr_{name}"].tolist() == run.table[name].tolist()
    assert result.uns["dasklrr_classes"].tolist() == CLASSES
    assert_array_equal(result.obsm["dasklrr_probabilities"], run.table[PROBABILITY_COLUMNS])
    assert_allclose(result.obsm["X_dasklrr"], job.points.gather())
    W = job.graph.to_scipy().toarray()
    assert_allclose(result.obsp["dasklrr_weights"].toarray(), W)
    scaled, points = W / W.max(axis=1), result.obsm["X_dasklrr"]
    expected = {"connectivities": np.maximum(scaled, scaled.T)}
    distances = np.where(W > 0, cdist(points, points), np.inf)
    kth_distance = np.sort(distances, axis=1)[:, [SETTINGS["n_neighbors"] - 2]]
    expected["distances"] = np.where(distances <= kth_distance, distances, 0)
    for key, matrix_name in product(("neighbors", "dasklrr"), expected):
        graph = result.obsp[result.uns[key][f"{matrix_name}_key"]]
        assert_allclose(graph.toarray(), expected[matrix_name], atol=1e-6)


def test_rows_with_few_edges_get_distances_to_their_nearest_neighbors():
    points = np.array([[0.0], [0.0], [1.0], [3.0], [7.0]], np.float32)
    W = sp.csr_array((np.ones(4), ([0, 0, 3, 4], [3, 4, 0, 0])), (5, 5))
    distances = destination._compute_neighbor_distances(W, points, 3).tolil()
    assert distances.rows[[0, 1, 2, 4]].tolist() == [[3, 4], [0, 2], [0, 1], [2, 3]]
    assert distances.data.tolist() == [[3, 7], [0, 1], [1, 1], [3, 2], [6, 4]]


def select_result(adata, prefix):
    """Return the result's columns with this prefix, under the names that the table has."""
    names = {f"{prefix}_{name}": name for name in h5ad.COLUMNS} | {prefix: "label"}
    return adata.obs[[key for key in adata.obs if key in names]].rename(columns=names)


@pytest.mark.parametrize("commands", ["label cluster cluster label", "cluster cluster label"])
def test_labelling_and_clustering_coexist_in_anndata(run, tmp_path, commands):
    data, n_clusters, clustering, is_labelled = run.data, 1, None, False
    for index, command in enumerate(commands.split()):
        out = tmp_path / f"{index}.h5ad"
        if command == "label":
            pipeline.label(data, None, out, **SETTINGS)
            is_labelled = True
        else:
            pipeline.cluster(data, n_clusters := n_clusters + 1, out, **SETTINGS)
            clustering = select_result(anndata.read_h5ad(out), "dasklrr_cluster")
        adata = anndata.read_h5ad(data := out)
        if clustering is not None:
            assert_frame_equal(select_result(adata, "dasklrr_cluster"), clustering)
            assert set(clustering) >= {"label", "confidence", "status", "outlier"}
            assert clustering.label.nunique() == n_clusters
            assert len(adata.uns["dasklrr_cluster_classes"]) == n_clusters
        if is_labelled:
            assert adata.obs.dasklrr_label.tolist() == run.table.label.tolist()
            assert adata.uns["dasklrr_classes"].tolist() == CLASSES
            assert_allclose(
                adata.obsm["dasklrr_probabilities"], run.table[PROBABILITY_COLUMNS], atol=1e-4
            )
        else:
            assert_frame_equal(select_result(adata, "dasklrr"), clustering, check_like=True)
            assert len(adata.uns["dasklrr_classes"]) == n_clusters


def test_label_keeps_a_clustering_in_the_layout_of_release_0_2_0(run, tmp_path):
    pipeline.cluster(run.data, 2, first := tmp_path / "first.h5ad", **SETTINGS)
    adata = anndata.read_h5ad(first)
    adata.obs = adata.obs.loc[:, ~adata.obs.columns.str.startswith("dasklrr_cluster")]
    del adata.uns["dasklrr_cluster_classes"]
    adata.write_h5ad(first)
    pipeline.label(first, None, out := tmp_path / "out.h5ad", **SETTINGS)
    result = anndata.read_h5ad(out)
    assert_frame_equal(select_result(result, "dasklrr_cluster"), select_result(adata, "dasklrr"))
    assert result.uns["dasklrr_classes"].tolist() == CLASSES


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_pca", [False, True])
def test_scanpy_ingest_maps_new_cells_onto_a_result(tmp_path, has_pca):
    import scanpy as sc

    y = np.arange(150) % 3
    X = np.float32(8 * np.eye(3, 12)[y] + np.random.default_rng(0).normal(size=(150, 12)))
    reference, query = anndata.AnnData(X[:120]), anndata.AnnData(X[120:])
    reference.obs["label"] = pd.Categorical.from_codes(np.r_[y[:30], [-1] * 90], CLASSES)
    if has_pca:
        sc.pp.pca(reference, n_comps=5)
    reference.write_h5ad(data := tmp_path / "cells.h5ad")
    # ingest starts its search at `n_neighbors` random cells, and must hit each graph component.
    out = tmp_path / "out.h5ad"
    pipeline.label(data, None, out, representation="neighbors", n_neighbors=30)
    # Not "umap": scanpy 1.13.1 does not set the `graph_` that umap-learn 0.6.1 needs to transform.
    embedding_method = ["pca"] if has_pca else []
    sc.tl.ingest(
        query, anndata.read_h5ad(out), obs="dasklrr_label", embedding_method=embedding_method
    )
    assert query.obs.dasklrr_label.tolist() == np.take(CLASSES, y[120:]).tolist()
    assert ("X_pca" in query.obsm) == has_pca


def test_new_graph_replaces_previous_result_but_not_user_graph(run, tmp_path):
    pipeline.propagate(run.store, out=(first := tmp_path / "first.h5ad"))
    pipeline.cluster(first, 3, out := tmp_path / "out.h5ad", **SETTINGS | {"n_neighbors": 5})
    result = anndata.read_h5ad(out)
    assert result.obs.dasklrr_cluster.cat.categories.tolist() == ["0", "1", "2"]
    assert result.uns["neighbors"]["params"]["n_neighbors"] == 5
    result.uns["neighbors"]["params"]["method"] = "umap"
    result.obsp["connectivities"] = sp.identity(300, format="csr")
    result.write_h5ad(first)
    with pytest.warns(DasklrrWarning, match="own graph is kept"):
        pipeline.cluster(first, 3, out, **SETTINGS | {"n_neighbors": 5})
    assert anndata.read_h5ad(out).obsp["connectivities"].nnz == 300


def test_user_additions_to_anndata_output_are_preserved(run, tmp_path):
    pipeline.propagate(run.store, out=(first := tmp_path / "first.h5ad"))
    result = anndata.read_h5ad(first)
    result.obs["dasklrr_labels"] = run.y
    result.obsp["connectivities"] = sp.identity(300, format="csr")
    result.write_h5ad(first)
    with pytest.raises(InputError, match="was modified"):
        pipeline.propagate(run.store, out=first)
    with pytest.warns(DasklrrWarning, match="own graph is kept"):
        pipeline.cluster(first, 3, out := tmp_path / "out.h5ad", **SETTINGS)
    result = anndata.read_h5ad(out)
    assert_array_equal(result.obs.dasklrr_labels, run.y)
    assert result.obsp["connectivities"].nnz == 300


def test_anndata_classes_exclude_out_of_class_annotation(run, tmp_path):
    (extra_labels := tmp_path / "more.csv").write_text("id,label\ncell é99,none of these\n")
    run.adata.obs[:30].to_csv(labels := tmp_path / "given.csv", index_label="id")
    pipeline.label(run.data, [labels, extra_labels], out := tmp_path / "out.h5ad", **SETTINGS)
    result = anndata.read_h5ad(out)
    assert result.obs.dasklrr_label.iloc[99] == "none of these"
    assert result.uns["dasklrr_classes"].tolist() == CLASSES
    assert result.obsm["dasklrr_probabilities"].shape == (300, 3)


@pytest.mark.filterwarnings("ignore:.*zarr")
def test_predict_copies_anndata_from_zarr_to_s3(run, tmp_path, s3):
    run.adata.write_zarr(tmp_path / "cells.zarr")
    for _ in range(2):
        pipeline.predict(tmp_path / "cells.zarr", run.store, f"{s3}/out.h5ad")
    with location.open_file(f"{s3}/out.h5ad") as file:
        (tmp_path / "out.h5ad").write_bytes(file.read())
    result = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert_array_equal(result.X.toarray(), run.X)
    assert_frame_equal(result.obs[["label"]], run.adata.obs)
    assert result.uns["note"] == "mine"
    assert np.mean(result.obs.dasklrr_label == np.take(CLASSES, run.y)) > 0.9


def test_invalid_anndata_output_raises_before_creating_files(run, tmp_path, monkeypatch):
    np.save(array := tmp_path / "a.npy", run.X)
    (other := tmp_path / "other.h5ad").write_bytes(run.data.read_bytes())
    for data, out, message in [
        (array, tmp_path / "out.h5ad", "is not AnnData"),
        (run.data, run.data, "would change the input"),
        (run.data, other, "is not an output of dasklrr"),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline.cluster(data, 3, out)
    monkeypatch.setattr(destination, "GRAPH_BYTES", 10**12)
    with pytest.raises(LimitError, match=r"\.parquet"):
        pipeline.cluster(run.data, 3, tmp_path / "out.h5ad")
    assert set(os.listdir(tmp_path)) == {"a.npy", "other.h5ad"}


def test_predict_with_a_guided_clustering_keeps_the_labelling(run, tmp_path):
    pipeline.label(run.data, None, labelled := tmp_path / "labelled.h5ad", **SETTINGS)
    run.table.query("status == 'given'")[["id", "label"]].to_csv(tmp_path / "y.csv", index=False)
    store, out = tmp_path / "guided.zarr", tmp_path / "out.h5ad"
    pipeline.cluster(run.data, 6, tmp_path / "guided.csv", store, tmp_path / "y.csv", **SETTINGS)
    pipeline.predict(labelled, store, out)
    adata = anndata.read_h5ad(out)
    assert adata.obs.dasklrr_label.tolist() == run.table.label.tolist()
    assert adata.obs.dasklrr_cluster.nunique() > len(CLASSES)
