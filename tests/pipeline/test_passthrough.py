"""Passthrough columns (`show`) are copied from the data to the output tables."""

import numpy as np
import pandas as pd
import pytest

from dasklrr import pipeline
from dasklrr.errors import DasklrrWarning, InputError

SETTINGS = {"representation": "neighbors"}
SPECIAL_TEXT = ["=1+1", 'a, "b"; c', "two\nlines", "", "007", "é", "[1, 2]"]
TEXT = [*SPECIAL_TEXT, *(f"text {i}" for i in range(len(SPECIAL_TEXT), 300))]


def write_data(files, suffix):
    frame = pd.DataFrame(files.X).add_prefix("x").assign(Text=TEXT, status="inferred", size=7)
    path = files.data.with_suffix(suffix)
    if suffix == ".h5ad":
        anndata = pytest.importorskip("anndata")
        anndata.AnnData(files.X, frame[["Text", "status", "size"]].rename(str)).write_h5ad(path)
    else:
        frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".h5ad"])
def test_passthrough_columns_are_written_as_text_and_excluded_from_features(files, suffix):
    data, out = write_data(files, suffix), files.out.with_name("out.parquet")
    summary = pipeline.label(data, files.labels, out, show=["text", "status", "size"], **SETTINGS)
    assert summary["n_features"] == 12
    pipeline.predict(data, files.store, predictions := out.with_name("new.parquet"))
    for table in map(pd.read_parquet, (out, predictions)):
        assert table.Text.tolist() == TEXT
        assert (set(table.shown_status), set(table["size"])) == ({"inferred"}, {"7"})
    passthrough = pipeline.open_run(files.store).shown([299, 0])
    assert passthrough == {
        "Text": ["text 299", "=1+1"],
        "status": ["inferred"] * 2,
        "size": ["7"] * 2,
    }


def test_missing_passthrough_column_raises_in_label_and_warns_in_predict(files):
    with pytest.raises(InputError, match="no column 'text' to show"):
        pipeline.label(files.data, files.labels, files.out, show="text")
    np.savez(data := files.data.with_suffix(".npz"), X=files.X, text=TEXT)
    pipeline.label(data, files.labels, files.out, show="text", **SETTINGS)
    assert pd.read_csv(files.out).text[0] == "'=1+1"
    with pytest.warns(DasklrrWarning, match="no column 'text' to show"):
        pipeline.predict(files.data, files.store, files.out.with_name("new.csv"))
