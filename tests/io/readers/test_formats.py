"""Each format round-trips the matrix, ids and labels that its reference library wrote."""

import os
import pickle
import subprocess
import sys
from itertools import pairwise

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.readers import ReadOptions, open_features

N, D = 53, 6
X = (np.random.default_rng(0).integers(-4, 9, (N, D)).clip(0) / 4).astype(np.float32)
IDS = [f"{i:03d}é" for i in range(N)]
LABELS = [("", "NA", "猫")[i % 3] for i in range(N)]
NAMES = [f"f{j}" for j in range(D)]
FRAME = pd.DataFrame(X, columns=NAMES).assign(id=IDS, label=[name or None for name in LABELS])


def write_hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("train/vectors", data=X, **options)
        file["train/ids"], file["train/labels"] = IDS, LABELS


def write_zarr_group(path):
    group = zarr.create_group(path)
    group.create_array("X", data=X, chunks=(10, 2))
    for name, values in (("id", IDS), ("label", LABELS)):
        group.create_array(name, shape=N, dtype=str)[:] = np.array(values, object)


def write_mat73(path, sparse=False):
    """Lay a file out as MATLAB's save -v7.3 does."""

    def write_variable(name, data, matlab_class):
        file.create_dataset(name, data=data).attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return file[name]

    def encode_utf16(text):
        return np.frombuffer(text.encode("utf-16-le"), "<u2")

    with h5py.File(path, "w", userblock_size=512) as file:
        if sparse:
            matrix, group = sp.csc_array(X), file.create_group("fea")
            group.attrs["MATLAB_sparse"] = N
            group["data"] = matrix.data
            group["ir"], group["jc"] = matrix.indices.astype("u8"), matrix.indptr.astype("u8")
        else:
            write_variable("fea", X.T, "single")
        write_variable("ids", np.array([encode_utf16(text) for text in IDS]).T, "char")
        cell_nodes = [
            write_variable(f"#refs#/{i}", encode_utf16(t or "  ")[:, None], "char")
            for i, t in enumerate(LABELS)
        ]
        for cell, text in zip(cell_nodes, LABELS, strict=True):
            cell.attrs["MATLAB_empty"] = int(not text)
        write_variable(
            "labels", np.array([[cell.ref for cell in cell_nodes]], h5py.ref_dtype), "cell"
        )
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def make_anndata(matrix):
    obs = pd.DataFrame({"label": pd.Categorical(FRAME["label"]), "depth": range(N)}, index=IDS)
    return anndata.AnnData(matrix, obs, pd.DataFrame(index=NAMES), obsm={"X_pca": X[:, :2]})


def write_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for part, (start, stop) in enumerate(pairwise([0, 0, *range(3, N + 1, 5)])):
        columns = FRAME.columns[:: 1 if part < 4 else -1]
        FRAME[start:stop][columns].to_parquet(path / f"part.{part}.parquet")


def write_lists(path, dtype):
    columns = {"id": IDS, "label": LABELS, "text": IDS, "vector": pa.array(X.tolist(), dtype)}
    pq.write_table(pa.table(columns), path, row_group_size=20)


def to_object_array(values):
    return np.array(values, object)


MATRIX_WRITERS = {
    "c.npy": lambda p: np.save(p, X),
    "fortran.npy": lambda p: np.save(p, np.asfortranarray(X)),
    "big-endian.npy": lambda p: np.save(p, X.astype(">f4")),
    "fortran.npz": lambda p: np.savez(p, np.asfortranarray(X)),
    "csr.npz": lambda p: sp.save_npz(p, sp.csr_array(X)),
    "csc.npz": lambda p: sp.save_npz(p, sp.csc_matrix(X)),
    "coo.npz": lambda p: sp.save_npz(p, sp.coo_array(X)),
    "2.zarr": lambda p: zarr.create_array(p, data=X, chunks=(20, D), zarr_format=2),
    "sharded": lambda p: zarr.create_array(p, data=X, chunks=(4, D), shards=(16, D)),
    "sparse.mat": lambda p: scipy.io.savemat(p, {"A": sp.csc_matrix(X)}),
    "savetxt.txt": lambda p: np.savetxt(p, X),
    "savetxt.csv": lambda p: np.savetxt(p, X, delimiter=",", header=",".join(NAMES)),
    "pandas.csv": lambda p: pd.DataFrame(X).to_csv(p, index=False),
}
LABELLED_WRITERS = {
    "a.npz": lambda p: np.savez_compressed(p, vectors=X, ids=IDS, labels=LABELS, version=2),
    "group.zarr": write_zarr_group,
    "plain.h5": write_hdf5,
    "chunked.hdf5": lambda p: write_hdf5(p, chunks=(16, 2), compression="gzip"),
    "rows.mat": lambda p: scipy.io.savemat(
        p, {"fea": X, "id": IDS, "label": to_object_array(LABELS)}
    ),
    "columns.mat": lambda p: scipy.io.savemat(
        p, {"X": X.T, "id": IDS, "label": to_object_array(LABELS)}
    ),
    "73.mat": write_mat73,
    "73-sparse.mat": lambda p: write_mat73(p, sparse=True),
    "dense.h5ad": lambda p: make_anndata(X).write_h5ad(p),
    "csr.h5ad": lambda p: make_anndata(sp.csr_matrix(X)).write_h5ad(p),
    "csc.h5ad": lambda p: make_anndata(sp.csc_matrix(X)).write_h5ad(p),
    "anndata.zarr": lambda p: make_anndata(sp.csr_matrix(X)).write_zarr(p),
    "a.parquet": lambda p: FRAME.to_parquet(p, row_group_size=12),
    "index.parquet": lambda p: FRAME.set_index("id").rename_axis(None).to_parquet(p),
    "parts": write_parts,
    "list.parquet": lambda p: write_lists(p, pa.list_(pa.float32())),
    "fixed.parquet": lambda p: write_lists(p, pa.list_(pa.float32(), D)),
    "a.csv": lambda p: FRAME.to_csv(p, index=False),
    "index.CSV": lambda p: FRAME.set_index("id").rename_axis(None).to_csv(p),
    "a.tsv.gz": lambda p: FRAME.to_csv(p, sep="\t"),
    "a.csv.bz2": lambda p: FRAME.to_csv(p),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    for name, write in (MATRIX_WRITERS | LABELLED_WRITERS).items():
        write(directory / name)
    return directory


def read_all(path, rows=7, **options):
    """Read a file as the workers do: a pickled source, one row range at a time."""
    source = pickle.loads(pickle.dumps(open_features(path, ReadOptions(**options))))
    batches = [
        batch
        for row_range in source.plan_read_ranges(rows)
        for batch in source.iter_batches(rows, *row_range)
    ]
    assert {len(batch.X) for batch in batches[:-1]} <= {rows}
    ids = [v.as_py() for batch in batches for v in batch.ids] if source.has_ids else None
    labels = [v.as_py() for batch in batches for v in batch.labels] if source.has_labels else None
    return np.concatenate([batch.X for batch in batches]), ids, labels


@pytest.mark.parametrize("name", MATRIX_WRITERS | LABELLED_WRITERS)
def test_format_round_trips(directory, name):
    matrix, *texts = read_all(directory / name)
    assert_array_equal(matrix, X)
    assert texts == ([IDS, LABELS] if name in LABELLED_WRITERS else [None, None])
    source = open_features(directory / name)
    assert (source.n_features, source.n_rows or N) == (D, N)
    assert source.read(0, 1).X.dtype == (np.float32 if source.n_rows else np.float64)


@pytest.mark.parametrize("name", ["c.npy", "csr.npz", "2.zarr", "chunked.hdf5", "parts", "a.csv"])
@given(rows=st.integers(1, N + 5), start=st.integers(0, N - 1))
def test_result_is_invariant_to_batch_size_and_range(directory, name, rows, start):
    assert_array_equal(read_all(directory / name, rows)[0], X)
    assert_array_equal(
        open_features(directory / name).read(start, start + rows).X, X[start:][:rows]
    )


@pytest.mark.parametrize("name", MATRIX_WRITERS | LABELLED_WRITERS)
def test_format_round_trips_on_s3(directory, name, s3, s3_upload):
    matrix, ids, _ = read_all(s3_upload(directory / name, f"{s3}/my files é/{name}"), rows=30)
    assert_array_equal(matrix, X)
    assert ids == (IDS if name in LABELLED_WRITERS else None)


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("c.npy", [0, 8, 16, 24, 32, 40, 48]),
        ("a.parquet", [0, 16, 24, 40, 48]),  # groups of 12
        ("2.zarr", [0, 24, 40]),  # chunks of 20
        *[(name, [0]) for name in ("index.parquet", "a.csv", "a.npz", "csc.h5ad", "rows.mat")],
    ],
)
def test_read_ranges_align_with_stored_chunks(directory, name, starts):
    assert [start for start, _ in open_features(directory / name).plan_read_ranges(8)] == starts


@pytest.mark.parametrize("name", ["c.npy", "csr.npz", "2.zarr", "sparse.mat", "73.mat", "plain.h5"])
def test_samples_columns_transposes_the_matrix(directory, name):
    ignored = ("ids",)  # they name the rows
    assert_array_equal(
        read_all(directory / name, 4, samples="columns", ignore_columns=ignored)[0], X.T
    )


def test_anndata_elements_are_selected_by_name(directory):
    assert open_features(directory / "csr.h5ad").feature_names == tuple(NAMES)
    matrix, ids, labels = read_all(directory / "csr.h5ad", key="X_pca", label_column="depth")
    assert_array_equal(matrix, X[:, :2])
    assert (ids, labels) == (IDS, [str(i) for i in range(N)])


def test_wide_mat_without_a_hint_warns(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"X": X.T})
    with pytest.warns(DasklrrWarning, match="--samples columns"):
        assert open_features(tmp_path / "a.mat").n_rows == D


@pytest.mark.parametrize("rows", [slice(10, None), slice(None, None, -1), [5, 3, 30]])
def test_pandas_index_gives_the_ids(tmp_path, rows):
    frame = FRAME[NAMES].iloc[rows]
    frame.to_parquet(tmp_path / "a.parquet")
    matrix, ids, _ = read_all(tmp_path / "a.parquet")
    assert_array_equal(matrix, X[rows])
    assert ids == [str(i) for i in frame.index]


def test_parquet_dtypes_and_nulls_are_converted(tmp_path):
    columns = {"id": [7.0, 1e12], "a": [1, None], "b": [True, False], "c": np.float16([0.5, 2])}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    matrix, ids, _ = read_all(tmp_path / "a.parquet")
    assert_array_equal(matrix, [[1, 1, 0.5], [np.nan, 0, 2]])
    assert ids == ["7", "1000000000000"]


def test_minus_one_in_an_array_is_unlabelled_unless_it_is_a_sign(tmp_path):
    for y, expected in (([-1, 0, 1], ["", "0", "1"]), ([-1, 1, 1], ["-1", "1", "1"])):
        np.savez(tmp_path / "a.npz", X=X[:3], y=y)
        assert read_all(tmp_path / "a.npz", label_column="y")[2] == expected


def test_features_are_matched_by_name_for_prediction(directory):
    source = open_features(directory / "a.csv")
    assert_array_equal(
        source.align_features(D, [n.upper() for n in NAMES[::-1]]).read(0, N).X, X[:, ::-1]
    )
    assert_array_equal(source.align_features(D, None).read(0, N).X, X)
    for width, names, message in [
        (D, [*NAMES[1:], "other"], "lacks 'other'"),
        (D - 1, NAMES[1:], "not fitted on 'f0'"),
        (D + 1, None, "has 6 features"),
    ]:
        with pytest.raises(InputError, match=message):
            source.align_features(width, names)


class UnpickleDetector:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def write_truncated(path, write):
    write(path)
    os.truncate(path, path.stat().st_size - 30)


def write_invalid_indices(path):
    np.savez(path, format="csr", shape=[1, 2], data=[1.0], indices=[10**6], indptr=[0, 1])


def write_pandas_hdf5(path):
    with h5py.File(path, "w") as file:
        file["frame/block0_values"] = X
        file["frame"].attrs["pandas_type"] = "frame"


def write_columns(path, **columns):
    pq.write_table(pa.table(columns), path)


def write_mismatched_parts(path):
    write_parts(path)
    write_columns(path / "part.99.parquet", other=[1.0])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda p: None, "does not exist"),
        ("a.npy", lambda p: p.touch(), "is empty"),
        ("a.pkl", lambda p: p.write_bytes(pickle.dumps(UnpickleDetector())), "not in a format"),
        ("a.npy", lambda p: p.write_bytes(pickle.dumps(UnpickleDetector())), "cannot read"),
        ("a.npy", lambda p: np.save(p, to_object_array([[UnpickleDetector()]])), "pickled"),
        (
            "a.npz",
            lambda p: np.savez(p, X=X, ids=to_object_array([UnpickleDetector()] * N)),
            "pickled",
        ),
        ("a.npy", lambda p: np.save(p, X[0]), r"shape \(6,\)"),
        ("a.npy", lambda p: np.save(p, np.ones((4, 3, 3))), "reshape"),
        ("a.npy", lambda p: np.save(p, X[:0]), "no rows"),
        ("a.npy", lambda p: np.save(p, X * 1j), "complex64"),
        ("a.npy", lambda p: write_truncated(p, MATRIX_WRITERS["c.npy"]), "truncated"),
        ("a.csv.gz", lambda p: write_truncated(p, FRAME.to_csv), "cannot read"),
        ("a.parquet", lambda p: write_truncated(p, FRAME.to_parquet), "cannot read"),
        ("a.h5", lambda p: write_truncated(p, write_hdf5), "cannot read"),
        ("a.npz", lambda p: np.savez(p, train=X, test=X), "'train', 'test' with --key"),
        ("a.npz", lambda p: np.savez(p, X=X.T, labels=LABELS), "--samples columns"),
        ("a.npz", lambda p: np.savez(p, X=X, ids=IDS[1:]), "52 values for 53 samples"),
        ("a.npz", write_invalid_indices, "indices"),
        ("a.parquet", lambda p: write_columns(p, a=[1.0], name=["x"]), "'name' .* not numbers"),
        ("a.parquet", lambda p: write_columns(p, a=[1.0], sample_id=[5]), "--id-column"),
        ("a.parquet", lambda p: write_columns(p, v=[[1.0, 2.0], [1.0]]), "row 1 .* 1 values"),
        ("a.parquet", lambda p: write_columns(p, v=[[1.0, 2.0], None]), "row 1 .* 0 values"),
        ("a.parquet", lambda p: write_columns(p, v=[[1.0]], w=[[2.0]]), "--key"),
        ("a.parquet", lambda p: write_columns(p, n=range(N), a=X[:, 0]), "'n' .* counts the rows"),
        ("a.h5", write_pandas_hdf5, "to_parquet"),
        ("parts", write_mismatched_parts, "parts of one table"),
    ],
)
def test_invalid_file_raises_single_line_input_error(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message) as caught:
        read_all(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_too_many_features_raise_limit_error_on_open(tmp_path):
    sp.save_npz(tmp_path / "a.npz", sp.csr_array((3, 5_000_001)))
    np.save(tmp_path / "a.npy", np.zeros((3, 100_001), bool))
    for name, limit in ("a.npz", "5,000,000"), ("a.npy", "100,000"):
        with pytest.raises(LimitError, match=f"limit is {limit}"):
            open_features(tmp_path / name)


def test_missing_extra_names_the_install_command(directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r'pip install "dasklrr\[hdf5\]"'):
        open_features(directory / "plain.h5")


def test_fingerprint_depends_on_contents_and_options(tmp_path):
    path = tmp_path / "a.zarr"
    array = zarr.create_array(path, data=X, chunks=(10, D))
    before = open_features(path).fingerprint
    assert open_features(path).fingerprint == before
    assert open_features(path, ReadOptions(samples="columns")).fingerprint != before
    array[40, 0] = 9
    assert open_features(path).fingerprint != before


def test_common_formats_load_no_heavy_library(directory, tmp_path):
    script = f"""
import sys, pyarrow
from dasklrr.io.labels import join_labels, read_labels
from dasklrr.io.readers import open_features
from dasklrr.io.table import validate_output, write_table
for name in ("c.npy", "a.npz", "list.parquet", "a.parquet", "a.csv"):
    batch = open_features({str(directory)!r} + "/" + name).read(0, {N})
for out in ({str(tmp_path / "t.csv")!r}, {str(tmp_path / "t.parquet")!r}):
    table = pyarrow.record_batch([batch.ids, batch.labels], ["id", "label"])
    write_table(validate_output(out), [table])
    join_labels(read_labels(out), [batch.ids], {N})
print(*{{"pandas", "scipy", "h5py", "zarr", "obstore", "openpyxl"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
