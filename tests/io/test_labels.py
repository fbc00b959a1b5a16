"""Label files are parsed, validated and joined to the rows of the data by id."""

import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.labels import LabelFile, join_labels, merge_labels, read_column_labels, read_labels
from dasklrr.io.readers import ReadOptions


def to_label_dict(labels):
    assert (labels.rows.dtype, labels.codes.dtype) == (np.int64, np.int32)
    assert np.all(np.diff(labels.rows) > 0)
    return {int(r): labels.classes[c] for r, c in zip(labels.rows, labels.codes, strict=True)}


def load_labels(path, ids=None, n_rows=10, **options):
    file = read_labels(path, ReadOptions(**options))
    chunks = ids and (pa.array(ids[i : i + 2]) for i in range(0, len(ids), 2))
    return to_label_dict(join_labels(file, chunks, len(ids) if ids else n_rows))


@pytest.fixture
def join_csv(tmp_path):
    def write_and_join(text, *args, **options):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return load_labels(tmp_path / "labels.csv", *args, **options)

    return write_and_join


def test_ids_and_class_names_are_not_parsed_as_numbers_or_nulls(join_csv):
    text = "id,label\n007,-1\n7,+1\nNA,NA\nx,\n"
    assert join_csv(text, ["NA", "7", "x", "007"]) == {0: "NA", 1: "+1", 3: "-1"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffID ; Label\r\n3;big cat\r\n;\r\n 1 ; é \r\n",
        "My labels, final\n\nlabel,id\nbig cat,3\né,1\n",
        "id\tlabel\tnote\n3.0\tbig cat\tsure, quite\n01\té\t\n",
        ",id,label\n0,3,big cat\n1,1,é\n",
        ",label\n3,big cat\n1,é\n",
        "id,species\n3,big cat\n1,é\n",
        "row,class\n3,big cat\n1,é\n",
        unicodedata.normalize("NFD", "id,label\n3,big cat\n1,é"),
        'label\n""\né\n\nbig cat\n\n\n',
    ],
)
def test_csv_dialects_and_header_variants_give_the_same_labels(join_csv, text):
    assert join_csv(text, n_rows=5) == {1: "é", 3: "big cat"}


def test_single_column_is_not_split_at_spaces(join_csv):
    assert join_csv("label\nclass 1\nclass 2\n", n_rows=2) == {0: "class 1", 1: "class 2"}


def test_ids_match_across_unicode_normal_forms(join_csv):
    assert join_csv("id,label\ne\u0301,a\n한,b\n", ["\u1112\u1161\u11ab", "é"]) == {0: "b", 1: "a"}


def test_columns_are_chosen_by_option(join_csv):
    text = "id,label,name,kind\n0,a,1,b\n"
    assert join_csv(text, id_column="name", label_column="Kind") == {1: "b"}
    with pytest.warns(DasklrrWarning, match="no column 'typo'"):
        assert join_csv(text, label_column="typo") == {0: "a"}


def test_parquet_ids_come_from_a_column_or_the_pandas_index(tmp_path):
    path = tmp_path / "labels.parquet"
    pd.DataFrame({"id": [3, 1, 2], "label": [1, 20, np.nan]}).to_parquet(path)
    assert load_labels(path) == {3: "1", 1: "20"}
    for index in ([3, 1], range(3, 0, -2)):
        pd.DataFrame({"label": pd.Categorical(["a", "NA"])}, index=index).to_parquet(path)
        assert load_labels(path) == {3: "a", 1: "NA"}


def test_xlsx_table_is_located_and_number_formats_are_applied(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this workbook"])
    sheet = workbook.create_sheet()
    for row in (["Title"], [], ["ID", "Label "], [7, -1], [], [12.0, "NA"], ["x"]):
        sheet.append([None, *row])
    sheet["B4"].number_format = "000"
    workbook.save(tmp_path / "labels.xlsx")
    assert load_labels(tmp_path / "labels.xlsx", ["12", "x", "007"]) == {0: "NA", 2: "-1"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-1, 0, -1, 1], {1: "0", 3: "1"}),
        ([[np.nan], [2.0], [-1], [0.5]], {1: "2", 3: "0.5"}),
        ([-1, 1, -1, -1], {0: "-1", 1: "1", 2: "-1", 3: "-1"}),
        (["", "NA", "", "é"], {1: "NA", 3: "é"}),
    ],
)
def test_npy_requires_one_label_per_row(tmp_path, values, expected):
    np.save(tmp_path / "y.npy", values)
    assert load_labels(tmp_path / "y.npy", n_rows=4) == expected
    with pytest.raises(InputError, match="4 labels and no ids, for 5 samples"):
        load_labels(tmp_path / "y.npy", n_rows=5)


@pytest.mark.parametrize(
    "names",
    [range(10), range(1, 11), range(-20, 80, 10), [f"class {i}" for i in range(5, 15)]],
)
def test_class_codes_follow_natural_sort_order(names):
    codes = np.random.default_rng(0).permutation(10)
    labels = read_column_labels([pa.array([str(names[code]) for code in codes])], "data")
    assert labels.codes.tolist() == codes.tolist()
    assert labels.classes == [str(name) for name in names]


def test_null_nan_and_blank_cells_are_unlabelled():
    chunks = [pa.array(["a", None, " "]), pa.array([np.nan, 2.0])]
    assert to_label_dict(read_column_labels(chunks, "data")) == {0: "a", 4: "2"}


@pytest.mark.parametrize("marker", ["-1", "NA"])
def test_marker_on_majority_of_rows_requires_unlabelled_option(join_csv, marker):
    text = f"id,label\n0,cat\n1,dog\n2,{marker}\n3,{marker}\n4,{marker}\n"
    with pytest.raises(InputError, match=f"3 of the 5 samples .* --unlabelled={marker}"):
        join_csv(text, n_rows=5)
    assert join_csv(text, n_rows=5, unlabelled=marker) == {0: "cat", 1: "dog"}
    assert len(join_csv(text, n_rows=5, unlabelled="")) == 5


@pytest.mark.parametrize("ids", [None, [str(i) for i in range(10)]])
def test_unknown_and_duplicate_ids_warn_with_count_and_examples(join_csv, ids):
    with pytest.warns(DasklrrWarning) as caught:
        assert join_csv("id,label\n1,b\n99,a\n1,b\n-3,b\n2,c\n2,\n", ids) == {1: "b", 2: "c"}
    repeated, unknown = (str(warning.message) for warning in caught)
    assert repeated.startswith("1 of")
    assert repeated.endswith("'1'")
    assert unknown.startswith("2 of the 4")
    assert unknown.endswith("'99', '-3'")


@pytest.mark.parametrize(
    ("text", "ids", "message"),
    [
        ("id,label\n1,a\n2,a\n1,b\n", None, "1 of the ids .* conflicting labels: '1'"),
        ("id,label\n1,a\n01,b\n", None, "conflicting"),
        ("id,label\nx,a\n", None, "not in the data: 'x'; the data's ids are 0 to 9"),
        ("id,label\n7,a\n", ["007"], "ids are like '007'"),
        ("id,label\nx,a\n", ["x", "y", "x"], "repeated in the data: 'x'"),
        ("id,label\n1,a\n10,b\n", None, "count from 1"),
        ("id,label\n1,a\n,b\n", None, "no id"),
        ("id,label\n1,\n", None, "no labels"),
        ("id,label\n", None, "no labels"),
        ("1,cat\n2,dog\n", None, "add the header id,label"),
        ("id,label\n1,Cat\n2,cat\n", None, "'Cat', 'cat' .* differ only in case"),
        ("id,label\n1,3\n2,3.0\n", None, "'3', '3.0'"),
        ("id,label\n1,a\n2,#N/A\n", None, "spreadsheet error"),
        ('id,label\n1,"a\n2,b\n', None, "line 2 .* quote"),
        ("id,label\n1,a\n2,b,c\n3,a\n", None, "line 3 .* 2 cells but has 3"),
        ("id,label\n1,dog\n2,\uff44og.\n", None, "width, spacing or a final point"),
    ],
)
def test_invalid_label_file_error_names_the_cause(join_csv, text, ids, message):
    with pytest.raises(InputError, match=message):
        join_csv(text, ids)


def test_too_many_classes_raise_limit_error():
    names = pa.array([str(i) for i in range(10_001)])
    assert len(read_column_labels([names[1:]], "data").classes) == 10_000
    with pytest.raises(LimitError, match="10,000"):
        read_column_labels([names], "data")


@given(st.dictionaries(st.integers(0, 599_999), st.sampled_from("abc"), min_size=1))
def test_join_matches_ids_across_chunks(expected):
    ids = pa.array([str(599_999 - row) for row in expected])
    file = LabelFile("labels", ids, pa.array(expected.values()), ReadOptions(), "")
    chunks = (DESCENDING_IDS[start : start + 70_000] for start in range(0, 600_000, 70_000))
    assert to_label_dict(join_labels(file, chunks, 600_000)) == expected


DESCENDING_IDS = pa.array(np.arange(600_000)[::-1]).cast(pa.string())


def test_savetxt_scientific_notation_is_read_as_integers(tmp_path):
    path = tmp_path / "labels.csv"
    np.savetxt(path, [[12, 0], [3, 1]], delimiter=",", header="id,label")
    assert list(load_labels(path, n_rows=20)) == [3, 12]
    np.savetxt(path, [0, 2, -1, -1, -1], header="label")
    with pytest.raises(InputError, match=r"--unlabelled=-1\.0"):
        load_labels(path, n_rows=5)


def test_merge_overrides_earlier_files_and_validates_class_names():
    def merge_columns(*columns):
        parts = [read_column_labels([pa.array(column)], "file") for column in columns]
        return to_label_dict(merge_labels(parts, ["a.csv", "b.csv"]))

    assert merge_columns(["b", "", "c", ""], ["", "a", "c", ""]) == {0: "b", 1: "a", 2: "c"}
    with pytest.warns(DasklrrWarning, match=r"b\.csv corrects 1 of .* '1'"):
        assert merge_columns(["a", "Cat"], ["a", "cat"]) == {0: "a", 1: "cat"}
    with pytest.raises(InputError, match="differ only in case"):
        merge_columns(["cat", ""], ["", "Cat"])


def test_marker_is_detected_when_every_row_is_labelled(join_csv):
    with pytest.raises(InputError, match=r"1 of the 4 samples .* --unlabelled=-1"):
        join_csv("label\n0\n1\n2\n-1\n", n_rows=4)
    assert join_csv("label\n0\n1\n2\n-1\n", n_rows=4, unlabelled="")[3] == "-1"
    with pytest.warns(DasklrrWarning, match="--unlabelled=0"):
        join_csv("label\n1\n2\n0\n0\n0\n", n_rows=5)
