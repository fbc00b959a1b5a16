"""Label transfer from a reference batch to a query batch, under simulated shifts.

    python -m benchmarks.batches DIRECTORY pbmc68k_reduced worm_neurons

A set is split at random. Every row of the reference has its label, and none of the query does. In
the query, counts are redrawn with each gene's rate times exp(N(0, size^2)); other features get an
offset of N(0, size^2) standard deviations. "by type" adds a class-specific shift of
half that size. With "make-up", the query takes 15%, 85%, 50% or none of each class, instead of 50%.
"""

import argparse
import warnings

import numpy as np
import scipy.sparse as sp

from benchmarks.datasets import load_dataset
from dasklrr import GraphClassifier
from dasklrr.errors import DasklrrWarning

# Arguments of apply_batch_shift: scale, by_type, vary_composition.
SHIFTS = {
    "none": (0, False, False),
    "size 1": (1, False, False),
    "size 2": (2, False, False),
    "make-up": (0, False, True),
    "size 1, by type, make-up": (1, True, True),
}


def apply_batch_shift(X, y, scale, by_type, vary_composition, seed):
    """Return `X` with the query batch shifted, and the mask of that batch."""
    rng, n_classes = np.random.default_rng(seed), y.max() + 1
    query_fractions = rng.permutation(
        np.resize([0.15, 0.85, 0.5, 0] if vary_composition else 0.5, n_classes)
    )
    is_query, X = rng.random(len(y)) < query_fractions[y], X.copy()
    class_shifts = 0.5 * by_type * rng.normal(size=(n_classes, X.shape[1]))
    shifts = (scale * (rng.normal(size=X.shape[1]) + class_shifts)).astype(np.float32)
    if X.min() < 0:
        X[is_query] += shifts[y[is_query]] * X.std(axis=0)
        return X, is_query
    X = sp.coo_array(X)
    rates = np.where(is_query[X.row], np.exp(shifts[y[X.row], X.col]), 1)
    thinned_counts = rng.binomial(X.data.astype(int), rates.clip(max=1))
    X.data = (thinned_counts + rng.poisson(X.data * (rates - 1).clip(0))).astype(np.float32)
    return X.tocsr(), is_query


def measure_transfer(X, y, is_query):
    """Return query accuracy in percent without and with `batch`, and the latter's estimate."""
    models = [
        GraphClassifier().fit(X, np.where(is_query, -1, y), batch=b) for b in (None, is_query)
    ]
    accuracies = [np.mean(model.transduction_[is_query] == y[is_query]) for model in models]
    return 100 * np.array([*accuracies, models[1].choice_["estimate"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--draws", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DasklrrWarning)
    print("| Set | Shift | Default | With `batch` | Its estimate |")
    for name in args.sets:
        X, y = load_dataset(name, args.directory)
        for shift_name, shift in SHIFTS.items():
            draws = (apply_batch_shift(X, y, *shift, seed) for seed in range(args.draws))
            means = np.mean(
                [measure_transfer(rows, y, is_query) for rows, is_query in draws], axis=0
            )
            print(
                "", name, shift_name, *(f"{mean:.1f}" for mean in means), "", sep=" | ", flush=True
            )


if __name__ == "__main__":
    main()
