import runpy
import sys
from pathlib import Path

import pytest

from dasklrr.io import location

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_digits_example_does_not_overwrite_different_labels(run_example, tmp_path):
    run_example("digits.py")
    run_example("digits.py")
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 51
    (tmp_path / "labels.csv").write_text("mine")
    with pytest.raises(SystemExit, match=r"a different labels\.csv"):
        run_example("digits.py")
    assert (tmp_path / "labels.csv").read_text() == "mine"


def test_s3_job_writes_table_report_and_suggestions(run_example, tmp_path, s3, s3_upload):
    run_example("digits.py")
    inputs = [s3_upload(tmp_path / name, f"{s3}/{name}") for name in ("digits.npy", "labels.csv")]
    assert "labelled 1,797 rows" in run_example("s3_job.py", *inputs, f"{s3}/out")
    for name in ("labelled.parquet", "report.html", "suggestions.csv"):
        assert location.list_files(f"{s3}/out/{name}")[0].size
