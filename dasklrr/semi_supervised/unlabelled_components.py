"""Connected components without labels: imputing their scores, and detecting outlying ones.

Most are benign, such as a near-duplicate group, a segment of a manifold or a shifted batch, and
can still be classified by their features.
"""

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, sample_indices
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors.exact import compute_squared_distances
from dasklrr.neighbors.quantizer import assign_to_centroids
from dasklrr.types import Array

COMPONENT_SAMPLE_SIZE = 2048
N_REFERENCE_ROWS = 4096
# Thresholds on the squared distance to the nearest class centroid: multiples of its 99th
# percentile, and of the mean squared distance between two rows.
CLASS_RADIUS_FACTOR = 2
DATA_RADIUS_FACTOR = 9
# Below this margin a row is ambiguous: 0 is midway between two centroids, and 1 is at the nearer.
MIN_MARGIN = 0.25


def impute_unreached_scores(
    scores: RowBlocks[Array], features: RowBlocks[Array], labels: Labels, seed: int
) -> RowBlocks[Array]:
    """Give each unreached row the `scores` of the nearest sampled reached row in `features`.

    Scores are discounted as that distance nears the mean distance, as it does in high dimensions.
    """
    labelled = labels.rows[labels.sample_balanced(N_REFERENCE_ROWS)]
    rows = np.union1d(sample_indices(len(scores), N_REFERENCE_ROWS, seed), labelled)
    reference, reference_scores = features.zip(scores).take(rows)
    if not (reached := reference_scores.any(axis=1)).any():
        return scores
    shared = broadcast_value((reference[reached], reference_scores[reached]))
    return scores.map(_impute_scores, features, shared).persist()


def _impute_scores(scores: Array, features: Array, reference: tuple[Array, Array]) -> Array:
    is_unreached, scores = ~np.asarray(scores.any(axis=1)), scores.copy()
    (points, reference_scores), rows = reference, features[is_unreached]
    nearest, center = assign_to_centroids(rows, points), points.mean(axis=0)
    typical = compute_squared_norms(rows - center) + points.var(axis=0).sum() + 1e-30
    similarity = np.maximum(1 - compute_squared_norms(rows - points[nearest]) / typical, 0.05)
    scores[is_unreached] = reference_scores[nearest] * similarity[:, None] ** 2
    return scores


def find_outlying_components(
    graph: ShardedGraph, features: RowBlocks[Array], labels: Labels, seed: int
) -> RowBlocks[Array]:
    """Flag the rows of unlabelled components in which most rows are far from every class.

    Parameters
    ----------
    graph : ShardedGraph
    features : RowBlocks of shape (n_samples, n_features)
    labels : Labels
    seed : int
        Seeds the sample that sets the distance thresholds.

    Returns
    -------
    RowBlocks of bool, of shape (n_samples,)
        Partitioned like `features`.
    """
    components = graph.to_row_order(graph.components, 8).rechunk(features.bounds).persist()
    reached = np.zeros(graph.n_components, bool)
    reached[components.take(labels.rows)] = True
    if reached.all():
        return components.map(np.less, 0)
    n_labels = max(COMPONENT_SAMPLE_SIZE, labels.n_classes)
    subset = labels.select_subset(labels.sample_balanced(n_labels))
    centers = np.zeros((labels.n_classes, features.n_columns), np.float32)
    np.add.at(centers, subset.codes, features.take(subset.rows))
    centers = centers[subset.counts > 0] / subset.counts[subset.counts > 0, None]
    rows = np.union1d(sample_indices(len(features), COMPONENT_SAMPLE_SIZE, seed), subset.rows)
    sample, sample_components = features.zip(components).take(rows)
    if subset.counts.max() > 1 or 2 * reached[sample_components].sum() > len(sample_components):
        sample = sample[reached[sample_components]]  # otherwise too few rows to estimate a radius
    radius = np.quantile(_compute_distance_and_margin(sample, centers)[0], 0.99)
    limits = CLASS_RADIUS_FACTOR * radius, DATA_RADIUS_FACTOR * 2 * sample.var(axis=0).sum()
    excess = features.reduce(_count_outliers, components, broadcast_value(reached), centers, limits)
    return components.map(_lookup_components, broadcast_value(excess > 0)).persist()


def _compute_distance_and_margin(rows: Array, centers: Array) -> tuple[Array, Array]:
    """Return the squared distance to the nearest of `centers`, and the margin over the second."""
    squares = compute_squared_distances(rows, centers)
    order = np.argsort(squares, axis=1)
    first, second = order[:, 0], order[:, min(1, len(centers) - 1)]
    d1, d2 = (squares[np.arange(len(rows)), index] for index in (first, second))
    return d1, (d2 - d1) / (compute_squared_norms(centers[first] - centers[second]) + 1e-30)


def _count_outliers(
    rows: Array, components: Array, reached: Array, centers: Array, limits: tuple[float, float]
) -> Array:
    """Return, for each component that is not `reached`, its outliers minus its inliers."""
    is_unreached = ~reached[components]
    distance, margin = _compute_distance_and_margin(rows[is_unreached], centers)
    is_outlying = (distance > limits[1]) | ((distance > limits[0]) & (margin < MIN_MARGIN))
    return np.bincount(components[is_unreached], 2 * is_outlying - 1, len(reached))


def _lookup_components(components: Array, is_outlying: Array) -> Array:
    return is_outlying[components]
