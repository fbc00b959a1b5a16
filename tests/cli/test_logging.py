"""`--verbose`, the stage log of the pipeline, and the suppression of Dask's logs."""

import logging
import os
import re
import subprocess
import sys

import pytest

from dasklrr import pipeline, progress_display
from dasklrr.cli import main
from dasklrr.cli.arguments import COMMANDS
from dasklrr.cli.logs import discard_dask_logs

LABEL = "label X.npy --labels y.csv --out out.csv --representation neighbors"
STAGES = ["ingest", "labels", "choose", "represent", "graph", "propagate"]


def mask_durations(lines):
    return [re.sub(r"finished in \d+\.\d s$", "finished", line) for line in lines]


def make_expected_log(stages):
    return [f"{stage}: {outcome}" for stage in stages for outcome in ("started", "finished")]


@pytest.fixture
def run_verbose(files, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command with --verbose and returns its stage log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress_display, "LINE_INTERVAL", float("inf"))

    def run_command(line):
        assert main([*line.split(), "--verbose"]) == 0
        lines = mask_durations(capsys.readouterr().err.splitlines())
        first, *log, final = (text for text in lines if not text.startswith("warning: "))
        assert [first, final] == make_expected_log([f"dasklrr {line.split()[0]}"])
        return log

    return run_command


def test_verbose_logs_each_computed_or_reused_stage_once(run_verbose):
    assert run_verbose(LABEL) == make_expected_log([*STAGES, "table"])
    reused = [f"{stage}: reused" for stage in STAGES]
    assert run_verbose(f"{LABEL} --quiet") == reused + make_expected_log(["table"])
    logger = logging.getLogger("dasklrr")
    assert (logger.handlers, logger.level, logging.root.manager.disable) == ([], 0, 0)


def test_verbose_logs_the_duration_of_commands_on_a_finished_run(run_verbose):
    run_verbose(LABEL)
    for command in ("predict X.npy --out new.csv", "report", "suggest"):
        run_verbose(f"{command} --store out.zarr")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_except_status_has_verbose(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert ("--verbose" in capsys.readouterr().out) == (command != "status")


def test_pipeline_logs_only_stage_names_and_durations_with_an_s3_store(files, s3, caplog, capsys):
    with caplog.at_level(logging.DEBUG, "dasklrr"):
        pipeline.label(files.data, files.labels, files.out, f"{s3}/run.zarr", representation="heat")
    assert mask_durations(caplog.messages) == make_expected_log([*STAGES, "table"])
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in caplog.text
    assert capsys.readouterr().err == ""


def test_existing_dask_handlers_are_silenced_only_inside_the_context(capsys, monkeypatch):
    logger = logging.getLogger("distributed.client")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(logger, "propagate", False)
    with discard_dask_logs():
        logger.error("inside")
    logger.error("outside")
    assert capsys.readouterr().err == "outside\n"


def test_dask_logs_at_interpreter_exit_do_not_reach_stderr(tmp_path):
    code = """
import atexit, logging
from dasklrr.cli import main
for name in ("distributed.client", "tornado.application", "asyncio"):
    atexit.register(logging.getLogger(name).critical, "connection lost")
main()
"""
    argv = [sys.executable, "-c", code, *LABEL.split(), "--workers", "1"]
    stderr = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stderr
    assert re.fullmatch(r"error: .*X\.npy does not exist.*\n", stderr)
