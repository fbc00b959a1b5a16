"""dasklrr beside the tools that do the same job, in the same run.

python -m benchmarks.peers {fashion,propagation,stages,digits}
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from benchmarks import datasets, faiss_baseline
from benchmarks.measure import print_table, time_call
from dasklrr import GraphClassifier, LowRankRepresentation, propagate
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.linalg.distances import normalize_rows
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.semi_supervised.propagation import propagate_scores
from tests.support.commands import DASKLRR
from tests.support.synthetic import (
    compute_error_percent,
    make_subspaces,
    mask_labels,
    sample_labelled_indices,
    write_labels,
)

N_NEIGHBORS = faiss_baseline.N_NEIGHBORS


def compare_fashion():
    """The whole job, arrays in memory, against a 10-neighbour graph and Poisson learning."""
    import graphlearning as gl

    X, y = datasets.load_dataset("fashion")
    labelled = sample_labelled_indices(y, 30, seed=100)

    def run_peer():
        return gl.ssl.poisson(gl.weightmatrix.knn(X, N_NEIGHBORS)).fit_predict(
            labelled, y[labelled]
        )

    def run_dasklrr():
        return GraphClassifier().fit(X, mask_labels(y, labelled)).transduction_

    for name, call in (("dasklrr", run_dasklrr), ("graphlearning", run_peer)):
        predicted, seconds = time_call(call)
        error = compute_error_percent(predicted, y, labelled)
        yield {"tool": name, "errors, %": error, "seconds": seconds}


def compare_propagation():
    """Both solve on one graph of Fashion-MNIST, with its nodes in the order of the rows.

    graphlearning's tolerance is absolute, so it is scaled to the same relative residual of the
    same Jacobi-scaled system.
    """
    import graphlearning as gl

    X, y = datasets.load_dataset("fashion")
    points = (X - X.mean(axis=0)) @ np.linalg.eigh(np.cov(X[:5000].T))[1][:, -50:].astype(X.dtype)
    indices, distances = find_exact_neighbors(points, points, N_NEIGHBORS, np.arange(len(X)))
    W = sp.csr_matrix(faiss_baseline.build_adjacency(indices, distances))
    labelled, tol = sample_labelled_indices(y, 30, seed=100), 1e-5
    Y = np.zeros((len(y), 10))
    Y[labelled, y[labelled]] = 1
    is_labelled, scale = Y.any(axis=1, keepdims=True), np.asarray(W.sum(axis=1)) ** -0.5
    cases = {
        "harmonic": (gl.ssl.laplace, scale * (W @ Y) * ~is_labelled),
        "poisson": (gl.ssl.poisson, scale * (Y - is_labelled / 10)),
    }
    for method, (solver, b) in cases.items():
        peer = solver(W, tol=tol * np.linalg.norm(b))
        expected, peer_seconds = time_call(
            lambda peer=peer: peer.fit_predict(labelled, y[labelled]), 2
        )
        y_partial = mask_labels(y, labelled)
        predicted, seconds = time_call(
            lambda m=method, y_partial=y_partial: propagate(W, y_partial, m, tol=tol), 2
        )
        yield {
            "method": method,
            "graphlearning, s": peer_seconds,
            "dasklrr, s": seconds,
            "times faster": peer_seconds / seconds,
            "same labels, %": f"{100 * (predicted.labels == expected).mean():.2f}",
        }


def _build_faiss_graph(points, recall):
    """Return W, its recall and its time; the search for the smallest `nprobe` is not timed."""
    index, seconds = time_call(lambda: faiss_baseline.build_index(points))
    query_indices = np.arange(0, len(points), len(points) // 256)
    exact_neighbors = np.vstack(
        [
            find_exact_neighbors(points[t], points, N_NEIGHBORS, t)[0]
            for t in np.array_split(query_indices, 8)
        ]
    )
    for index.nprobe in range(1, 65):
        neighbors = index.search(points[query_indices], N_NEIGHBORS + 1)[1]
        measured_recall = (exact_neighbors[:, :, None] == neighbors[:, None]).any(axis=2).mean()
        if measured_recall >= recall - 0.005:
            break
    W, graph_seconds = time_call(lambda: faiss_baseline.build_knn_graph(index, points))
    return W, measured_recall, seconds + graph_seconds


def compare_stages():
    """Graph and LGC on one embedding of 1,000,000 rows, against faiss and SciPy's CG."""
    X, y = make_subspaces(1_000_000, 96, n_classes=8, dimension=6, seed=7)
    points = normalize_rows(LowRankRepresentation(rank=48).fit(X).embedding_)
    rows = np.sort(sample_labelled_indices(y, 100, seed=0))
    labels, tol = Labels(rows, y[rows].astype(np.int32), 8), 1e-4
    config = ModelConfig(n_neighbors=N_NEIGHBORS, sharpness=4.0, propagation="lgc")

    def build_graph():
        graph = build_knn_graph(as_row_blocks(points), config)
        return graph.recall, ShardedGraph.from_adjacency(graph.build_adjacency(8), graph.nodes)

    def measure_solve(tool, recall, graph_seconds, solve):
        predicted, solve_seconds = time_call(solve)
        accuracy = f"{100 * (predicted == y).mean():.2f}"
        times = {"graph, s": graph_seconds, "propagation, s": solve_seconds}
        return {"tool": tool, "recall": float(recall), **times, "accuracy, %": accuracy}

    def solve():
        return propagate_scores(graph, labels, config, tol=tol).scores.gather().argmax(axis=1)

    (recall, graph), graph_seconds = time_call(build_graph)
    yield measure_solve("dasklrr", recall, graph_seconds, solve)
    W, recall, graph_seconds = _build_faiss_graph(points, recall)
    yield measure_solve(
        "faiss and SciPy",
        recall,
        graph_seconds,
        lambda: faiss_baseline.propagate_lgc(W, mask_labels(y, rows)),
    )


SPREADING_SCRIPT = """
import numpy as np
from sklearn.semi_supervised import LabelSpreading
X, labels = np.load("digits.npy"), np.loadtxt("labels.csv", int, delimiter=",", skiprows=1)
y = np.full(len(X), -1)
y[labels[:, 0]] = labels[:, 1]
np.savetxt("peer.csv", LabelSpreading("knn").fit(X, y).transduction_, "%d")
"""


def compare_digits():
    """Whole processes, best of five; each run of dasklrr has a new store."""
    X, y = datasets.load_dataset("digits")
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "digits.npy"), X)
        write_labels(Path(directory, "labels.csv"), y, sample_labelled_indices(y, 5, seed=0))

        def measure_fastest(commands):
            options = {"cwd": directory, "check": True, "capture_output": True}
            return min(time_call(lambda c=c: subprocess.run(c, **options))[1] for c in commands)

        label = [*DASKLRR, "label", "digits.npy", "--labels", "labels.csv", "--out"]
        peer_seconds = measure_fastest([[sys.executable, "-c", SPREADING_SCRIPT]] * 5)
        yield {"command": "LabelSpreading script", "seconds": peer_seconds}
        seconds = measure_fastest([[*label, f"{i}.csv"] for i in range(5)])
        yield {"command": "dasklrr label", "seconds": seconds, "ratio": seconds / peer_seconds}
        for arguments in (["--help"], ["status", "--store", "0.zarr"]):
            yield {
                "command": f"dasklrr {arguments[0]}",
                "seconds": measure_fastest([[*DASKLRR, *arguments]] * 5),
            }


if __name__ == "__main__":
    cases = {
        "fashion": compare_fashion,
        "propagation": compare_propagation,
        "stages": compare_stages,
        "digits": compare_digits,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    for name in parser.parse_args().cases:
        print_table(list(cases[name]()))
