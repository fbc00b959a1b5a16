import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from dasklrr import pipeline
from dasklrr.errors import DasklrrError, DasklrrWarning, InputError
from dasklrr.io import permissions
from dasklrr.pipeline.suggest import suggest

pytestmark = pytest.mark.filterwarnings("ignore:no label reaches")

BLOB = np.repeat(np.arange(3), 40)
NAMES = ["=1+1", "007", "new"]


def run_label(directory, *more_files):
    files = [directory / "labels.csv", *more_files]
    settings = {"representation": "neighbors", "scaling": "none", "id_column": "name"}
    return pipeline.label(directory / "data.csv", files, directory / "out.csv", **settings)


@pytest.fixture
def directory(tmp_path):
    """A run with two labelled blobs and an unreached third."""
    X = 30 * np.eye(3)[BLOB] + np.random.default_rng(0).normal(size=(120, 3))
    frame = pd.DataFrame(X, columns=list("abc")).assign(name=[f"{i:04}" for i in range(120)])
    frame.to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "labels.csv").write_text("name,label\n0000,=1+1\n0040,007\n")
    assert run_label(tmp_path)["n_unreached"] == 40
    return tmp_path


def test_filled_table_is_a_label_file_and_is_never_replaced(directory):
    out = directory / "next.csv"
    suggest(directory / "out.zarr", 3, out)
    assert suggest(directory / "out.zarr", 6, out)["n_unreached"] >= 1
    table = pd.read_csv(out, dtype=str)
    blobs = BLOB[table.name.astype(int)]
    assert (len(table), blobs[0], table.label.count()) == (6, 2, 0)
    assert table.guess.fillna("").tolist() == [["'=1+1", "007", ""][blob] for blob in blobs]

    table.assign(label=np.take(NAMES, blobs)).to_csv(out, index=False, sep=";")
    filled = out.read_bytes()
    with pytest.raises(InputError, match="may hold labels"):
        suggest(directory / "out.zarr", 6, out)
    assert out.read_bytes() == filled

    summary = run_label(directory, out)
    assert (summary["n_labels"], summary["n_classes"], summary["n_unreached"]) == (8, 3, 0)
    assert summary["stages"]["graph"]["reused"]


def test_xlsx_cells_are_text_and_can_be_read_as_labels(directory):
    out = directory / "next.xlsx"
    suggest(directory / "out.zarr", 30, out)
    book = openpyxl.load_workbook(out)
    rows = list(book.active.iter_rows(min_row=2))
    assert {(row[2].value, row[2].data_type) for row in rows if row[2].value} == {
        ("=1+1", "s"),
        ("007", "s"),
    }
    assert {(len(row[0].value), row[1].number_format) for row in rows} == {(4, "@")}
    rows[0][1].value = "new"
    book.save(out)
    assert run_label(directory, out)["n_unreached"] == 0


def test_other_files_are_not_overwritten(directory):
    (directory / "notes.csv").write_bytes("id,label\n1,é\n".encode("cp1252"))
    for name in ("labels.csv", "data.csv", "out.csv", "notes.csv"):
        before = (directory / name).read_bytes()
        with pytest.raises(InputError, match="another --out"):
            suggest(directory / "out.zarr", 3, directory / name)
        assert (directory / name).read_bytes() == before


def test_warning_names_ids_without_leading_zeros(directory):
    (directory / "more.csv").write_text("name,label\n81,new\n0082,new\n999,new\n")
    with pytest.warns(DasklrrWarning, match="1 would match with leading zeros"):
        run_label(directory, directory / "more.csv")


def test_missing_bucket_error_names_the_default_store(directory, s3):
    with pytest.raises(DasklrrError, match=r"nobkt/r\.zarr"):
        pipeline.label(directory / "data.csv", directory / "labels.csv", "s3://nobkt/r.csv")


@pytest.mark.parametrize("step", [1, -1])
def test_suggest_is_one_function_in_either_import_order_and_loads_no_numpy(step):
    imports = [
        "from dasklrr.pipeline import suggest as first",
        "from dasklrr.pipeline.suggest import suggest as second",
    ]
    checks = [
        "import inspect, sys, dasklrr.pipeline",
        "assert first is second is dasklrr.pipeline.suggest and inspect.isfunction(first)",
        "assert not {'numpy', 'scipy', 'pyarrow', 'dask'} & sys.modules.keys()",
    ]
    subprocess.run([sys.executable, "-c", "\n".join([*imports[::step], *checks])], check=True)


def test_readers_do_not_stat_the_chunks_of_the_store(directory, monkeypatch):
    store, paths, iter_stats = directory / "out.zarr", [], permissions._iter_tree_stats

    def record_paths(new_paths):
        paths.extend(new_paths := list(new_paths))
        return iter_stats(new_paths)

    monkeypatch.setattr(permissions, "_iter_tree_stats", record_paths)
    store.chmod(0o700)
    suggest(store, 3, directory / "next.csv")
    assert [path for path in paths if path.startswith(str(store))] == [f"{store}/zarr.json"]
    assert (directory / "next.csv").stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="would change the input"):
        suggest(store, 3, store / "next.csv")
