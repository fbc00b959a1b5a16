"""Arrow IPC, Hugging Face directories and partitioned Parquet."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from dasklrr import pipeline
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io.labels import read_labels
from dasklrr.io.readers import ReadOptions, open_features
from dasklrr.io.readers.graph_file import read_graph
from dasklrr.io.readers.row_order import validate_row_references
from dasklrr.io.table import validate_output, write_table
from tests.support.readers import read_by_ranges

CLASS_INDICES = np.arange(60) % 2
X = (np.random.default_rng(0).normal(size=(60, 4)) + 9 * np.eye(4)[CLASS_INDICES]).astype("f4")
IDS = [f"{i:03d}" for i in range(len(X))]
CLASSES = np.array(["neg", "pos"])[CLASS_INDICES].tolist()
LABELS = CLASSES[:10] + [""] * 50
FRAME = pd.DataFrame(X, columns=[*"abcd"])
VECTORS = pa.array(X.tolist(), pa.list_(pa.float32()))
SETTINGS = {"representation": "neighbors", "scaling": "unit"}


def read_source(path, **options):
    """Return the matrix, ids and labels."""
    return read_by_ranges(path, **options)[:3]


def assert_equals_reference(path):
    matrix, ids, labels = read_source(path)
    assert_array_equal(matrix, X, strict=True)
    assert (ids, labels) == (IDS, LABELS)
    file = read_labels(path)
    assert (file.ids.to_pylist(), file.labels.to_pylist()) == (IDS, LABELS)


def write_ipc(path, table, new_writer=pa.ipc.new_file, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=13)
    return path


def make_dataset():
    features = {
        "id": datasets.Value("string"),
        "embedding": datasets.List(datasets.Value("float32")),
        "label": datasets.ClassLabel(names=["neg", "pos"]),
    }
    columns = {"id": IDS, "embedding": X, "label": np.where(np.arange(60) < 10, CLASS_INDICES, -1)}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize(("name", "compression"), [("a.arrow", None), ("a.ipc", "zstd")])
def test_arrow_file_and_stream_round_trip(tmp_path, new_writer, name, compression):
    labels = pa.array([label or None for label in LABELS]).dictionary_encode()
    for features in ({"vector": VECTORS}, dict(FRAME.items())):
        table = pa.table({"label": labels, **features, "id": IDS})
        assert_equals_reference(write_ipc(tmp_path / name, table, new_writer, compression))
    range_count = len(open_features(tmp_path / name).plan_read_ranges(13))
    assert range_count == (5 if new_writer is pa.ipc.new_file else 1)


def test_feather_from_pandas_and_polars_round_trips(tmp_path):
    FRAME.assign(label=LABELS).set_axis(pd.Index(IDS, name="id")).to_feather(
        tmp_path / "pandas.feather"
    )
    assert_equals_reference(tmp_path / "pandas.feather")
    frame = pl.DataFrame({"id": IDS, "vector": X, "label": pl.Series(LABELS, dtype=pl.Categorical)})
    frame.write_ipc(tmp_path / "polars.feather")
    assert_equals_reference(tmp_path / "polars.feather")


def test_hugging_face_directory_round_trips_and_requires_all_shards(tmp_path, s3, s3_upload):
    make_dataset().save_to_disk(path := tmp_path / "dataset", num_shards=4)
    datasets.load_from_disk(path).filter(lambda row: row["label"] > 0)  # writes cache-*.arrow
    assert_equals_reference(path)
    assert_equals_reference(s3_upload(path, f"{s3}/dataset"))
    assert len(open_features(path).plan_read_ranges(15)) == 4
    next(path.glob("data-00002*")).unlink()
    with pytest.raises(InputError, match="lacks the shard 'data-00002"):
        open_features(path)


def test_dataset_dict_needs_a_split(tmp_path):
    datasets.DatasetDict(train=make_dataset(), test=make_dataset()).save_to_disk(tmp_path)
    for read in (open_features, read_labels):
        with pytest.raises(InputError, match=r"splits 'train', 'test'; .*/train"):
            read(tmp_path)
    assert_equals_reference(tmp_path / "train")


def test_predict_inherits_the_vector_column(tmp_path):
    table = pa.table({"other": VECTORS[::-1], "vector": VECTORS, "label": LABELS})
    table.to_pandas().to_parquet(tmp_path / "a.parquet")
    pipeline.label(tmp_path / "a.parquet", None, tmp_path / "run.csv", key="vector", **SETTINGS)
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    for path in (write_ipc(tmp_path / "a.arrow", table), tmp_path / "saved"):
        pipeline.predict(path, tmp_path / "run.zarr", tmp_path / "new.csv")
        assert pd.read_csv(tmp_path / "new.csv")["label"].tolist() == CLASSES


@pytest.mark.parametrize("first_index", [0, 100])
def test_partitioned_rows_are_identified_by_part(tmp_path, first_index):
    frame = FRAME.assign(year=2020 + np.arange(60) % 3).set_axis(pd.RangeIndex(60) + first_index)
    frame.to_parquet(path := tmp_path / "data", partition_cols=["year"])
    matrix, ids, _ = read_source(path, ignore_columns=("year",))
    for row, (part, index) in zip(matrix, (id_.split("#") for id_ in ids), strict=True):
        assert_array_equal(row, pd.read_parquet(path / part)[[*"abcd"]].iloc[int(index)])
    pd.DataFrame({"id": frame.index, "label": LABELS}).to_csv(tmp_path / "y.csv", index=False)
    with pytest.raises(InputError, match=r"no stable ids|not in the data"):
        pipeline.label(path, tmp_path / "y.csv", tmp_path / "run.csv", ignore_columns=["year"])


def test_row_number_references_to_partitioned_data_are_rejected(tmp_path):
    FRAME.assign(year=CLASS_INDICES).to_parquet(tmp_path / "data", partition_cols=["year"])
    options = ReadOptions(ignore_columns=("year",))
    source = open_features(tmp_path / "data", options)
    np.save(tmp_path / "y.npy", CLASS_INDICES)
    sp.save_npz(tmp_path / "graph.npz", sp.eye_array(60, format="csr"))
    (tmp_path / "y.csv").write_text("id,label\n0,neg\n1,pos\n")
    (tmp_path / "edges.csv").write_text("source,target\n0,1\n")
    labels = [read_labels(tmp_path / name) for name in ("y.npy", "y.csv")]
    graphs = [read_graph(options, str(tmp_path / name)) for name in ("graph.npz", "edges.csv")]
    for file in (*labels, *graphs):
        with pytest.raises(InputError, match="no stable ids"):
            validate_row_references(source, [file])
    (tmp_path / "y.csv").write_text(f"id,label\n{source.read(0, 1).ids[0]},neg\n")
    validate_row_references(source, [read_labels(tmp_path / "y.csv"), None])


def test_predict_uses_the_partitions_that_the_run_was_fitted_on(tmp_path):
    """The request names no partition, like that of a run from release 0.2.0."""
    frame = FRAME.assign(id=IDS, label=LABELS, year=CLASS_INDICES)
    frame.to_parquet(tmp_path / "a.parquet")
    pipeline.label(tmp_path / "a.parquet", None, tmp_path / "run.csv", **SETTINGS)
    frame.to_parquet(tmp_path / "data", partition_cols=["year"])
    pipeline.predict(tmp_path / "data", tmp_path / "run.zarr", tmp_path / "new.csv")
    assert pd.read_csv(tmp_path / "new.csv").sort_values("id")["label"].tolist() == CLASSES


@pytest.mark.parametrize(
    ("name", "message"),
    [("month", "no partition column"), ("split", "holds text"), ("label", "ids or labels")],
)
def test_invalid_feature_partition_raises_input_error(tmp_path, name, message):
    frame = FRAME.assign(split="train", label=CLASS_INDICES)
    frame.to_parquet(tmp_path, partition_cols=["split", "label"])
    with pytest.raises(InputError, match=message):
        open_features(tmp_path, ReadOptions(feature_partitions=(name,)))


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_ids_with_apostrophes_round_trip(tmp_path, suffix):
    ids = ["'=b6", "=b6", "''=b6", "'-1", "'a", "+x"]
    output = validate_output(path := tmp_path / f"audit{suffix}", suffixes=[suffix])
    write_table(output, [pa.record_batch({"id": ids, "label": ids})])
    file = read_labels(path)
    assert file.ids.to_pylist() == file.labels.to_pylist() == ids


def test_hugging_face_parquet_has_class_names(tmp_path):
    make_dataset().to_parquet(tmp_path / "a.parquet")
    assert_equals_reference(tmp_path / "a.parquet")


@pytest.mark.parametrize("values", [CLASS_INDICES, CLASSES], ids=["numbers", "text"])
def test_partition_stored_in_the_parts_is_not_a_feature(tmp_path, values):
    columns = {"group": values, "id": IDS} | dict(zip("abcd", X.T, strict=True))
    pl.DataFrame(columns).write_parquet(tmp_path, partition_by="group")
    with pytest.warns(DasklrrWarning, match="partition column 'group' .* is left out"):
        matrix, ids, _ = read_source(tmp_path)
    order = list(map(int, ids))
    assert_array_equal(matrix, X[order])
    labels = read_source(tmp_path, label_column="group")[2]
    assert labels == [str(values[i]) for i in order]
    if values is CLASSES:
        with pytest.raises(InputError, match="not numbers"):
            read_source(tmp_path, feature_partitions=("group",))
        return
    matrix, *_ = read_source(tmp_path, feature_partitions=("group",))
    assert_array_equal(matrix, np.c_[X, values][order])
    assert open_features(tmp_path, fitted_features=[*"abcd", "group"]).n_features == 5


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize("prefix", ["", "dasklrr_"])
def test_inferred_labels_of_a_result_used_as_data_are_excluded(tmp_path, name, prefix):
    status = ["given"] * 10 + ["inferred"] * 50
    frame = FRAME.assign(id=IDS, **{f"{prefix}label": CLASSES, f"{prefix}status": status})
    (frame.to_csv if name == "a.csv" else frame.to_parquet)(tmp_path / name, index=False)
    options = {"label_column": f"{prefix}label", "ignore_columns": (f"{prefix}status",)}
    with pytest.warns(DasklrrWarning, match="50 inferred labels are left out") as caught:
        assert read_source(tmp_path / name, **options)[2] == LABELS
    assert len(caught) == 1
    with pytest.warns(DasklrrWarning, match="50 inferred labels are left out"):
        assert read_labels(tmp_path / name, ReadOptions(**options)).labels.to_pylist() == LABELS
