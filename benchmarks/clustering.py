"""Clustering with defaults, beside scikit-learn.

python -m benchmarks.clustering accuracy DIRECTORY     orl, usps and the like; or --held-aside
python -m benchmarks.clustering embeddings DIRECTORY   AMI with and without K (needs igraph)
python -m benchmarks.clustering guided DIRECTORY       with three labels in some or all classes
python -m benchmarks.clustering speed                  20,000 rows against SpectralClustering
python -m benchmarks.clustering scale                  100,000 and 1,000,000 rows, K given or not
python -m benchmarks.clustering many                   1,000 clusters
"""

import argparse
import random
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from benchmarks import datasets
from benchmarks.accuracy_peers import preprocess_features
from benchmarks.measure import get_peak_memory, print_table, time_call
from dasklrr import GraphClustering
from tests.support.synthetic import (
    compute_clustering_accuracy,
    make_subspaces,
    mask_labels,
    sample_labelled_indices,
)

make_spectral = partial(SpectralClustering, affinity="nearest_neighbors", random_state=0, n_jobs=-1)


def compare_accuracy(names: Sequence[str], directory: str | None, seed: int) -> None:
    """Print clustering accuracy; each peer scores the better of raw and L2-normalised rows."""
    rows = []
    for name in names:
        X, y = datasets.load_dataset(name, directory)
        k = int(y.max()) + 1
        model = GraphClustering(k, random_state=seed).fit(X)
        row = {"set": name, "dasklrr": compute_clustering_accuracy(model.labels_, y)}
        for peer in (make_spectral(k), KMeans(k, n_init=10, random_state=0)):
            scores = (
                compute_clustering_accuracy(peer.fit_predict(features), y)
                for features in (X, normalize(X))
            )
            row[type(peer).__name__] = max(scores)
        rows.append(row | {"chosen": model.choice_["chosen"]})
    means = {column: np.mean([row[column] for row in rows]) for column in list(rows[0])[1:4]}
    print_table([*rows, {"set": "mean", **means}])


def cluster_leiden(X: np.ndarray) -> np.ndarray:
    import igraph

    random.seed(0)
    edges = np.transpose(kneighbors_graph(X, 15).nonzero()).tolist()
    graph = igraph.Graph(len(X), edges).simplify()
    return np.array(graph.community_leiden("modularity", n_iterations=-1).membership)


def compare_embeddings(directory: str, seed: int) -> None:
    """Print the AMI with and without the cluster count; peers get `preprocess_features(X)`."""
    rows = []
    for name in datasets.list_datasets(directory):
        X, y = datasets.load_dataset(name, directory)
        k = int(y.max()) + 1
        fixed_k, auto_k = (GraphClustering(n, random_state=seed).fit(X) for n in (k, "auto"))
        X = preprocess_features(X)
        clusterings = {
            "with K": fixed_k.labels_,
            "KMeans": KMeans(k, n_init=10, random_state=0).fit_predict(X),
            "without K": auto_k.labels_,
            "Leiden": cluster_leiden(X),
        }
        scores = {
            method: 100 * adjusted_mutual_info_score(y, labels)
            for method, labels in clusterings.items()
        }
        rows.append({"set": name, "classes": k, "estimated": auto_k.n_clusters_, **scores})
    means = {method: np.mean([row[method] for row in rows]) for method in scores}
    print_table([*rows, {"set": "mean", **means}])


def measure_seeded(directory: str) -> None:
    rows = []
    for name in datasets.DIRECTORY_DATASETS:
        X, y = datasets.load_dataset(name, directory)
        k, candidates, row = int(y.max()) + 1, sample_labelled_indices(y, 3, 0), {"set": name}
        for title, classes in {"half of the classes": k // 2, "all classes": k}.items():
            labelled = candidates[y[candidates] < classes]
            labels = GraphClustering(k).fit_predict(X, mask_labels(y, labelled))
            row[title] = compute_clustering_accuracy(
                np.delete(labels, labelled), np.delete(y, labelled)
            )
        rows.append(row)
    print_table(rows)


def compare_speed(solvers: Sequence[str]) -> None:
    X, y = datasets.load_dataset("fashion")
    sets = {
        "Fashion-MNIST, 784 columns": (X[:20_000], y[:20_000]),
        "noisy subspaces, 96 columns": make_subspaces(20_000, 96, noise=0.6),
    }
    rows = []
    for name, (X, y) in sets.items():
        labels, dasklrr_seconds = time_call(partial(GraphClustering(10).fit_predict, X), repeats=2)
        rows.append(
            {
                "data": name,
                "method": "dasklrr",
                "seconds": dasklrr_seconds,
                "accuracy": compute_clustering_accuracy(labels, y),
            }
        )
        for solver in solvers:
            labels, seconds = time_call(
                partial(make_spectral(10, eigen_solver=solver).fit_predict, X)
            )
            method = f"SpectralClustering, {solver}"
            rows.append(
                {
                    "method": method,
                    "seconds": seconds,
                    "accuracy": compute_clustering_accuracy(labels, y),
                }
            )
            rows[-1]["ratio"] = seconds / dasklrr_seconds
    print_table(rows)


def measure_fit(X: np.ndarray, y: np.ndarray, estimate_k: bool = False) -> dict[str, float]:
    model, seconds = time_call(
        partial(GraphClustering("auto" if estimate_k else int(y.max()) + 1).fit, X)
    )
    return {
        "rows": len(X),
        "clusters": model.n_clusters_,
        "seconds": seconds,
        "accuracy": compute_clustering_accuracy(model.labels_, y),
        "products": model.n_iter_,
        "peak GB": get_peak_memory() / 1e9,
    }


def measure_scaling(sizes: Sequence[int], noise: float) -> None:
    rows: list[dict] = []
    for n in sizes:
        X, y = make_subspaces(n, 96, noise=noise)
        fixed_k, auto_k = measure_fit(X, y), measure_fit(X, y, estimate_k=True)
        rows += [{"K": "given", **fixed_k}, {"K": "estimated", **auto_k}]
        rows[-1]["estimated / given"] = auto_k["seconds"] / fixed_k["seconds"]
    for previous, row in zip(rows, rows[2:], strict=False):
        row["growth"] = row["seconds"] / previous["seconds"]
    print_table(rows)


def measure_many_clusters() -> None:
    X, y = make_blobs(30_000, 32, centers=1000, center_box=(-2.2, 2.2), random_state=0)
    print_table([measure_fit(X.astype(np.float32), y)])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "benchmark", choices=("accuracy", "embeddings", "guided", "speed", "scale", "many")
    )
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--held-aside", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--solvers", nargs="+", default=["lobpcg", "arpack"])
    parser.add_argument("--noise", type=float, default=0.6)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    names = datasets.HELD_OUT if args.held_aside else list(datasets.DIRECTORY_DATASETS)
    benchmarks = {
        "accuracy": partial(compare_accuracy, names, args.directory, args.seed),
        "embeddings": partial(compare_embeddings, args.directory, args.seed),
        "guided": partial(measure_seeded, args.directory),
        "speed": partial(compare_speed, args.solvers),
        "scale": partial(measure_scaling, args.rows, args.noise),
        "many": measure_many_clusters,
    }
    benchmarks[args.benchmark]()


if __name__ == "__main__":
    main()
