"""AnnData and 10x inputs give the values and names that anndata and scanpy read."""

import gzip
import shutil
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.io
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from dasklrr import pipeline
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io.readers import ReadOptions, open_features
from tests.support.readers import read_by_ranges

pytestmark = pytest.mark.filterwarnings("error::dasklrr.errors.DasklrrWarning")

CLASS_INDICES = np.arange(60) % 2
COUNTS = np.random.default_rng(0).poisson(
    np.array([[20] * 3 + [1] * 3, [1] * 3 + [20] * 3])[CLASS_INDICES]
)
X = COUNTS.astype(np.float32)
BARCODES = [f"AAC{i}-1" for i in range(len(X))]
GENES = ["Cd4", "CD4", "MT-Co1", "NA", "Actb", "Xist"]
CLASSES = np.array(["B", "T"])[CLASS_INDICES].tolist()
LABELS = CLASSES[:10] + [""] * 50
SETTINGS = {"representation": "neighbors", "scaling": "unit"}


def make_anndata(matrix=X):
    obs = pd.DataFrame({"label": pd.Categorical([name or None for name in LABELS])}, BARCODES)
    return anndata.AnnData(matrix, obs, pd.DataFrame(index=GENES))


def write_anndata(adata, path, **options):
    (adata.write_h5ad if path.suffix == ".h5ad" else adata.write_zarr)(path, **options)
    return path


def assert_equals_reference(path, **options):
    matrix, *names = read_by_ranges(path, **options)
    assert_array_equal(matrix, X)
    assert names == [BARCODES, LABELS, GENES]


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize("options", [{}, {"compat": "0.14"}])
def test_anndata_layouts_round_trip(tmp_path, name, options):
    adata = make_anndata(sp.csr_matrix(X))
    adata.obs_names.name = "barcode"
    adata.layers["counts"], adata.raw = X, adata
    adata.obs["nullable"] = pd.array([None, *range(59)], "Int64")
    adata.obs["text"] = pd.array([None, *BARCODES[1:]], "string")
    path = write_anndata(adata, tmp_path / name, **options)
    for key in (None, "layers/counts", "counts", "raw/X"):
        assert_equals_reference(path, key=key, id_column="barcode")
    assert read_by_ranges(path, label_column="nullable")[2] == ["", *map(str, range(59))]
    assert read_by_ranges(path, label_column="text")[2] == ["", *BARCODES[1:]]
    assert len(open_features(path).plan_read_ranges(7)) > 1


def test_obs_column_name_may_contain_a_slash(tmp_path):
    adata = make_anndata()
    adata.obs["T/label"] = CLASSES
    path = write_anndata(adata, tmp_path / "a.h5ad", compat="0.14")
    assert_equals_reference(path)
    assert read_by_ranges(path, label_column="T/label")[2] == CLASSES


def test_a_task_reads_only_its_rows_of_obs(tmp_path, monkeypatch):
    source = open_features(write_anndata(make_anndata(), tmp_path / "a.h5ad", compat="0.14"))
    lengths, get_item = [], h5py.Dataset.__getitem__

    def record_length(*args, **kwargs):
        lengths.append(len(values := get_item(*args, **kwargs)))
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", record_length)
    assert source.read(7, 14).labels.to_pylist() == LABELS[7:14]
    assert max(lengths) == 7


def test_fixed_length_string_attributes_are_decoded(tmp_path):
    def convert_attributes(name, node):
        for key, value in node.attrs.items():
            if isinstance(value, str) or getattr(value, "dtype", None) == np.dtype(object):
                node.attrs[key] = np.array(value, "S")

    path = write_anndata(make_anndata(sp.csr_matrix(X)), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        convert_attributes("/", file)
        file.visititems(convert_attributes)
    assert_equals_reference(path)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_anndata_0_7_layout_round_trips(tmp_path, name):
    path, is_zarr = tmp_path / name, name == "a.zarr"
    root = zarr.create_group(path, zarr_format=2) if is_zarr else h5py.File(path, "w")
    codes = np.array([{"": -1, "B": 0, "T": 1}[label] for label in LABELS], np.int8)
    arrays = {"X": X, "obsm/X_pca": X, "obs/label": codes, "obs/_index": BARCODES}
    for key, values in (
        arrays | {"obs/__categories/label": ["B", "T"], "var/_index": GENES}
    ).items():
        root[key] = np.array(values) if is_zarr else values
    for axis, columns in (("obs", ["label"]), ("var", [])):
        root[axis].attrs.update({"_index": "_index", "column-order": columns})
        root[axis].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
    root["obs/label"].attrs["categories"] = (
        "__categories/label" if is_zarr else root["obs/__categories/label"].ref
    )
    if not is_zarr:
        root.close()
    assert_equals_reference(path)


def test_obs_takes_precedence_over_an_obsm_frame(tmp_path):
    adata = make_anndata()
    adata.obsm["votes"] = pd.DataFrame({"label": CLASSES[::-1]}, BARCODES)
    path = write_anndata(adata, tmp_path / "a.h5ad")
    assert_equals_reference(path)
    assert_equals_reference(path, label_column="label", show=("label",))
    assert read_by_ranges(path, label_column="obsm/votes/label")[2] == CLASSES[::-1]


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_numeric_obsm_frame_is_read_by_key(tmp_path, name):
    adata = make_anndata()
    adata.obs_names.name = "barcode"
    frame = pd.DataFrame(X[::-1], adata.obs_names, [*GENES[2:], "b", "a"])
    adata.obsm["scores"], adata.obsm["mixed"] = frame, frame.assign(note=CLASSES)
    path = write_anndata(adata, tmp_path / name)
    assert_equals_reference(path)
    for key in ("obsm/scores", "scores"):
        matrix, *names = read_by_ranges(path, key=key)
        assert_array_equal(matrix, X[::-1], strict=True)
        assert names == [BARCODES, LABELS, list(frame.columns)]
    options = {"key": "scores", "label_column": "obsm/scores/a", "ignore_columns": ("b",)}
    assert_array_equal(read_by_ranges(path, **options)[0], X[::-1, :4])
    with pytest.raises(InputError, match=r"'obsm/mixed' .* column 'note'"):
        read_by_ranges(path, key="obsm/mixed")


def test_inferred_labels_of_an_anndata_result_are_excluded(tmp_path):
    path, result = write_anndata(make_anndata(), tmp_path / "a.h5ad"), tmp_path / "result.h5ad"
    pipeline.label(path, None, result, **SETTINGS)
    with pytest.warns(DasklrrWarning, match="50 inferred labels are left out") as caught:
        pipeline.label(result, None, tmp_path / "b.csv", label_column="dasklrr_label", **SETTINGS)
    assert sum(warning.category is DasklrrWarning for warning in caught) == 1
    assert pd.read_csv(tmp_path / "b.csv")["status"].tolist() == ["given"] * 10 + ["inferred"] * 50
    adata = anndata.read_h5ad(result)
    adata.obs["reviewed"] = CLASSES
    assert read_by_ranges(write_anndata(adata, path), label_column="reviewed")[2] == CLASSES


def test_missing_anndata_names_the_extra(tmp_path, monkeypatch):
    path = write_anndata(make_anndata(), tmp_path / "a.zarr")
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(InputError, match=r"dasklrr\[anndata\]"):
        open_features(path)


@pytest.mark.parametrize("key", ["raw/X", "layers/counts"])
def test_predict_inherits_the_key_and_matches_genes(tmp_path, key):
    def write_counts(path, genes):
        adata = make_anndata()[:, genes].copy()
        adata.layers["counts"], adata.raw = adata.X.copy(), adata.copy()
        adata.X = adata.X[::-1].copy()
        return write_anndata(adata[:, :4].copy() if key == "raw/X" else adata, path)

    store, output_path = tmp_path / "run.zarr", tmp_path / "new.csv"
    fitted = write_counts(tmp_path / "a.h5ad", GENES)
    pipeline.label(fitted, None, tmp_path / "run.csv", key=key, **SETTINGS)
    np.savez(tmp_path / "b.npz", vectors=X)
    for path in (write_counts(tmp_path / "b.zarr", GENES[::-1]), tmp_path / "b.npz"):
        pipeline.predict(path, store, output_path)
        assert pd.read_csv(output_path)["label"].tolist() == CLASSES
    with pytest.raises(InputError, match=f"no single array '{key}'"):
        pipeline.predict(write_anndata(make_anndata(), tmp_path / "c.zarr"), store, output_path)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_ignored_genes_are_dropped(tmp_path, convert):
    path = write_anndata(make_anndata(convert(X)), tmp_path / "a.h5ad")
    matrix, *_, names = read_by_ranges(path, ignore_columns=("CD4", "xist"))
    assert_array_equal(matrix, X[:, [0, 2, 3, 4]])
    assert names == ["Cd4", "MT-Co1", "NA", "Actb"]
    with pytest.warns(DasklrrWarning, match="no column 'Gapdh' to ignore"):
        open_features(path, ReadOptions(ignore_columns=("Gapdh", "label")))
    # Release 0.2.0 fitted on the ignored genes too.
    source = open_features(path, ReadOptions(ignore_columns=("Xist",)), fitted_features=GENES)
    assert source.feature_names == tuple(GENES)
    with pytest.raises(InputError, match="not fitted on 'Cd4', 'Xist' of"):
        source.align_features(4, GENES[1:5])
    with pytest.raises(InputError, match="lacks 'Gapdh',"):
        source.align_features(2, ["actb", "Gapdh"])


SYMBOLS = ["CD4", "TBCE", "TBCE", "NA", "007", "CD4_TotalSeqB"]
GENE_IDS = [f"ENSG{i}" for i in range(6)]
FEATURE_TYPES = ["Gene Expression"] * 5 + ["Antibody Capture"]


def write_10x_directory(path, version, suffix, prefix=""):
    path.mkdir(exist_ok=True)
    columns = [GENE_IDS, SYMBOLS, FEATURE_TYPES][:version]
    tables = {"barcodes": [BARCODES], "genes" if version == 2 else "features": columns}
    open_file = gzip.open if suffix else open
    for name, table in tables.items():
        with open_file(path / f"{prefix}{name}.tsv{suffix}", "wt") as file:
            file.writelines("\t".join(row) + "\n" for row in zip(*table, strict=True))
    with open_file(path / f"{prefix}matrix.mtx{suffix}", "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(COUNTS.T))
    return path


def write_10x_hdf5(path, group_names):
    matrix = sp.csc_array(COUNTS.T.astype(np.int32))
    v3 = {"features/name": SYMBOLS, "features/id": GENE_IDS, "features/feature_type": FEATURE_TYPES}
    with h5py.File(path, "w") as file:
        for name in group_names:
            texts = v3 if name == "matrix" else {"genes": GENE_IDS, "gene_names": SYMBOLS}
            for key, values in (texts | {"barcodes": BARCODES}).items():
                file[f"{name}/{key}"] = np.array(values, "S")
            for key in ("data", "indices", "indptr", "shape"):
                file[f"{name}/{key}"] = getattr(matrix, key)
    return path


def assert_equals_scanpy(path, expected, **options):
    expected.var_names_make_unique()
    matrix, ids, _, names = read_by_ranges(path, **options)
    assert_array_equal(matrix, expected.X.toarray(), strict=True)
    assert (ids, names) == (list(expected.obs_names), list(expected.var_names))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_10x_directory_equals_scanpy(tmp_path, version, suffix):
    reference = write_10x_directory(tmp_path / "reference", version, "")
    expected = scanpy.io.read_10x_mtx(reference, compressed=False)
    path = write_10x_directory(tmp_path / "geo", version, suffix, "GSM1_")
    assert_equals_scanpy(path, expected)
    for samples in (None, "columns"):
        assert_equals_scanpy(path / f"GSM1_matrix.mtx{suffix}", expected, samples=samples)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("groups", [["matrix"], ["hg19"], ["hg19", "mm10"]])
def test_10x_hdf5_equals_scanpy(tmp_path, groups):
    path, genome = write_10x_hdf5(tmp_path / "a.h5", groups), groups[1] if groups[1:] else None
    assert_equals_scanpy(path, scanpy.io.read_10x_h5(path, genome=genome), key=genome)
    assert len(open_features(path, ReadOptions(key=genome)).plan_read_ranges(7)) > 1


def test_10x_on_s3_equals_scanpy(tmp_path, s3, s3_upload):
    expected = scanpy.io.read_10x_mtx(path := write_10x_directory(tmp_path / "a", 3, ".gz"))
    url = s3_upload(path, f"{s3}/a")
    hdf5_url = s3_upload(write_10x_hdf5(tmp_path / "a.h5", ["matrix"]), f"{s3}/a.h5")
    for data in (url, f"{url}/matrix.mtx.gz", hdf5_url):
        assert_equals_scanpy(data, expected)


def test_10x_annotation_files_are_fingerprinted_and_validated(tmp_path):
    path = write_10x_directory(tmp_path, 3, "")
    source = open_features(path / "matrix.mtx")
    (path / "barcodes.tsv").write_text("\n".join(BARCODES[::-1]))
    assert open_features(path / "matrix.mtx").fingerprint != source.fingerprint
    with pytest.raises(InputError, match=r"cannot read .*barcodes\.tsv"):
        list(source.iter_batches(7))
    (path / "barcodes.tsv").write_text("\n".join(["barcode", *BARCODES]))
    with pytest.raises(InputError, match=r"barcodes\.tsv has 61"):
        open_features(path)
    (path / "barcodes.tsv").unlink()
    with pytest.raises(InputError, match=r"needs barcodes\.tsv"):
        open_features(path)
    shutil.copy(path / "matrix.mtx", path / "raw_matrix.mtx")
    with pytest.raises(InputError, match="several 10x matrices"):
        open_features(path)


def test_10x_input_is_not_copied_as_anndata(tmp_path):
    with pytest.raises(InputError, match="not AnnData"):
        pipeline.cluster(write_10x_hdf5(tmp_path / "a.h5", ["matrix"]), 2, out=tmp_path / "b.h5ad")
