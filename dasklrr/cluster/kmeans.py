"""k-means for the rows of a spectral embedding, which lie near orthogonal directions."""

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr

from dasklrr.blocks import iter_tiles
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors.exact import compute_partial_distances
from dasklrr.neighbors.quantizer import assign_to_centroids
from dasklrr.types import Array

MAX_ITER = 30
# The maximum number of point-centre distances per iteration, summed over the restarts.
RESTART_BUDGET = 10**6


def fit_centers(points: Array, n_clusters: int, seed: int, n_init: int) -> Array:
    """Return `n_clusters` centres, the best of up to `n_init` runs of Lloyd's iteration.

    A run starts from nearly orthogonal points, selected by pivoted QR (Damle, Minden and Ying 2019)
    from a random subset. The first subset is large, so that it includes small clusters.
    """
    rng = np.random.default_rng(seed)
    runs = []
    for run in range(np.clip(RESTART_BUDGET // (len(points) * n_clusters), 1, n_init)):
        subset = points[rng.permutation(len(points))[: 8 * n_clusters + (32 if run else 1024)]]
        # Among points of equal norm the seed, not rounding, must pick the first pivot.
        scaled = np.r_[1.001 * subset[:1], subset[1:]]
        pivots = qr(scaled.T, mode="r", pivoting=True, check_finite=False)[1]
        runs.append(_run_lloyd(points, subset[pivots[:n_clusters]]))
    return min(runs, key=lambda run: run[0])[1]


def _run_lloyd(points: Array, centers: Array) -> tuple[float, Array]:
    """Return the inertia and the centres. An empty cluster takes the point of largest error."""
    nearest = np.full(len(points), -1)
    for _ in range(MAX_ITER):
        previous, nearest = nearest, assign_to_centroids(points, centers)
        sizes = np.bincount(nearest, minlength=len(centers))
        if sizes.all() and np.mean(previous != nearest) < 1e-3:
            break
        membership = (np.ones(len(points), points.dtype), nearest, np.arange(len(points) + 1))
        sums = sp.csc_array(membership, shape=(len(centers), len(points))) @ points
        centers = sums / np.maximum(sizes, 1).astype(points.dtype)[:, None]
        if (empty := np.flatnonzero(sizes == 0)).size:
            errors = compute_squared_norms(points - centers[nearest])
            centers[empty] = points[np.argsort(-errors)[: len(empty)]]
    return float(compute_squared_norms(points - centers[nearest]).sum()), centers


def assign_clusters(points: Array, centers: Array, center_labels: Array) -> tuple[Array, Array]:
    """Return each point's nearest cluster, and d2 / (d1 + d2) for the two smallest distances.

    `center_labels` is the cluster of each centre; a cluster's distance is its nearest centre's.
    """
    order = np.argsort(center_labels, kind="stable")
    centers, starts = centers[order], np.unique(center_labels[order], return_index=True)[1]
    labels, confidence = np.empty(len(points), np.int32), np.empty(len(points), np.float32)
    for tile in iter_tiles(len(points)):
        squares = compute_partial_distances(points[tile], centers)
        if len(starts) < len(centers):
            squares = np.minimum.reduceat(squares, starts, axis=1)
        labels[tile] = squares.argmin(axis=1)
        smallest = np.partition(squares, 1, axis=1)[:, :2].T + compute_squared_norms(points[tile])
        first, second = np.sqrt(np.maximum(smallest, 1e-12))
        confidence[tile] = second / (first + second)
    return labels, confidence
