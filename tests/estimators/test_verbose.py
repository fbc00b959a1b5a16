"""The stage log, and `verbose=True` in a pipe, a terminal and a notebook."""

import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_blobs

from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation, progress_display
from dasklrr.errors import InputError

X, TRUTH = make_blobs(90, 4, centers=3, random_state=0)
Y = np.where(np.arange(90) < 15, TRUTH, -1)
GRAPH_STAGES = ["choose", "represent", "graph"]
CASES = [
    (GraphClassifier("lrr", lam=0.1), "label_distributions_", [*GRAPH_STAGES, "propagate"]),
    (GraphClustering(3, representation="neighbors"), "confidence_", [*GRAPH_STAGES, "cluster"]),
    (LowRankRepresentation(0.1), "embedding_", ["represent"]),
]


def make_log_pattern(stages):
    return "".join(rf"{stage}: started\n{stage}: finished in \d+\.\d s\n" for stage in stages)


def get_logger_states():
    loggers = map(logging.getLogger, ["", "dasklrr", "dasklrr.progress"])
    return [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers]


@pytest.fixture(autouse=True)
def no_periodic_lines(monkeypatch):
    monkeypatch.setattr(progress_display, "LINE_INTERVAL", np.inf)


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize(("model", "attribute", "stages"), CASES)
def test_verbose_prints_each_stage_once_and_changes_no_result(model, attribute, stages, capsys):
    states, expected = get_logger_states(), clone(model).fit(X, Y)
    assert capsys.readouterr() == ("", "")
    actual = clone(model).set_params(verbose=True).fit(X, Y)
    output = capsys.readouterr()
    assert re.fullmatch(make_log_pattern(stages), output.err)
    assert output.out == ""
    assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))
    assert get_logger_states() == states
    assert not logging.getLogger("dasklrr").handlers


@pytest.mark.parametrize(("model", "attribute", "stages"), CASES)
def test_stages_are_logged_at_info_without_verbose(model, attribute, stages, caplog):
    with caplog.at_level(logging.INFO, "dasklrr"):
        clone(model).fit(X, Y)
    assert re.fullmatch(make_log_pattern(stages), "\n".join([*caplog.messages, ""]))
    assert {record.levelno for record in caplog.records} == {logging.INFO}


def test_verbose_does_not_repeat_lines_of_an_existing_console_handler(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dasklrr"), "handlers", [logging.StreamHandler()])
    with caplog.at_level(logging.INFO, "dasklrr"):
        LowRankRepresentation(0.1, verbose=True).fit(X)
    assert re.fullmatch(make_log_pattern(["represent"]), capsys.readouterr().err)


def test_solver_progress_is_printed_as_plain_lines_outside_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress_display, "LINE_INTERVAL", -1)
    LowRankRepresentation(0.1, verbose=True).fit(X)
    stderr = capsys.readouterr().err
    assert re.search(r"^represent: \d+% iteration \d+", stderr, re.M)
    assert "\x1b" not in stderr


def test_terminal_shows_bars_and_restores_stderr_after_an_error(terminal, capsys):
    stderr = sys.stderr
    with pytest.raises(InputError):
        GraphClassifier(verbose=True).fit(X, Y[:5])
    assert sys.stderr is stderr
    LowRankRepresentation(0.1, verbose=True).fit(X)
    output = capsys.readouterr().err
    assert "━" in output
    assert output.count("represent: finished in") == 1


def test_concurrent_fits_print_only_their_own_stages(terminal, capsys):
    stderr, models = sys.stderr, [LowRankRepresentation(0.1, verbose=i > 0) for i in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.fit(X), models))
    assert sys.stderr is stderr
    assert capsys.readouterr().err.count("represent: finished in") == 2


NOTEBOOK_CELL = """
import sys
sys.modules["ipywidgets"] = None  # makes its import fail
import numpy as np
from dasklrr import GraphClassifier
X = np.random.default_rng(0).normal(size=(90, 4))
model = GraphClassifier("lrr", verbose=True).fit(X, np.where(np.arange(90) < 30, X[:, 0] > 0, -1))
"""


def test_notebook_updates_one_html_bar_without_ipywidgets(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import run_kernel

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    messages = []
    with run_kernel(startup_timeout=120) as client:
        reply = client.execute_interactive(NOTEBOOK_CELL, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok", reply["content"]
    displays = [message for message in messages if "display_data" in message["msg_type"]]
    assert [message["msg_type"] for message in displays].count("display_data") == 1
    *frames, final_frame = (message["content"]["data"]["text/html"] for message in displays[1:])
    stages = [re.match(r"<progress .*</progress> (\w+):", frame)[1] for frame in frames]
    assert list(dict.fromkeys(stages)) == [*GRAPH_STAGES, "propagate"]
    assert final_frame == ""
    text = "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
    assert re.match(make_log_pattern([*GRAPH_STAGES, "propagate"]), text)
    assert "ipywidgets" not in text
