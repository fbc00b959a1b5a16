"""Synthetic rows from a Gaussian mixture fitted to real embeddings, for timing only."""

from pathlib import Path

import numpy as np

# OVERLAP**2 times the global covariance is added to each class's, so that classes overlap.
OVERLAP = 0.8
BLOCK_ROWS = 100_000


def generate_embeddings(
    source: Path, path: Path, n_rows: int, n_classes: int = 0, copies: int = 1
) -> np.ndarray:
    """Write L2-normalised float16 samples of the classes of `source` to `path`; return y.

    Additional classes are those of `source` with random columns negated. Each row concatenates
    `copies` independent samples.
    """
    with np.load(source) as file:
        X, source_y = file["X"].astype(float), np.unique(file["y"], return_inverse=True)[1]
    rng, n_source_classes, n_features = (
        np.random.default_rng(n_rows),
        source_y.max() + 1,
        X.shape[1],
    )
    shared_covariance = OVERLAP**2 * np.cov(X.T) + 1e-9 * np.eye(n_features)
    members = [X[source_y == label] for label in range(n_source_classes)]
    factors = [
        np.linalg.cholesky(np.cov(rows.T) + shared_covariance).T.astype("f4") for rows in members
    ]
    n_classes = n_classes or n_source_classes
    sizes = np.resize(np.bincount(source_y), n_classes)
    y = rng.choice(n_classes, n_rows, p=sizes / sizes.sum())
    signs = rng.choice(
        np.float32([-1, 1]), (n_classes // n_source_classes + 1, n_features * copies)
    )
    signs[0] = 1
    out = np.lib.format.open_memmap(path, "w+", np.float16, (n_rows, n_features * copies))
    for start in range(0, n_rows, BLOCK_ROWS):
        classes = y[start : start + BLOCK_ROWS]
        block = rng.standard_normal((len(classes), n_features * copies), np.float32)
        for label, factor in enumerate(factors):
            in_class = classes % n_source_classes == label
            samples = block[in_class].reshape(-1, n_features) @ factor + members[label].mean(axis=0)
            block[in_class] = samples.reshape(-1, n_features * copies)
        block *= signs[classes // n_source_classes] / np.linalg.norm(block, axis=1, keepdims=True)
        out[start : start + BLOCK_ROWS] = block
    out.flush()
    return y
