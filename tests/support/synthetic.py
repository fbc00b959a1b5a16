"""Seeded synthetic data and labels, for tests and benchmarks."""

from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

Dataset = tuple[np.ndarray, np.ndarray]


def make_subspaces(
    n_rows: int,
    n_columns: int,
    n_classes: int = 10,
    dimension: int = 5,
    noise: float = 0.1,
    seed: int = 0,
    out: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled rows near one random subspace per class, and their classes.

    Rows have a mean squared norm of 1 before noise, whose norm is about `noise`.
    """
    rng = np.random.default_rng(seed)
    bases = np.linalg.qr(rng.normal(size=(n_classes, n_columns, dimension)))[0]
    bases = (bases.mT / np.sqrt(dimension)).astype(np.float32)
    y = rng.integers(n_classes, size=n_rows)
    X = np.empty((n_rows, n_columns), np.float32) if out is None else out
    rows_per_block = 2**22 // n_columns
    for start in range(0, n_rows, rows_per_block):
        classes = y[start : start + rows_per_block]
        block = rng.standard_normal((len(classes), n_columns), np.float32)
        block *= noise / np.sqrt(n_columns)
        weights = rng.standard_normal((len(classes), dimension), np.float32)
        for label in np.unique(classes):
            block[classes == label] += weights[classes == label] @ bases[label]
        X[start : start + rows_per_block] = block
    return X, y


def write_labels(path: Path, y: np.ndarray, rows: np.ndarray) -> None:
    np.savetxt(path, np.c_[rows, y[rows]], "%d", ",", header="id,label", comments="")


def make_close_subspaces(seed: int = 0) -> Dataset:
    """Return five 10-dimensional subspaces of R^120 that share most of their basis."""
    rng = np.random.default_rng(seed)
    shared_basis = rng.normal(size=(10, 120))
    parts = [
        rng.normal(size=(100, 10)) @ (shared_basis + 0.3 * rng.normal(size=(10, 120)))
        for _ in range(5)
    ]
    X = np.vstack(parts)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return X + 0.005 * rng.normal(size=X.shape), np.repeat(np.arange(5), 100)


def sample_labelled_indices(y: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    """Return `per_class` random row indices of each class."""
    rng = np.random.default_rng(seed)
    members = (np.flatnonzero(y == label) for label in np.unique(y))
    return np.concatenate([rng.choice(rows, per_class, replace=False) for rows in members])


def mask_labels(y: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Return `y` with -1 everywhere but in the `labelled` rows."""
    y_partial = np.full(len(y), -1)
    y_partial[labelled] = y[labelled]
    return y_partial


def compute_error_percent(predicted: np.ndarray, y: np.ndarray, labelled: np.ndarray) -> float:
    """Return the percentage of unlabelled rows that are misclassified or unreached."""
    return 100 * float(np.delete(predicted != y, labelled).mean())


def compute_clustering_accuracy(clusters: np.ndarray, y: np.ndarray) -> float:
    """Return the accuracy in percent under the best one-to-one match of clusters to classes."""
    counts = np.zeros((clusters.max() + 1, y.max() + 1))
    np.add.at(counts, (clusters, y), 1)
    return 100 * float(counts[linear_sum_assignment(counts, maximize=True)].sum()) / len(y)
