import numpy as np
import pandas as pd
import pytest
import zarr

from dasklrr import GraphClassifier, pipeline
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.pipeline import ingestion
from tests.support.synthetic import make_subspaces, write_labels

FIXED = {"representation": "lrr", "rank": 9, "scaling": "unit", "n_neighbors": 10}
STAGES = {"ingest", "labels", "choose", "represent", "graph", "propagate"}


def run_label(files, **settings):
    return pipeline.label(files.data, files.labels, files.out, **FIXED | settings)


def get_computed_stages(summary):
    return {name for name, stage in summary["stages"].items() if not stage["reused"]} & STAGES


def test_table_matches_the_estimator(files):
    summary = run_label(files)
    table = pd.read_csv(files.out)
    y = np.where(np.arange(300) < 30, files.y, -1)
    expected = GraphClassifier(**FIXED).fit(files.X, y).transduction_
    columns = "id label confidence status runner_up outlier suspect suggested novelty unfamiliar"
    assert " ".join(table) == columns
    assert table.id.tolist() == list(range(300))
    assert table.status.tolist() == ["given"] * 30 + ["inferred"] * 270
    assert table.label[:30].tolist() == files.y[:30].tolist()
    assert table.label[30:].tolist() == expected[30:].tolist()
    assert np.mean(table.label == files.y) > 0.9
    assert (table.runner_up != table.label).all()
    assert table.confidence[30:].between(1 / 3, 1).all()
    assert table.suspect[30:].isna().all()
    assert summary["gap"] <= 1e-3
    assert pipeline.status(files.store)["summary"] == summary


def test_rerun_recomputes_only_invalidated_stages(files):
    assert get_computed_stages(run_label(files)) == STAGES
    first = files.out.read_bytes()
    files.out.unlink()
    assert get_computed_stages(run_label(files)) == set()
    assert files.out.read_bytes() == first
    assert get_computed_stages(run_label(files, propagation="lgc")) == {"choose", "propagate"}
    assert get_computed_stages(run_label(files, n_neighbors=7)) == {"choose", "graph", "propagate"}
    assert get_computed_stages(run_label(files, rank=6)) == STAGES - {"ingest", "labels"}
    write_labels(files.labels, (files.y + 1) % 3, np.arange(30))
    assert get_computed_stages(run_label(files, rank=6)) == {"labels", "choose", "propagate"}
    assert np.mean(pd.read_csv(files.out).label == (files.y + 1) % 3) > 0.6
    np.save(files.data, files.X)
    assert get_computed_stages(run_label(files, rank=6)) == {"ingest"}
    files.X[-1] = files.X[0]
    np.save(files.data, files.X)
    assert get_computed_stages(run_label(files, rank=6)) == STAGES - {"labels"}
    assert len(list(files.store.glob("represent/v*"))) == 1


def test_renaming_classes_updates_the_table_without_refitting(files):
    run_label(files)
    pd.DataFrame({"id": range(30), "label": np.array([*"abc"])[files.y[:30]]}).to_csv(
        files.labels, index=False
    )
    assert get_computed_stages(run_label(files)) == {"labels"}
    assert set(pd.read_csv(files.out).label) == {*"abc"}


def test_stage_commands_match_label_after_inputs_are_deleted(files, tmp_path):
    run_label(files)
    store, out = tmp_path / "steps.zarr", tmp_path / "steps.csv"
    assert get_computed_stages(pipeline.ingest(files.data, store)) == {"ingest"}
    files.data.unlink()
    pipeline.represent(store, representation="lrr", rank=9, scaling="unit")
    assert "represent" not in get_computed_stages(pipeline.graph(store, n_neighbors=10))
    with pytest.raises(InputError, match="--labels"):
        pipeline.propagate(store)
    pipeline.propagate(store, files.labels)
    files.labels.unlink()
    assert get_computed_stages(pipeline.propagate(store, out=out)) == set()
    pd.testing.assert_series_equal(pd.read_csv(out).label, pd.read_csv(files.out).label)
    summary = pipeline.represent(store, representation="lrr", lam=0.5)
    assert summary["settings"] == {"n_neighbors": 10, "representation": "lrr", "lam": 0.5}


def test_stage_command_rereads_changed_labels(files):
    run_label(files)
    write_labels(files.labels, files.y, np.arange(40))
    assert pipeline.propagate(files.store)["n_labels"] == 40


def test_invalid_input_preserves_the_previous_model_and_table(files, tmp_path):
    run_label(files)
    table = files.out.read_bytes()
    (tmp_path / "bad.csv").write_text("id,label\n1,a\n1,b\n")
    np.save(tmp_path / "bad.npy", np.full((9, 2), np.nan))
    for data, labels in ((files.data, tmp_path / "bad.csv"), (tmp_path / "bad.npy", files.labels)):
        with pytest.raises(InputError):
            pipeline.label(data, labels, files.out)
        assert pipeline.status(files.store)["state"] == "failed"
        with pytest.warns(DasklrrWarning, match="has not replaced it"):
            assert pipeline.open_run(files.store).job.labelling.n_unreached == 0
    assert files.out.read_bytes() == table


def test_ids_and_label_column_are_preserved_as_text(files, tmp_path):
    frame = pd.DataFrame(files.X).add_prefix("x")
    ids = [f"{i:03}" for i in range(299)] + ["é, 猫"]
    names = np.array(["NA", "-1", "=cat"])[files.y]
    frame.assign(name=ids, label=np.where(np.arange(300) < 30, names, "")).to_csv(
        tmp_path / "X.csv", index=False
    )
    pipeline.label(tmp_path / "X.csv", None, tmp_path / "out.parquet", id_column="name", **FIXED)
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert table.id.tolist() == ids
    assert np.mean(table.label == names) > 0.9
    assert pipeline.open_run(files.store).ids([299, 7]) == ["é, 猫", "007"]

    frame[frame.columns[::-1]].assign(name=ids).to_parquet(tmp_path / "new.parquet")
    pipeline.predict(tmp_path / "new.parquet", files.store, tmp_path / "predicted.parquet")
    predicted = pd.read_parquet(tmp_path / "predicted.parquet")
    assert predicted.id.tolist() == ids
    assert np.mean(predicted.label == table.label) > 0.95


def test_unreached_and_novel_rows_are_flagged(files, tmp_path):
    X = np.random.default_rng(0).normal(size=(90, 2)) + np.repeat([0, 50, 100], 30)[:, None]
    np.save(files.data, X)
    write_labels(files.labels, np.arange(90) // 30, np.r_[:3, 30:33])
    with pytest.warns(DasklrrWarning, match="30 rows"):
        summary = run_label(files, representation="neighbors", rank=None, scaling="none")
    table = pd.read_csv(files.out)
    assert (summary["n_unreached"], summary["n_components"]) == (30, 3)
    assert (table.status[60:] == "unreached").all()
    assert table.label[60:].isna().all()
    assert (table.confidence[60:] == 0).all()

    np.save(tmp_path / "new.npy", [[50, 50], [-30, -30], [100, 100]])
    pipeline.predict(tmp_path / "new.npy", files.store, tmp_path / "new.csv")
    table = pd.read_csv(tmp_path / "new.csv")
    assert table.unfamiliar[:2].tolist() == [False, True]
    assert (table.label[0], table.status[2]) == (1, "unreached")


def test_clusters_are_numbered_or_named_by_seed_labels(files, tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 2)) + 20 * files.y[:, None]
    np.save(files.data, X)
    settings = {"representation": "neighbors", "scaling": "none"}
    pipeline.cluster(files.data, 3, files.out, **settings)
    table = pd.read_csv(files.out)
    assert len(set(zip(table.label, files.y, strict=True))) == table.label.nunique() == 3
    pipeline.predict(files.data, files.store, tmp_path / "new.csv")
    assert pd.read_csv(tmp_path / "new.csv").label.tolist() == table.label.tolist()
    files.labels.write_text("id,label\n0,first\n")
    pipeline.cluster(files.data, 3, files.out, labels=files.labels, **settings)
    table = pd.read_csv(files.out)
    assert set(table.label) == {"first", "cluster 1", "cluster 2"}
    assert ((table.label == "first") == (files.y == files.y[0])).all()


@pytest.mark.parametrize("file_format", ["npy", "csv", "long csv", "parquet"])
def test_ingest_copies_every_chunk_and_reports_first_non_finite_entry(
    tmp_path, file_format, monkeypatch
):
    X = np.round(
        make_subspaces(70_000 if file_format == "long csv" else 9000, 3, dimension=2)[0] * 100
    )
    path = tmp_path / f"X.{file_format.split()[-1]}"
    monkeypatch.setattr(ingestion, "SPANS_PER_CORE", 1)
    monkeypatch.setattr(ingestion, "LOOK_AHEAD_VALUES", 100_000)

    def write_and_ingest():
        frame = pd.DataFrame(X, columns=[*"abc"])
        if file_format == "npy":
            np.save(path, X)
        elif file_format == "parquet":
            frame.to_parquet(path, row_group_size=1000)
        else:
            frame.to_csv(path, index=False)
        pipeline.ingest(path, tmp_path / "run.zarr")

    write_and_ingest()
    stage = zarr.open_group(tmp_path / "run.zarr", mode="r")["ingest"]
    stored = stage[stage.attrs["version"]]["X"]
    assert stored.nchunks > 2
    np.testing.assert_array_equal(stored[:], X)
    X[[5000, 8999], [2, 0]] = np.nan, np.inf
    with pytest.raises(InputError, match=r"has NaN in row 5000, column (2|'c')"):
        write_and_ingest()


def test_parquet_parts_are_promoted_to_a_common_dtype(tmp_path):
    (tmp_path / "parts").mkdir()
    for name, values in (("a", np.arange(4096) % 7), ("b", np.full(4096, 0.5))):
        pd.DataFrame({"x": values}).to_parquet(tmp_path / f"parts/{name}.parquet")
    pipeline.ingest(tmp_path / "parts", tmp_path / "run.zarr")
    X = pipeline.open_run(tmp_path / "run.zarr").data.X.rows().gather()
    np.testing.assert_array_equal(X[:, 0], np.r_[np.arange(4096) % 7, [0.5] * 4096])


def test_output_that_overlaps_an_input_raises_input_error(files, tmp_path):
    zarr.save_array(tmp_path / "data.zarr", files.X)
    with pytest.raises(InputError, match="overlaps the input"):
        pipeline.label(tmp_path / "data.zarr", files.labels, tmp_path / "data.csv")
    with pytest.raises(InputError, match="would change the input"):
        pipeline.label(files.data, files.labels, files.labels)
    run_label(files)
    with pytest.raises(InputError, match="would change the input"):
        pipeline.predict(files.data, files.store, files.labels)


def test_cluster_estimates_n_clusters_by_default_and_requires_out(files):
    np.save(files.data, np.random.default_rng(0).normal(size=(300, 2)) + 20 * files.y[:, None])
    settings = {"representation": "neighbors", "scaling": "none"}
    summary = pipeline.cluster(files.data, out=files.out, **settings)
    assert summary["n_clusters"] == pd.read_csv(files.out).label.nunique() > 1
    assert pipeline.open_run(files.store).request.n_clusters == "auto"
    with pytest.raises(InputError, match="pass out"):
        pipeline.cluster(files.data, 3)
