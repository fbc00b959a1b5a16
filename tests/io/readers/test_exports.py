"""Tables as Spark, Hive, databases, MATLAB and scanpy export them."""

import json
import struct
import subprocess
import sys
import uuid

import anndata
import hdf5plugin
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from numpy.testing import assert_array_equal

from dasklrr import pipeline
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io.labels import join_labels, read_labels
from dasklrr.io.readers import ReadOptions, open_features

pytestmark = pytest.mark.filterwarnings("error::dasklrr.errors.DasklrrWarning")

X = np.random.default_rng(0).integers(-4, 9, (12, 6)).clip(0) / 4 * [1, -1, 1, 1, 1, 100]
X[5] = 0
IDS = [f"r{i}" for i in range(len(X))]
FRAME = pd.DataFrame(X, columns=[*"abcdef"]).assign(id=IDS)
OTHER_COLUMNS = {"id": IDS, "text": ["[1] A note, with a comma"] * len(X), "year": [2024] * len(X)}


def read_source(path, **options):
    source = open_features(path, ReadOptions(**options))
    batches = [
        batch
        for row_range in source.plan_read_ranges(5)
        for batch in source.iter_batches(5, *row_range)
    ]
    ids, labels = (
        None if batches[0][j] is None else [v.as_py() for b in batches for v in b[j]]
        for j in (1, 2)
    )
    return np.concatenate([batch.X for batch in batches]), ids, labels


def assert_reads_matrix(path, expected=X, **options):
    matrix, ids, _ = read_source(path, **options)
    assert_array_equal(matrix, expected)
    assert ids == IDS


def make_spark_vector(row, is_sparse):
    if not is_sparse:
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}
    indices = np.flatnonzero(row)
    return {
        "type": 0,
        "size": len(row),
        "indices": indices.tolist(),
        "values": row[indices].tolist(),
    }


SPARK_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
VECTOR_COLUMNS = {
    "spark dense": pa.array([make_spark_vector(row, False) for row in X], SPARK_TYPE),
    "spark sparse": pa.array([make_spark_vector(row, True) for row in X], SPARK_TYPE),
    "spark mixed": pa.array([make_spark_vector(row, i % 2) for i, row in enumerate(X)], SPARK_TYPE),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(-1, 2, 3)),
    "nested": pa.array(X.reshape(-1, 2, 3).tolist()),
    "text": pa.array([json.dumps(row) for row in X.tolist()]),
}
FORMATTERS = {
    "list": lambda row: str(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "array": lambda row: np.array2string(row, max_line_width=20),
    "scalars": lambda row: str(list(row)),
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
}


@pytest.mark.parametrize("name", VECTOR_COLUMNS)
def test_parquet_vector_column_is_read_as_features(tmp_path, name):
    columns = OTHER_COLUMNS | {"tags": [["a", "b"]] * len(X), "v": VECTOR_COLUMNS[name]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=7)
    assert_reads_matrix(tmp_path / "a.parquet")


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("name", FORMATTERS)
def test_text_vectors_are_parsed(tmp_path, name, separator):
    frame = pd.DataFrame({"v": map(FORMATTERS[name], X)} | OTHER_COLUMNS)
    frame.to_csv(tmp_path / "a.csv", sep=separator, index=False)
    assert_reads_matrix(tmp_path / "a.csv")
    for header in (True, False):
        frame["v"].to_csv(tmp_path / "a.csv", index=False, header=header)
        assert_array_equal(read_source(tmp_path / "a.csv")[0], X)


@pytest.mark.parametrize(("width", "format_row"), [(900, str), (20_000, FORMATTERS["list"])])
def test_long_text_vectors_are_parsed(tmp_path, width, format_row):
    wide = np.random.default_rng(0).integers(0, 2**16, (len(X), width)) / 4
    pd.DataFrame({"v": map(format_row, wide)} | OTHER_COLUMNS).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert_reads_matrix(tmp_path / "a.csv", wide)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1.0, 2.0]", "row 1 .* has 2 values in 'v' and row 0 has 3"),
        ("", "row 1 .* has 0 values"),
        ("[1.0, ..., 3.0]", "row 1 .* shortened when printed"),
        ("[1.0, , 3.0]", "row 1 .* has '' in 'v'"),
        ("[1.0, 2.0, 3.5", r"row 1 .* has '\[1.0, 2.0, 3.5'"),
    ],
)
def test_invalid_vector_error_names_its_row(tmp_path, cell, message):
    (tmp_path / "a.csv").write_text(f'id,v\na,"[1, 2, 3]"\nb,"{cell}"\n')
    with pytest.raises(InputError, match=message):
        read_source(tmp_path / "a.csv")


def test_unquoted_vectors_raise_input_error(tmp_path):
    (tmp_path / "a.csv").write_text("[1.5, 2, 3]\n[4.5, 5, 6]\n")
    with pytest.raises(InputError, match="put each in quotes"):
        read_source(tmp_path / "a.csv")


def test_unused_columns_of_vector_table_warn(tmp_path):
    FRAME.assign(box=[[1, 2]] * len(X)).to_parquet(tmp_path / "a.parquet")
    with pytest.warns(DasklrrWarning, match="2 values in 'box', and not 'a'"):
        read_source(tmp_path / "a.parquet")
    assert_reads_matrix(tmp_path / "a.parquet", ignore_columns=("box",))
    pd.DataFrame({"doc_id": IDS, "v": list(X)}).to_parquet(tmp_path / "a.parquet")
    with pytest.warns(DasklrrWarning, match="taken from 'doc_id'"):
        assert_reads_matrix(tmp_path / "a.parquet")
    frame = pd.DataFrame({"pk": range(1, len(X) + 1), "v": X.tolist()})
    for name, write in (("b.csv", frame.to_csv), ("b.parquet", frame.to_parquet)):
        write(tmp_path / name, index=False)
        with pytest.warns(DasklrrWarning, match="if 'pk' holds their ids"):
            read_source(tmp_path / name)


@pytest.mark.parametrize("dtype", [pa.uuid(), pa.binary(16)], ids=str)
def test_uuid_ids_match_their_text(tmp_path, dtype):
    ids = [uuid.UUID(int=3**i << 100) for i in range(len(X))]
    column = pa.array([value.bytes for value in ids], pa.binary(16)).cast(dtype)
    pq.write_table(pa.table({"id": column, "v": X.tolist()}), tmp_path / "a.parquet")
    assert read_source(tmp_path / "a.parquet")[1] == list(map(str, ids))


def write_parts(directory, names):
    for name, rows in zip(names, np.array_split(range(len(X)), len(names)), strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        FRAME.iloc[rows].to_parquet(directory / name, index=False)


def test_parts_without_suffix_are_detected_by_magic_bytes(tmp_path):
    write_parts(tmp_path, ["000000_0", "000001_0.gz", "000002_0.parquet"])
    write_parts(tmp_path, ["_temporary/0/part.parquet", ".hidden"])
    (tmp_path / "README").write_text("Exported on Monday")
    assert_reads_matrix(tmp_path)
    assert_array_equal(read_source(tmp_path / "000000_0")[0], X[:4])
    (tmp_path / "000003_0").write_bytes((tmp_path / "000000_0").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"cannot read .*000003_0"):
        read_source(tmp_path)


@pytest.mark.parametrize("remote", [False, True])
def test_hive_partitions_are_columns(request, tmp_path, remote):
    labels = ["007", "big%20cat%2Fdog", "__HIVE_DEFAULT_PARTITION__"]
    write_parts(tmp_path, [f"year={2022 + i}/label={n}/0.parquet" for i, n in enumerate(labels)])
    url = tmp_path
    if remote:
        url = request.getfixturevalue("s3_upload")(tmp_path, request.getfixturevalue("s3"))
    with pytest.warns(DasklrrWarning, match="'year' .* is left out; see --feature-partitions"):
        assert_reads_matrix(url)
    matrix, ids, actual_labels = read_source(url, feature_partitions=("year",))
    assert_array_equal(matrix, np.c_[X, np.repeat([2022, 2023, 2024], 4)])
    assert (ids, actual_labels) == (IDS, np.repeat(["007", "big cat/dog", ""], 4).tolist())
    assert read_labels(url).labels.to_pylist() == actual_labels
    assert_reads_matrix(url, ignore_columns=("year",))


def test_text_partition_is_excluded_with_warning(tmp_path):
    write_parts(tmp_path, ["split=a/0.parquet", "split=b/0.parquet"])
    with pytest.warns(DasklrrWarning, match="'split' .* is left out"):
        assert_reads_matrix(tmp_path)
    assert read_source(tmp_path, label_column="split")[2] == [*"aaaaaabbbbbb"]


@pytest.mark.parametrize(
    ("table_format", "log", "data"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "year=2024"),
        ("Iceberg", "metadata/00001-5f2c.metadata.json", "data/year=2024"),
        ("Hudi", ".hoodie/hoodie.properties", "year=2024"),
    ],
)
def test_table_with_transaction_log_raises_input_error(
    tmp_path, s3, s3_upload, table_format, log, data
):
    write_parts(tmp_path, [f"{data}/old.parquet", f"{data}/new.parquet"])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    for root in (tmp_path, s3_upload(tmp_path, s3)):
        for reader, url in ((open_features, root), (read_labels, f"{root}/{data}")):
            with pytest.raises(InputError, match=f"{table_format} table, which include deleted"):
                reader(url)


def test_opaque_object_in_mat_file_is_skipped_with_warning(tmp_path):
    def pack_element(type_code, content):
        return struct.pack("<II", type_code, len(content)) + content + bytes(-len(content) % 8)

    def pack_flags(matlab_class):
        return pack_element(6, struct.pack("<II", matlab_class, 0))

    handle = struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1)
    inner = (
        pack_flags(13)
        + pack_element(5, struct.pack("<ii", 6, 1))
        + pack_element(1, b"")
        + pack_element(6, handle)
    )
    names = b"".join(pack_element(1, name) for name in (b"note", b"MCOS", b"string"))
    scipy.io.savemat(tmp_path / "a.mat", {"X": X, "id": IDS})
    with open(tmp_path / "a.mat", "ab") as file:
        file.write(pack_element(14, pack_flags(17) + names + pack_element(14, inner)))
    with pytest.warns(DasklrrWarning, match="'note' in .* is left out"):
        assert_reads_matrix(tmp_path / "a.mat")


def test_zstd_compressed_h5ad_requires_hdf5plugin(tmp_path):
    """Use subprocesses, since an HDF5 filter stays registered once it has been imported."""
    data = anndata.AnnData(np.ones((500, 20)))
    data.write_h5ad(tmp_path / "a.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    script = f"""from dasklrr.io.readers import open_features
print(open_features({str(tmp_path / "a.h5ad")!r}).read(0, 500).X.sum())"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == 10_000
    script = f"import sys; sys.modules['hdf5plugin'] = None\n{script}"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'needs hdf5plugin; run: pip install "dasklrr[hdf5]"' in failed.stderr


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_the_given_rows_of_a_result_table_are_labels(tmp_path, suffix):
    data, first, new = tmp_path / "x.npy", tmp_path / f"first.{suffix}", tmp_path / "new.csv"
    np.save(data, np.random.default_rng(0).normal(size=(40, 3)) + np.repeat([[9], [-9]], 20, 0))
    (tmp_path / "l.csv").write_text("id,label\n0,a\n1,a\n20,b\n21,b\n")
    pipeline.label(data, tmp_path / "l.csv", first, tmp_path / "run", representation="neighbors")
    with pytest.warns(DasklrrWarning, match="36 inferred labels are left out"):
        assert join_labels(read_labels(first), None, 40).rows.tolist() == [0, 1, 20, 21]
    pipeline.predict(data, tmp_path / "run", new)
    with pytest.raises(InputError, match="all its labels are inferred"):
        read_labels(new)


def write_labels(path, *labels):
    frame = pd.DataFrame({"id": range(len(labels)), "label": labels, "a": 1.5})
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda p: write_labels(p, "cat", "dog", "cat;dog")),
        ("a.csv", lambda p: write_labels(p, "cat", "dog", "dog | cat")),
        ("a.csv", lambda p: write_labels(p, "cat", "dog", "cat, dog")),
        ("a.csv", lambda p: write_labels(p, ["cat"], ["cat", "dog"])),
        ("a.csv", lambda p: write_labels(p, [1], [2], [1, 2])),
        ("a.csv", lambda p: p.write_text("id,label\n0,cat\n0,dog\n")),
        ("a.csv", lambda p: p.write_text("id,label1,label2\n0,cat,dog\n")),
        ("a.parquet", lambda p: write_labels(p, ["cat"], ["cat", "dog"])),
        ("a.npy", lambda p: np.save(p, np.ones((10, 3), int))),
    ],
)
def test_multilabel_file_raises_input_error(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InputError, match="several labels on a row"):
        join_labels(read_labels(tmp_path / name), None, 10)


def test_multilabel_data_raises_but_punctuated_class_names_do_not(tmp_path):
    write_labels(tmp_path / "a.parquet", ["cat"], ["cat", "dog"])
    np.savez(tmp_path / "a.npz", X=X, label=X[:, :2] > 0)
    for name in ("a.parquet", "a.npz"):
        with pytest.raises(InputError, match="several labels on a row"):
            read_source(tmp_path / name, label_column="label")
    names = ["T cell", "T cell, CD4", "(0, 5]", "[5, 10]", "0", "Bacteria;Firmicutes"]
    write_labels(tmp_path / "a.csv", *names)
    assert set(join_labels(read_labels(tmp_path / "a.csv"), None, 10).classes) == set(names)


@pytest.mark.parametrize("content", [b"", b"damaged"])
def test_corrupt_part_without_suffix_raises_input_error(tmp_path, content):
    pq.write_table(pa.table({"a": [1.5], "b": [2.5]}), tmp_path / "000000_0")
    (tmp_path / "000001_0").write_bytes(content)
    with pytest.raises(InputError, match=r"damaged.*'000001_0'"):
        open_features(tmp_path)
