"""The type checker rejects the mistakes that the annotations exist to catch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from dasklrr import GraphClassifier
from dasklrr.blocks import RowBlocks
from dasklrr.diagnostics.metrics import LabellingMetrics
from dasklrr.graph.edges import Graph
from dasklrr.types import Array


def scale_block(block: Array, factor: float) -> Array:
    return factor * block


def count_edges(graph: Graph) -> int:
    return len(graph.targets)


def use(X: RowBlocks[Array], pairs: RowBlocks[tuple[Array, Array]], metrics: LabellingMetrics):
    X.map(scale_block, 2.0).gather().sum()
    X.map(count_edges)  # error
    pairs.map(scale_block, 2.0)  # error
    X.zip(X).gather().sum()  # error
    print(metrics.estimate)
    print(metrics.estimat)  # error
    GraphClassifier(n_neighbors=5)
    GraphClassifier(n_neighbours=5)  # error
    GraphClassifier(n_neighbors="5")  # error
"""


def test_pyright_reports_exactly_the_invalid_lines(tmp_path):
    pytest.importorskip("pyright")
    (tmp_path / "program.py").write_text(PROGRAM)
    config = {"extraPaths": [str(Path(__file__).parents[1])], "useLibraryCodeForTypes": False}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    reported = {item["range"]["start"]["line"] for item in json.loads(output)["generalDiagnostics"]}
    assert reported == {i for i, line in enumerate(PROGRAM.splitlines()) if "# error" in line}
