import json
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import default_client

from dasklrr.blocks import spill
from dasklrr.blocks.executors import LocalExecutor
from dasklrr.blocks.system_memory import get_peak_memory
from dasklrr.cli import main, workers
from dasklrr.cli.arguments import COMMANDS, parse_arguments
from dasklrr.cli.summaries import render_summary
from dasklrr.config import ModelConfig
from dasklrr.io.options import ReadOptions
from tests.support.synthetic import make_subspaces, write_labels

LABEL = "label X.npy --labels y.csv --out out.csv"
LRR = "--representation lrr --rank 9"


@pytest.fixture
def y(tmp_path, monkeypatch):
    """Work in a directory with X.npy and y.csv; return the true classes."""
    monkeypatch.chdir(tmp_path)
    X, y = make_subspaces(300, 12, n_classes=3, dimension=3, noise=0.2)
    np.save("X.npy", X)
    write_labels(Path("y.csv"), y, np.arange(30))
    return y


@pytest.fixture
def run(y, capsys):
    def run_command(line, code=0):
        try:
            exit_status = main(line.split())
        except SystemExit as stop:
            exit_status = stop.code
        output = capsys.readouterr()
        assert exit_status == code, output.err
        return output

    return run_command


def test_label_with_defaults_then_every_command_on_its_store(run, y):
    output = run(LABEL)
    assert np.mean(pd.read_csv("out.csv").label == y) > 0.9
    assert "30 labels in 3 classes" in output.out
    assert "0 unreached" in output.out
    assert "propagate: " in output.err
    assert "label: finished" in run("status --store out.zarr").out
    predicted = json.loads(run("predict X.npy --store out.zarr --out new.csv --json").out)
    assert predicted["n_rows"] == len(pd.read_csv("new.csv")) == 300
    run("report --store out.zarr")
    assert "<html" in Path("report.html").read_text("utf-8")
    run("suggest --store out.zarr --count 4")
    suggested = pd.read_csv("suggestions.csv")
    suggested.assign(label=y[suggested.id]).to_csv("more.csv", index=False)
    summary = json.loads(
        run("label X.npy --labels y.csv more.csv --out out.csv --json --quiet").out
    )
    assert summary["n_labels"] == 34


def test_stage_commands_and_cluster(run, y):
    run("ingest X.npy --store run.zarr")
    assert "duality gap" in run(f"represent --store run.zarr {LRR}").out
    assert "represent reused" in run("graph --store run.zarr --n-neighbors 8").out
    run("propagate --store run.zarr --labels y.csv --out out.parquet")
    assert np.mean(pd.read_parquet("out.parquet").label == y.astype(str)) > 0.9
    output = run(f"cluster X.npy --n-clusters 3 --out groups.csv --store run.zarr {LRR}")
    assert "3 clusters" in output.out
    assert pd.read_csv("groups.csv").label.nunique() == 3


def test_cluster_finds_the_number_of_clusters(run, y):
    assert "3 clusters" in run(f"cluster X.npy --out groups.csv {LRR}").out
    finer = run(f"cluster X.npy --resolution 2 --out groups.csv {LRR}").out
    assert "6 clusters" in finer
    assert "graph reused" in finer
    run("predict X.npy --store groups.zarr --out new.csv")
    assert pd.read_csv("groups.csv").label.nunique() == pd.read_csv("new.csv").label.nunique() == 6
    run("report --store groups.zarr")


def test_summary_shows_model_selection_and_escapes_control_characters():
    candidates = [{"name": "a", "accuracy": 0.9}, {"name": "b", "accuracy": 0.85}]
    choice = {"chosen": "a", "candidates": candidates, "estimate": 0.88, "baseline": 0.7}
    choice |= {
        "range": [0.8, 0.93],
        "settings": {"representation": "lrr", "refine": True, "rank": 8},
    }
    counts = dict.fromkeys(("n_rows", "n_features", "n_labels", "n_classes"), 2)
    rest = {"settings": {}, "recipe": {}, "stages": {}, "repaired": [], "out": None}
    text = render_summary("label", counts | rest | {"choice": choice, "store": "\x1b[2J"})
    assert "b (85% in trial)" in text
    assert "a (90% in trial)" in text
    assert "88% of the unlabelled rows (likely 80% to 93%); about 70% from the labels" in text
    assert "--representation lrr --refine --rank 8" in text
    assert "\x1b" not in text


def test_progress_bars_are_drawn_in_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    output = run(f"{LABEL} {LRR} --json")
    assert "━" in output.err
    assert json.loads(output.out)["n_rows"] == 300


def test_sigterm_is_reported_and_the_job_resumes(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "dasklrr.workflow.graph.build_graph", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        assert "error: interrupted" in run(f"{LABEL} {LRR}", 130).err
    assert "label: stopped" in run("status --store out.zarr").out
    assert "represent reused" in run(f"{LABEL} {LRR}").out


def test_a_warning_is_one_line_and_in_the_json(run):
    with open("y.csv", "a") as file:
        file.write("777,1\n")
    for _ in range(2):
        output = run(f"{LABEL} {LRR} --json --quiet")
        (warning,) = json.loads(output.out)["warnings"]
        assert "'777'" in warning
        assert output.err == f"warning: {warning}\n"


def test_every_setting_is_a_flag(run):
    for command in COMMANDS:
        assert f"usage: dasklrr {command}" in run(f"{command} --help").out
    assert "--sharpness" not in run("label --help").out
    text = " ".join(run("label --help-all").out.split())
    assert "nearest neighbours of each row (default: auto; 10 in a named model)" in text
    for setting in (*fields(ModelConfig), *fields(ReadOptions)):
        assert f"--{setting.name.replace('_', '-')}" in text


def test_flags_override_the_file(y):
    Path("a.toml").write_text(
        '\ufefflam = 0.5\nn-neighbors = 4\naffine = true\nworkers = 2\nignore_columns = ["a,b"]',
        "utf-8",
    )
    arguments = parse_arguments(f"{LABEL} --config a.toml --rank 3 --no-affine --no-header".split())
    assert "lam" not in arguments
    expected = {"rank": 3, "n_neighbors": 4, "affine": False, "workers": 2, "header": False}
    assert arguments.items() >= (expected | {"ignore_columns": ["a,b"]}).items()
    arguments = parse_arguments(
        f"{LABEL} --config a.toml --scheduler tcp://x --ignore-columns a,b c".split()
    )
    assert ("workers" not in arguments, arguments["ignore_columns"]) == (True, [*"abc"])
    arguments = parse_arguments("predict X.npy --store s --out o.csv --config a.toml".split())  # noqa: SIM905
    assert ("lam" not in arguments, arguments["workers"]) == (True, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label missing.npy --labels y.csv --out out.csv", "missing.npy does not exist"),
        ("label X.npy --out out.csv", "pass --labels"),
        ("label X.npy --out out.csv --label-column kind", "no column 'kind'"),
        ("label X.npy --labels y.csv --out out.txt", "must end in .csv or .parquet"),
        (f"{LABEL} --rank 0", "rank must be an integer"),
        (f"{LABEL} --rank 3 --lam 1", "give only one"),
        (f"{LABEL} --representation lr", "must be one of"),
        (f"{LABEL} --config typo.toml", "unknown setting 'n_neighbours'; try 'n_neighbors'"),
        (f"{LABEL} --config y.csv", "cannot read y.csv"),
        (f"{LABEL} --workers 0", "at least 1"),
        (f"{LABEL} --memory-limit 2", "such as 2GB"),
        (f"{LABEL} --workers 2 --scheduler tcp://127.0.0.1:1", "pass only --scheduler"),
        (f"{LABEL} --store typo.toml", "not a dasklrr store"),
        (f"{LABEL} --store .", "overlaps the input"),
        ("cluster X.npy --n-clusters 0 --out out.csv", "at least 1"),
        ("graph --store out.zarr", "there is no run"),
        ("status --store out.zarr", "there is no run"),
        ("predict X.npy --store out.zarr --out new.csv", "there is no run"),
        (f"{LABEL} --neighbours 3", "unrecognized arguments"),
        ("label --labels y.csv X.npy --out out.csv", "DATA, before --labels"),
    ],
)
def test_invalid_input_prints_one_error_line_and_writes_no_file(run, line, message):
    Path("typo.toml").write_text("n_neighbours = 3")
    output = run(line, 2 if "--neighbours" in line or "--labels y.csv X" in line else 1)
    assert output.err.startswith("error: ")
    assert message in output.err
    assert (output.err.count("\n"), output.out) == (1, "")
    assert sorted(os.listdir()) == ["X.npy", "typo.toml", "y.csv"]


def test_unreachable_scheduler_prints_one_error_line(run):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        closed.bind(("127.0.0.1", 0))
        output = run(f"{LABEL} --scheduler tcp://127.0.0.1:{closed.getsockname()[1]}", 1)
    assert output.err.startswith("error: cannot connect to a Dask scheduler")
    assert output.err.count("\n") == 1


def test_local_workers_listen_on_loopback_and_restore_the_environment():
    def get_listening_addresses():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"}

    before, environment = get_listening_addresses(), dict(os.environ)
    with workers.start_executor(1, "500MB", None):
        (worker,) = default_client().scheduler_info()["workers"].values()
        opened = get_listening_addresses() - before
    assert worker["memory_limit"] == 500_000_000
    assert len(opened) >= 4
    assert {address.ip for address in opened} == {"127.0.0.1"}
    assert dict(os.environ) == environment


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_sigint_prints_one_error_line_and_terminates_workers(y):
    argv = [sys.executable, "-m", "dasklrr", *f"{LABEL} {LRR} --workers 2".split()]
    with subprocess.Popen(
        argv,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    ) as job:
        assert job.stderr.readline().startswith("ingest: ")
        assert len(psutil.Process(job.pid).children()) >= 2
        os.killpg(job.pid, signal.SIGINT)
        lines = job.stderr.readlines()  # EOF needs the workers, which share the pipe, to exit
    assert job.returncode == 130
    assert lines[-1].startswith("error: interrupted")
    assert all(line.startswith(("labels: ", "choose: ")) for line in lines[:-1])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is full")
def test_full_spill_disk_prints_one_error_line(run, monkeypatch):
    def open_full_device(buffering, **_):
        return open("/dev/full", "r+b", buffering)

    monkeypatch.setattr(spill, "tempfile", SimpleNamespace(TemporaryFile=open_full_device))
    monkeypatch.setattr(spill, "SMALL_BLOCK_BYTES", 0)
    monkeypatch.setattr(LocalExecutor, "_compute_pool_budget", lambda self: 0)  # spill every block
    with dask.config.set({"temporary-directory": "/scratch"}):
        assert run(f"{LABEL} --quiet", 1).err == (
            "error: cannot move blocks from memory to /scratch: No space left on device; "
            "set DASK_TEMPORARY_DIRECTORY to a directory with more free space\n"
        )


@pytest.mark.skipif(not get_peak_memory(), reason="the system does not give the peak memory")
def test_memory_limit_is_rejected_before_the_job_or_respected(run):
    rng, classes = np.random.default_rng(0), np.arange(16_000) % 100
    np.save("X.npy", rng.normal(size=(100, 32))[classes] + 0.5 * rng.normal(size=(16_000, 32)))
    write_labels(Path("y.csv"), classes, np.arange(300))
    error = run(f"{LABEL} --memory-limit 200MB", 1).err
    assert "choose" not in error
    limit = int(re.search(r"in 100 classes needs about (\d+) MB", error)[1]) + 1
    code = "import dasklrr.blocks.system_memory as m, dasklrr.cli as c; c.main()"
    code += "; print(m.get_peak_memory())"
    argv = [sys.executable, "-c", code, *f"{LABEL} --memory-limit {limit}MB".split()]
    peak = int(subprocess.run(argv, capture_output=True, check=True).stdout.split()[-1])
    assert limit / 2 < peak / 1e6 < limit
    assert np.mean(pd.read_csv("out.csv").label == classes) > 0.9


def test_job_that_exceeds_its_memory_limit_warns(run, monkeypatch):
    monkeypatch.setattr(workers, "get_peak_memory", iter([1e8, 3e8]).__next__)
    assert "took 300 MB, more than" in run(f"{LABEL} {LRR} --memory-limit 200MB").err


def test_commands_import_only_what_they_use(y):
    def get_imported_modules(line):
        argv = [sys.executable, "-X", "importtime", "-m", "dasklrr", *line.split()]
        log = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        return {entry.rpartition("|")[2].strip() for entry in log.splitlines()}

    unused = {"sklearn", "pandas", "distributed", "dask.array", "zarr", "rich", "obstore"}
    assert get_imported_modules(LABEL) & (unused | {"numpy"}) == {"numpy"}
    for line in ("label --help", "status --store out.zarr"):
        assert not get_imported_modules(line) & (unused | {"numpy", "scipy", "pyarrow", "dask"})
