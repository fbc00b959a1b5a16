"""Sparse rows, projected, against the same rows made dense under another scaling.

python -m benchmarks.sparse_accuracy /usr/share/wordnet/data.noun worm_neurons.npz

A .npz has `X` and `y`. Of a WordNet file, 6,000 glosses of its ten largest lexicographer classes
become TF-IDF rows. A tenth of the rows are held out for `predict`. Errors are means over three
draws of ten labels per class.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.measure import print_table
from dasklrr import GraphClassifier, GraphClustering
from tests.support.synthetic import sample_labelled_indices


def load_sparse_dataset(path):
    if path.suffix == ".npz":
        with np.load(path) as file:
            return sp.csr_array(file["X"]), file["y"]
    lines = [line for line in path.read_text().splitlines() if not line.startswith(" ")]
    y = np.array([int(line.split()[1]) for line in lines])
    common = np.flatnonzero(np.isin(y, np.argsort(-np.bincount(y))[:10]))
    rows = np.random.default_rng(1).permutation(common)[:6000]
    X = TfidfVectorizer(dtype=np.float32).fit_transform(lines[i].partition("|")[2] for i in rows)
    return X, np.unique(y[rows], return_inverse=True)[1]


def evaluate_settings(X, y, **settings):
    is_test = np.arange(len(y)) % 10 == 0
    X, y, X_test, y_test, results = X[~is_test], y[~is_test], X[is_test], y[is_test], []
    for seed in range(3):
        y_partial, rows = np.full(len(y), -1), sample_labelled_indices(y, 10, seed=seed)
        y_partial[rows] = y[rows]
        model = GraphClassifier(**settings).fit(X, y_partial)
        errors = (model.transduction_ != y)[y_partial < 0], model.predict(X_test) != y_test
        results.append([100 * part.mean() for part in (*errors, model.unfamiliar(X_test))])
    names = "error, %", "new rows error, %", "new rows unfamiliar, %"
    clusters = GraphClustering(len(set(y)), **settings).fit_predict(X)
    metrics = dict(zip(names, np.mean(results, axis=0).tolist(), strict=True))
    return metrics | {"AMI": 100 * adjusted_mutual_info_score(y, clusters)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--scalings", nargs="+", default=["projected-unit", "robust-root"])
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for path in args.files:
        X, y = load_sparse_dataset(path)
        for scaling in args.scalings:
            metrics = evaluate_settings(X, y, scaling=scaling)
            rows.append({"set": path.name, "shape": X.shape, "scaling": scaling} | metrics)
    print_table(rows)


if __name__ == "__main__":
    main()
