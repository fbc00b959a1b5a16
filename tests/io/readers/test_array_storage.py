"""HDF5 data in other files, unwritten zarr chunks, and bool matrices."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from dasklrr import pipeline
from dasklrr.blocks import as_row_blocks
from dasklrr.errors import InputError
from dasklrr.io.readers import ReadOptions, open_features

X = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)


def read_matrix(path, **options):
    source = open_features(path, ReadOptions(**options))
    return np.concatenate(
        [
            b.X
            for row_range in source.plan_read_ranges(7)
            for b in source.iter_batches(7, *row_range)
        ]
    )


def write_source(path, values):
    if path.suffix == ".bin":
        values.tofile(path)
    else:
        with h5py.File(path, "w") as file:
            file["values"] = values


def write_virtual(path, source_name, key="X"):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(source_name, "values", X.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset(key, layout)


def write_referring_file(path, reference_type):
    """Write an HDF5 file at `path` whose matrix is in another file, and return that file's path."""
    source = path.with_name("source.bin" if reference_type == "storage" else "source.h5")
    write_source(source, X)
    if reference_type == "virtual":
        write_virtual(path, source.name)
    elif reference_type == "moved":
        write_virtual(path, f"/no/such/directory/{source.name}")
    elif reference_type == "nested":
        write_virtual(path.with_name("middle.h5"), str(source), "values")
        write_virtual(path, "middle.h5")
    else:
        if reference_type == "anndata":
            anndata.AnnData(shape=X.shape).write_h5ad(path)
        with h5py.File(path, "a") as file:
            if reference_type == "storage":
                file.create_dataset("X", X.shape, X.dtype, external=str(source))
            else:
                file["X"] = h5py.ExternalLink(source.name, "values")
    return source


@pytest.mark.parametrize(
    "reference_type", ["virtual", "moved", "nested", "link", "anndata", "storage"]
)
def test_hdf5_sources_are_fingerprinted(tmp_path, reference_type):
    source_path = write_referring_file(path := tmp_path / "a.h5", reference_type)
    assert_array_equal(read_matrix(path), X)
    source = open_features(path)
    assert open_features(path).fingerprint == source.fingerprint
    write_source(source_path, X[::-1])
    assert open_features(path).fingerprint != source.fingerprint
    assert_array_equal(read_matrix(path), X[::-1])
    with pytest.raises(InputError, match=f"cannot read .*{source_path.name}"):
        list(source.iter_batches(7))
    source_path.unlink()
    with pytest.raises(InputError, match="does not exist"):
        source.read(0, 7)
    with pytest.raises(
        InputError, match="cannot read" if reference_type in ("link", "anndata") else "missing"
    ):
        open_features(path)


@pytest.mark.parametrize("reference_type", ["virtual", "storage"])
def test_incomplete_hdf5_source_raises_input_error(tmp_path, reference_type):
    source_path = write_referring_file(tmp_path / "a.h5", reference_type)
    if reference_type == "storage":
        write_source(source_path, X[:30])
    else:
        h5py.File(source_path, "w").close()
    with pytest.raises(InputError, match="missing or truncated"):
        open_features(tmp_path / "a.h5")


@pytest.mark.parametrize("reference_type", ["virtual", "storage"])
def test_remote_hdf5_with_external_sources_raises_input_error(
    tmp_path, s3, s3_upload, reference_type
):
    write_referring_file(tmp_path / "a.h5", reference_type)
    with pytest.raises(InputError, match="only open on a local disk"):
        open_features(s3_upload(tmp_path / "a.h5", f"{s3}/a.h5"))


@pytest.mark.parametrize("fill_value", [0, -1, np.nan])
@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (10, 24)},
        {"chunks": (10, 3), "zarr_format": 2},
        {"chunks": (10, 1)},
        {"chunks": (5, 3), "shards": (20, 9)},
    ],
)
def test_rows_of_unwritten_chunks_are_zero(tmp_path, layout, fill_value):
    path, values = tmp_path / "a.zarr", np.tile(X, 3)
    column_count = 18 * (layout["chunks"][1] < 24)
    array = zarr.create_array(path, shape=values.shape, dtype="f4", fill_value=fill_value, **layout)
    array[10:30], array[40:] = values[10:30], values[40:]
    array[30:40, :column_count] = values[30:40, :column_count]
    expected = values.copy()
    expected[:10] = expected[30:40] = 0
    assert_array_equal(read_matrix(path), expected)
    assert_array_equal(as_row_blocks(array, 7).gather(), expected)


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_unwritten_chunk_of_low_dimensional_data_raises(tmp_path, fill_value):
    options = {"shape": X.shape, "chunks": (10, 8), "dtype": "f4", "fill_value": fill_value}
    zarr.create_array(path := tmp_path / "a.zarr", **options)[:40] = X[:40]
    with pytest.raises(InputError, match="rows 40 to 49 of the zarr array lie in an unwritten"):
        read_matrix(path)


def make_valid_matrices():
    rng = np.random.default_rng(1)
    counts, weights = rng.poisson(0.3, X.shape), np.abs(X) * (rng.random(X.shape) < 0.3)
    counts[:20, :4] = weights[:20, :4] = 0
    written_zeros = X.copy()
    written_zeros[6:8, :4] = written_zeros[10, :4] = 0
    return {
        "counts": (counts, 0),
        "weights": (weights, 0),
        "mostly the fill value": (weights + 1, 1),
        "block diagonal": (scipy.linalg.block_diag(X[:30, :4], X[30:, :4]), 0),
        "padding": (np.c_[X[:, :4], np.zeros((60, 4))], 0),
        "indicators": (np.c_[X[:, :4], np.repeat([[0] * 4, [1] * 4], 30, axis=0)], 0),
        "one constant feature": (np.c_[X[:, :4], X[:, 4] * (np.arange(60) < 40)], 0),
        "zeros in a written chunk": (written_zeros, 0),
    }


@pytest.mark.parametrize("name", make_valid_matrices())
def test_legitimately_omitted_chunks_read_unchanged(tmp_path, name):
    values, fill_value = make_valid_matrices()[name]
    array = zarr.create_array(tmp_path / "a", data=values, chunks=(10, 4), fill_value=fill_value)
    assert_array_equal(read_matrix(tmp_path / "a"), values)
    assert_array_equal(as_row_blocks(array, 7).gather(), values)


WRITERS = {
    "a.npy": np.save,
    "a.npz": np.savez,
    "csr.npz": lambda path, values: sp.save_npz(path, sp.csr_array(values)),
    "a.zarr": lambda path, values: zarr.create_array(path, data=values, chunks=(10, 4)),
    "a.h5": write_source,
    "a.mat": lambda path, values: scipy.io.savemat(path, {"X": values}),
    "a.h5ad": lambda path, values: anndata.AnnData(sp.csc_matrix(values)).write_h5ad(path),
    "a.parquet": lambda path, values: pd.DataFrame(values).add_prefix("f").to_parquet(path),
    "a.feather": lambda path, values: pd.DataFrame(values).add_prefix("f").to_feather(path),
    "list.parquet": lambda path, values: pq.write_table(pa.table({"v": list(values)}), path),
    "a.csv": lambda path, values: pd.DataFrame(values).add_prefix("f").to_csv(path, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_bool_reads_as_uint8(tmp_path, name):
    for dtype in ("bool", "uint8"):
        WRITERS[name](tmp_path / f"{dtype}-{name}", (X > 0).astype(dtype))
    matrix = read_matrix(tmp_path / f"bool-{name}")
    assert_array_equal(matrix, X > 0)
    assert_array_equal(matrix, read_matrix(tmp_path / f"uint8-{name}"), strict=True)


def test_rerun_ingests_changed_virtual_source(tmp_path, each_executor):
    source_path = write_referring_file(tmp_path / "a.h5", "virtual")
    for values in (X, X[::-1]):
        write_source(source_path, values)
        pipeline.ingest(tmp_path / "a.h5", tmp_path / "run.zarr")
        assert_array_equal(pipeline.open_run(tmp_path / "run.zarr").data.X.rows().gather(), values)
