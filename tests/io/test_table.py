"""Tables are written atomically, and can be read back as label files."""

import csv
import os

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.labels import read_labels
from dasklrr.io.table import validate_output, write_table


def make_batch(ids, labels):
    return pa.record_batch({"id": ids, "label": pa.array(labels, pa.string()).dictionary_encode()})


def write_batches(path, batches):
    write_table(validate_output(path, suffixes=(".csv", ".parquet", ".xlsx")), batches)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def iter_failing_batches():
    yield make_batch(["1"], ["new"])
    raise KeyboardInterrupt


def test_csv_is_unquoted_when_no_value_needs_quotes(tmp_path):
    batches = [make_batch(["007", "8"], ["-1", None]), make_batch(["9"], ["+1"])]
    write_batches(tmp_path / "t.csv", batches)
    assert (tmp_path / "t.csv").read_text() == "id,label\n007,-1\n8,\n9,+1\n"


def test_formulas_are_escaped_in_csv_only(tmp_path):
    names = ["=1+1", "+A1", "-1-1", "@SUM(A1)", "\t=1", '=HYPERLINK("x","y")']
    for name in ("t.csv", "t.parquet"):
        write_batches(tmp_path / name, [make_batch(names, names)])
    with open(tmp_path / "t.csv", newline="") as file:
        assert list(csv.reader(file))[1:] == [[f"'{name}"] * 2 for name in names]
    assert pq.read_table(tmp_path / "t.parquet")["label"].to_pylist() == names


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@given(st.lists(st.text("a1é=+-@'\",;| \n", min_size=1).map(str.strip).filter(bool), min_size=1))
@example(["'=1", "''-1", "'-1", "-1", "'a", "label", "a;b;c"])
@example(["a;b"])
def test_table_round_trips_as_a_label_file(tmp_path_factory, suffix, names):
    path = tmp_path_factory.mktemp("table") / f"t{suffix}"
    write_batches(path, [make_batch(names, names[::-1])])
    file = read_labels(path)
    assert (file.ids.to_pylist(), file.labels.to_pylist()) == (names, names[::-1])


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_failed_write_leaves_existing_files_unchanged(tmp_path, name):
    write_batches(tmp_path / name, [make_batch(["1"], ["old"])])
    expected = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_batches(tmp_path / name, iter_failing_batches())
    assert read_files(tmp_path) == expected


def test_rewrite_preserves_restrictive_file_mode(tmp_path):
    (tmp_path / "t.csv").touch(mode=0o600)
    write_batches(tmp_path / "t.csv", [make_batch(["1"], ["a"])])
    assert (tmp_path / "t.csv").stat().st_mode & 0o777 == 0o600


def test_validate_output_rejects_invalid_or_overlapping_paths(tmp_path):
    for directory in ("parts", "directory.csv"):
        (tmp_path / directory).mkdir()
    (tmp_path / "labels.csv").touch()
    os.symlink(tmp_path / "labels.csv", tmp_path / "link.csv")
    inputs = [tmp_path / "labels.csv", tmp_path / "parts", None]
    for name, message in [
        ("t.xlsx", "must end in"),
        ("labels.csv", "change the input"),
        ("link.csv", "change the input"),
        ("parts/t.parquet", "change the input"),
        ("directory.csv", "is a directory"),
        ("link.csv/../labels.csv", "change the input"),
    ]:
        with pytest.raises(InputError, match=message):
            validate_output(tmp_path / name, inputs)
    with pytest.raises(InputError, match="cannot write"):
        validate_output(tmp_path / "labels.csv" / "t.csv")
    out = tmp_path / "new" / "t.CSV"
    assert validate_output(out, inputs).url == str(out)
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_s3_table_is_written_atomically_and_validated(s3, name):
    url = validate_output(f"{s3}/{name}", [f"{s3}/t"]).url
    write_batches(url, [make_batch(["007"], ["old"])])
    with pytest.raises(KeyboardInterrupt):
        write_batches(url, iter_failing_batches())
    assert read_labels(url).labels.to_pylist() == ["old"]
    assert [file.url for file in location.list_files(s3)] == [f"{s3}/.{name}.dasklrr", url]
    with pytest.raises(InputError, match="change the input"):
        validate_output(url, [url])


def test_xlsx_replaces_invalid_xml_characters_and_limits_column_width(tmp_path):
    write_batches(tmp_path / "t.xlsx", [make_batch(["a\uffffb\ufffec\x01d"], ["x" * 200])])
    assert read_labels(tmp_path / "t.xlsx").ids.to_pylist() == ["a b c d"]
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert (sheet.freeze_panes, sheet.column_dimensions["B"].width) == ("A2", 80)
