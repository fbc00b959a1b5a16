"""Variants of a text file parse like the canonical file, or raise an error with the cause."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.readers import ReadOptions, delimited, open_features

CANONICAL = "id,label,a,b\n007,NA,1.5,-2\nx é,,0.25,3\n9,big cat,4,1200.5\n"
X = [[1.5, -2], [0.25, 3], [4, 1200.5]]
EUROPEAN = CANONICAL.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "a.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        (batch,) = open_features(tmp_path / "a.csv", ReadOptions(**options)).iter_batches(10**6)
        return batch.X.tolist(), *(None if t is None else t.to_pylist() for t in batch[1:3])

    return read_text


VARIANTS = {
    "clean": CANONICAL,
    "byte-order mark": "\ufeff" + CANONICAL,
    "windows": CANONICAL.replace("\n", "\r\n"),
    "old mac": CANONICAL.replace("\n", "\r"),
    "no final line end": CANONICAL.rstrip(),
    "tabs": CANONICAL.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "excel's hint": "sep=;\n" + EUROPEAN,
    "title": "Survey, 2024\n\n" + CANONICAL,
    "padded title": "\ufeffSurvey,,,\n,,,\n" + CANONICAL,
    "year as title": "2024\n" + CANONICAL,
    "group names": "Sample,Sample,Size,Size\n" + CANONICAL,
    "empty rows": CANONICAL.replace("\n", "\n\n,,,\n  \n"),
    "header case": CANONICAL.replace("id,label", " ID , Label"),
    "spaces": CANONICAL.replace(",", " , "),
    "quotes": '"' + CANONICAL.replace(",", '","').replace("\n", '"\n"')[:-1],
    "final delimiter": CANONICAL.replace("\n", ",\n"),
    "final delimiter below the header": CANONICAL.replace("\n", ",\n").replace("b,\n", "b\n"),
    "final delimiter in the header": CANONICAL.replace("b\n", "b,\n"),
    "unnamed index": CANONICAL.replace("id,", ","),
    "r's row names": CANONICAL.replace("id,", ""),
    "two indexes": ",Unnamed: 0," + CANONICAL.replace("\n", "\n4,4,", 3),
}


@pytest.mark.filterwarnings("ignore:'Unnamed")
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_parses_like_canonical_file(read_text, name):
    assert read_text(VARIANTS[name]) == (X, ["007", "x é", "9"], ["NA", "", "big cat"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("\ufeff1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("Title\n1,5;2\n3;4,25\n", [[1.5, 2], [3, 4.25]]),
        ("0,1\n3,4\n", [[0, 1], [3, 4]]),
        ("0,1\n3.5,4\n", [[3.5, 4]]),
        ("x,y\n1,2\n", [[1, 2]]),
        ("a\n1.5\n2\n", [[1.5], [2]]),
        ("a,b\n1,True\n2,False\n", [[1, 1], [2, 0]]),
        ("a,b\n1,\nnan,nan\n", [[1, np.nan], [np.nan, np.nan]]),
        (",,,4.5\n1,2,3,4\n", [[np.nan, np.nan, np.nan, 4.5], [1, 2, 3, 4]]),
    ],
)
def test_header_detection_preserves_data_rows(read_text, text, expected):
    assert_array_equal(read_text(text)[0], expected)


NUMBERED_ROWS = "".join(f"{i + 1},0.5,{i}.5\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "is empty"),
        ("id,a\n", "no rows"),
        ("id,label\n1,a\n", "no feature columns"),
        ("a,note\n1,fine\n2,good\n", "column 'note' .* text such as 'fine'"),
        ("n1,1.5,2\nn2,3,4\n", "column '1' .* --id-column"),
        (CANONICAL + "8,c,n/a,1\n", "line 5 .* 'n/a' in column 'a'"),
        (CANONICAL + "8,c,1\n", "line 5 .* 4 cells but has 3"),
        ("n/a,2.5\n3,4\n", "line 1 .* 'n/a'"),
        ("1,?,0\n3,4,5\n", "line 1 .* --header"),
        ("1.5,\n" * 70 + "1.5,2\n", "line 71 .* began empty"),
        (CANONICAL + '8,c,1,"1,200.5"\n', "line 5 .* thousands"),
        (CANONICAL.replace("b\n", "b\n,,cm,kg\n", 1), "line 2 .* 'cm'"),
        (CANONICAL + "Total,,5.75,1201.5\n", "'Total'"),
        ('a,id\n1,"x\n2,y\n', "line 2 .* quote"),
        ("a;b\n1,200;3\n4;5,000\n", "decimals or thousands"),
        ("a;b\n1,5;3\n4;5.000\n", "line 3 .* '5.000'"),
        ("400,410,420,430\n0.5,1,2,3\n", "--header"),
        ("id,a,id\n1,2,3\n", "2 columns named 'id'"),
        ("sample_id,a\n4,1.5\n", "--id-column"),
        ("n,a,b\n" + NUMBERED_ROWS, "column 'n' .* counts the rows"),
        (CANONICAL.encode("cp1252"), "line 3 .* not UTF-8"),
        (CANONICAL.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_text_raises_input_error_naming_the_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_options_resolve_ambiguous_layout(read_text):
    assert read_text("a;b\n1,200;3\n", decimal=",")[0] == [[1.2, 3]]
    assert read_text("400,410,420,430\n0.5,1,2,3\n", header=True)[0] == [[0.5, 1, 2, 3]]
    assert read_text("a,note\n1,fine\n", ignore_columns=("Note",))[0] == [[1]]
    assert read_text("n,1.5,c\nm,3,d\n", id_column="1", label_column="3") == (
        [[1.5], [3]],
        ["n", "m"],
        ["c", "d"],
    )


@pytest.mark.parametrize("name", ["target", "Class", "y", "true_label", "PatientID"])
def test_id_like_and_label_like_columns_are_excluded_with_warning(read_text, name):
    with pytest.warns(DasklrrWarning, match=name):
        assert read_text(f"id,a,{name}\n1,0.5,3\n")[0] == [[0.5]]


def test_single_unnamed_integer_column_warns(read_text):
    with pytest.warns(DasklrrWarning, match="--label-column 3"):
        read_text("0.5,1.5,1\n" * 12)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_blocks_split_at_row_boundaries(read_text, tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 64)
    rng = np.random.default_rng(0)
    ids = [f"{i}{character}." for i, character in enumerate(rng.choice(["", ",", '"', "\n"], 2000))]
    values = rng.normal(size=2000).tolist()
    with open(tmp_path / "b.csv", "w", newline="") as file:
        rows = [("id", "a"), *zip(ids, values, strict=True)]
        csv.writer(file, lineterminator=line_end).writerows(rows)
    text = (tmp_path / "b.csv").read_bytes()
    assert read_text(text)[:2] == ([[value] for value in values], ids)
    with pytest.raises(InputError, match=f"line {len(text.splitlines()) + 1:,} "):
        read_text(text + b"last,oops")


@pytest.mark.parametrize("prefix", ["", "a,b\n" + "1,2\n" * 100_000], ids=["first", "later"])
def test_oversized_line_raises_limit_error(read_text, prefix):
    with pytest.raises(LimitError, match="line over the limit"):
        read_text(prefix + "1" * (delimited.MAX_LINE_BYTES + 10) + "\n")


def test_too_many_columns_raise_limit_error(read_text):
    with pytest.raises(LimitError, match="limit is 100,000"):
        read_text(("1.5," * 100_010 + "1\n") * 2)
