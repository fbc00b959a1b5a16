"""Precomputed graphs, passed with `--graph`."""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from dasklrr import pipeline
from dasklrr.cli import main
from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.readers import open_features
from dasklrr.pipeline.graph_input import align_graph_to_rows, open_graph
from dasklrr.pipeline.ingestion import copy_source
from dasklrr.pipeline.request import Request

W = np.array([[0, 2, 0], [2, 0, 0.5], [0, 0.5, 0]])


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("plain.npy", np.eye(3, 2))
    (tmp_path / "named.csv").write_text("id,x\na,0.1\nb,0.2\nc,0.4\n")


def read_adjacency(data, graph, text=None):
    if text is not None:
        Path(graph).write_text(text)
    request = Request(location.resolve_location(data)).with_overrides(None, {"graph": graph})
    stored = copy_source(open_features(data), StorageDirectory(tempfile.mkdtemp(dir=Path.cwd())))
    return align_graph_to_rows(open_graph(request), stored).toarray()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("named.csv", "source,target,weight\nc,b,0.5\na,b,2\n"),
        ("named.csv", ",weight,target,source,kind\n0,0.5,c,b,x\n1,2,a,b,y\n"),
        ("named.csv", "a;b;2\nb;a;2\nb;c;0,5\n;;\nc;c;7\n"),
        ("named.csv", "cell,other,similarity\na,b,1\nb,a,3\nb,c,0.5\n"),
        ("plain.npy", "0 1 2\n1 2 5e-1\n"),
        ("plain.npy", "0.000e+00 1.000e+00 2.000e+00\n1.000e+00 2.000e+00 5.000e-01\n"),
    ],
)
def test_edge_list_formats_give_the_same_adjacency(data, text):
    assert np.array_equal(read_adjacency(data, "edges.txt", text), W)


def test_matrix_files_and_anndata_are_aligned_to_the_rows():
    sp.save_npz("W.npz", sp.coo_array(W))
    np.save("W.npy", W)
    pd.DataFrame({"u": [0, 1], "v": [1, 2], "w": [2, 0.5]}).to_parquet("W.parquet")
    cells = anndata.AnnData(np.eye(3, 2), pd.DataFrame(index=[*"abc"]))
    cells.obsp.update(connectivities=sp.csr_matrix(W), other=3 * W)
    cells.write_h5ad("cells.h5ad")
    cells[[1, 2, 0]].copy().write_h5ad("moved.h5ad")
    for graph in "W.npz", "W.npy", "W.parquet", "cells.h5ad":
        assert np.array_equal(read_adjacency("plain.npy", graph), W)
    assert np.array_equal(read_adjacency("named.csv", "moved.h5ad"), W)
    assert np.array_equal(read_adjacency("cells.h5ad", "obsp/other"), 3 * W)
    with pytest.raises(InputError, match="no graph obsp/x; it has 'obsp/connectivities'"):
        read_adjacency("cells.h5ad", "obsp/x")
    np.save("W.npy", np.ones((4, 4)))
    with pytest.raises(InputError, match="4 nodes, for 3 rows"):
        read_adjacency("plain.npy", "W.npy")


@pytest.mark.parametrize(
    ("data", "text", "message"),
    [
        ("named.csv", "a,b\nb,z\n", "not in the data: 'z'"),
        ("named.csv", "a,b,1\nb,c,-1\n", r"-1 at \(b, c\)"),
        ("named.csv", "a,b,1\nb,c,1\na,c,strong\n", "not numbers: 'strong'"),
        ("named.csv", "source,target\n", "no edges"),
        ("plain.npy", "1,2\n2,3\n", "count from 1"),
        ("plain.npy", "0,1,1,1\n1,0,1,1\n", "source,target and perhaps weight"),
    ],
)
def test_invalid_edge_list_raises_input_error(data, text, message):
    with pytest.raises(InputError, match=message):
        read_adjacency(data, "edges.csv", text)


def test_labels_follow_the_precomputed_graph_and_its_changes(files, capsys):
    """The features are noise, and the second graph sends the last_class row to another class."""
    np.save(files.data, np.random.default_rng(0).normal(size=files.X.shape))
    command = ["label", str(files.data), "--labels", str(files.labels), "--out", str(files.out)]
    for last_class in files.y[-1], (files.y[-1] + 1) % 3:
        y = np.r_[files.y[:-1], last_class]
        sp.save_npz("W.npz", sp.csr_array(y[:, None] == y))
        assert main([*command, "--graph", "W.npz"]) == 0
        table = pd.read_csv(files.out)
        assert np.array_equal(table.label, y)
        assert table.confidence.mean() > 0.8
    assert "the given graph" in capsys.readouterr().out
    assert all(stage["reused"] for stage in pipeline.propagate(files.store)["stages"].values())
    pipeline.suggest(store=files.store, count=5, out="next.csv")
    assert pd.read_csv("next.csv").id.min() >= 30
    assert main([*command, "--affinity", "precomputed"]) == 1
    assert "pass --graph FILE" in capsys.readouterr().err
