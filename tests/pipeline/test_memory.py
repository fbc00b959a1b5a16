"""A command stays within --memory-limit, or raises before it starts."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from dasklrr import pipeline
from dasklrr.blocks.system_memory import get_peak_memory

pytestmark = pytest.mark.skipif(not get_peak_memory(), reason="the system reports no peak memory")
MEASURE = (
    "import dasklrr.blocks.system_memory as m, dasklrr.cli as c; "
    "c.main(); print(m.get_peak_memory())"
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with_limit(command, limit_mb):
    """Return the peak memory of `command` in MB, and the MB that its error asks for, if any."""
    argv = [sys.executable, "-c", MEASURE, *command.split(), f"--memory-limit={limit_mb}MB"]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    required = re.search(r"^error: .* needs about ([\d,]+) MB", process.stderr, re.M)
    assert required or "error:" not in process.stderr, process.stderr
    return int(process.stdout.split()[-1]) / 1e6, required and int(required[1].replace(",", ""))


def assert_limit_is_enforced(command, limit_mb):
    """Check that `limit_mb` is rejected within that limit, and that the requested one is kept."""
    peak_mb, required_mb = run_with_limit(command, limit_mb)
    assert required_mb
    while required_mb:
        assert peak_mb < limit_mb
        peak_mb, required_mb = run_with_limit(command, limit_mb := required_mb + 1)
    assert limit_mb / 2 < peak_mb < limit_mb


def make_blobs(n_rows, n_classes, n_labels):
    rng, y = np.random.default_rng(0), np.arange(n_rows) % n_classes
    pd.DataFrame({"id": range(n_labels), "label": y[:n_labels]}).to_csv("y.csv", index=False)
    return rng.normal(size=(n_classes, 8))[y] + 0.1 * rng.normal(size=(n_rows, 8))


@pytest.mark.parametrize("data", ["X.csv", "X.parquet"])
def test_long_passthrough_text_stays_within_the_memory_limit(data):
    table = pd.DataFrame(make_blobs(8000, 3, 30)).add_prefix("f")
    table["text"] = [f"{i} " + "word " * 4000 for i in range(len(table))]
    table.to_csv(data, index=False) if data == "X.csv" else table.to_parquet(data)
    command = f"label {data} --labels y.csv --show text --out out.parquet"
    peak_mb, required_mb = run_with_limit(command, 500)
    assert (peak_mb < 500, required_mb) == (True, None)
    assert pd.read_parquet("out.parquet").text.equals(table.text.str.strip())


@pytest.mark.parametrize("graph", ["W.npz", "W.parquet"])
def test_user_graph_counts_towards_the_limit(graph):
    np.save("X.npy", make_blobs(n_rows := 10_000, 5, 50))
    sources = np.repeat(np.arange(n_rows), 200)
    targets = (sources + 5 * np.random.default_rng(0).integers(1, 2000, len(sources))) % n_rows
    sp.save_npz("W.npz", sp.csr_array((np.ones(len(sources)), (sources, targets))), False)
    pd.DataFrame({"source": sources, "target": targets}).to_parquet("W.parquet")
    assert_limit_is_enforced(f"label X.npy --labels y.csv --graph {graph} --out out.csv", 280)


@pytest.mark.filterwarnings("ignore")
def test_scores_of_many_classes_count_towards_the_limit_of_readers():
    np.save("X.npy", make_blobs(5000, 2500, 2500))
    pipeline.label("X.npy", "y.csv", "out.parquet", representation="neighbors")
    assert_limit_is_enforced("suggest --store out.zarr", 300)
    assert_limit_is_enforced("predict X.npy --store out.zarr --out new.csv", 300)
