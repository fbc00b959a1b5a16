"""Novelty detection: scores for rows that belong to no labelled class.

The score adds two robust z-scores: the graph-smoothed distance to the nearest class centroid, and
the negative log of a diffusion from the labelled rows. Its threshold is a quantile of the
out-of-fold scores of the labelled rows.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, broadcast_value, sample_indices
from dasklrr.graph.sharded import ShardedGraph, scatter_to_nodes
from dasklrr.graph.smoothing import smooth_features
from dasklrr.linalg import cg
from dasklrr.linalg.distances import compute_squared_norms, normalize_rows
from dasklrr.model_selection.cross_validation import MAX_LABELS, EnsembleCrossValidator
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.types import Array

type Pair = tuple[Array, Array]
type Indices = tuple[Array, ...]

# The target fraction of rows of the labelled classes that is flagged.
FALSE_POSITIVE_RATE = 0.06
# The threshold, in median absolute deviations, without held-out labels. It counts as one label.
PRIOR_THRESHOLD = 6.0
# The fraction of the diffusion that is lost per edge.
DIFFUSION_DECAY = 0.003
# A large class dilutes the diffusion too, so the z-score of that measure is clipped to this.
MAX_DIFFUSION_DEVIATIONS = 2.5
# The novelty at which the class probabilities become uniform.
CERTAIN_NOVELTY = 10.0
# The centroids use at least this many labels per class, if it has them.
MIN_LABELS_PER_CENTROID = 5


@dataclass(frozen=True)
class NoveltyScores:
    """The novelty of each row (flagged if above 0), and the estimated precision of the flag."""

    scores: RowBlocks[Array]
    novelty_precision: float

    @classmethod
    def fit(
        cls, validator: EnsembleCrossValidator, graph: ShardedGraph, out_of_class: Array, seed: int
    ) -> NoveltyScores:
        """Score all rows of `graph`. `out_of_class` has the indices annotated as of no class."""
        labels, features, unit = validator.labels, validator.smoothed, validator.trainer.unit
        unlabelled = validator.unlabelled_positions
        # One column per fold, and a last one that holds out nothing.
        is_training = validator.folds[:, None] != np.arange(len(validator.models) + 1)
        subset = labels.sample_balanced(max(MAX_LABELS, MIN_LABELS_PER_CENTROID * labels.n_classes))
        labelled = _normalize_if(features.take(labels.rows[subset]), unit)
        codes = labels.codes[subset]
        centers = [_compute_centroids(labelled[m], codes[m], unit) for m in is_training[subset].T]
        distances = features.map(_compute_centroid_distances, broadcast_value(centers), unit)
        distances = smooth_features(graph, distances.persist())
        diffusion = _diffuse_labels(graph, labels.rows, is_training).rechunk(features.bounds)
        measures = distances.zip(diffusion.map(_compute_negative_log)).persist()
        sample = np.stack(measures.take(validator.sample_indices))
        median = np.median(sample[:, unlabelled], axis=1, keepdims=True)
        deviation = np.median(np.abs(sample[:, unlabelled] - median), axis=1, keepdims=True)
        scales = median, np.maximum(deviation, 0.05 * np.abs(median) + 1e-20)
        folds = validator.folds[validator.validation_indices]
        held_out = _combine_measures(sample, scales)[validator.validation_positions, folds]
        points = _normalize_if(validator.sample[1][unlabelled], unit)
        classes = np.unique(codes)[find_exact_neighbors(points, centers[-1], 1)[0][:, 0]]
        threshold = _fit_threshold(held_out, validator.validation_codes, classes, labels.n_classes)
        indices = features.partition_indices(labels.rows)
        scores = measures.map(_subtract_threshold, scales, threshold, indices)
        if len(out_of_class):
            subset = sample_indices(len(out_of_class), MAX_LABELS, seed)
            negatives = _normalize_if(features.take(out_of_class[subset]), unit)
            references = broadcast_value((labelled, negatives))
            indices = features.partition_indices(out_of_class)
            scores = scores.map(_flag_near_negatives, features, references, unit, indices)
        scores = scores.persist()
        flagged = np.mean(scores.take(validator.sample_indices[unlabelled]) > 0)
        # The threshold is estimated from few labels, so allow for four standard errors.
        false_positives = FALSE_POSITIVE_RATE + 4 * np.sqrt(
            FALSE_POSITIVE_RATE / (len(held_out) + 1)
        )
        return cls(scores, float(1 - false_positives / max(flagged, false_positives)))


def discount_by_novelty(
    probabilities: Array, novelty: Array, novelty_precision: float, all_classes: bool = False
) -> Array:
    """Mix each row of `probabilities` with the uniform distribution over its nonzero classes.

    The mixing weight is the larger of `novelty_precision` (where `novelty > 0`) and
    `(novelty / CERTAIN_NOVELTY) ** 2`. With `all_classes`, the uniform distribution covers every
    class. A row of zeros is unchanged.
    """
    ramp = np.clip(novelty / CERTAIN_NOVELTY, 0, 0.999) ** 2
    weight = np.maximum(novelty_precision * (novelty > 0), ramp)[:, None]
    support = probabilities > 0
    if all_classes:
        support |= support.any(axis=1, keepdims=True)
    uniform = support / np.maximum(support.sum(axis=1, keepdims=True), 1)
    return (probabilities + weight * (uniform - probabilities)).astype(np.float32)


def _normalize_if(features: Array, unit: bool) -> Array:
    return normalize_rows(features) if unit else features


def _compute_centroids(points: Array, codes: Array, unit: bool) -> Array:
    _, member, counts = np.unique(codes, return_inverse=True, return_counts=True)
    means = sp.csr_array((1 / counts[member], (member, np.arange(len(codes))))) @ points
    return _normalize_if(means.astype(np.float32), unit)


def _compute_centroid_distances(features: Array, centers: list[Array], unit: bool) -> Array:
    """Return each row's distance to its nearest centroid, for each array of `centers`."""
    points = _normalize_if(features, unit)
    similarity = [(points @ C.T - compute_squared_norms(C) / 2).max(axis=1) for C in centers]
    return np.sqrt(np.maximum(compute_squared_norms(points) - 2 * np.array(similarity), 0)).T.copy()


def _diffuse_labels(graph: ShardedGraph, rows: Array, is_training: Array) -> RowBlocks[Array]:
    """Solve `((1 + DIFFUSION_DECAY) D - W) x = b`, with one `b` per column of `is_training`."""
    nodes, index = np.unique(graph.get_node_ids(rows), return_inverse=True)
    sources = np.zeros((len(nodes), is_training.shape[1]), np.float32)
    np.add.at(sources, index, is_training)
    diagonal = graph.degrees.map(np.multiply, 1 + DIFFUSION_DECAY).persist()
    tol = 0.1 * np.sqrt(len(nodes) / len(diagonal))
    sources *= len(diagonal) / sources.sum(axis=0)
    system = cg.DeflatedSystem(graph.W, diagonal)
    solved = system.solve(scatter_to_nodes(nodes, sources, diagonal), tol)[0]
    return graph.to_row_order(solved, 4 * is_training.shape[1])


def _compute_negative_log(diffusion: Array) -> Array:
    return -np.log(np.maximum(diffusion * DIFFUSION_DECAY, 1e-4)).astype(np.float32)


def _combine_measures(measures: Pair | Array, scales: Pair) -> Array:
    distance, diffusion = (np.asarray(measures) - scales[0]) / scales[1]
    return distance + diffusion.clip(-MAX_DIFFUSION_DEVIATIONS, MAX_DIFFUSION_DEVIATIONS)


def _fit_threshold(held_out: Array, codes: Array, nearest_classes: Array, n_classes: int) -> float:
    """Return an upper quantile of `held_out`, weighted by the estimated class sizes."""
    sizes = np.bincount(nearest_classes, minlength=n_classes) + 1
    weights = sizes[codes] / np.bincount(codes, minlength=n_classes)[codes]
    weights = np.r_[weights, weights.mean() if len(codes) else 1]
    scores, level = np.r_[held_out, PRIOR_THRESHOLD], 1 - FALSE_POSITIVE_RATE
    return max(float(np.quantile(scores, level, weights=weights, method="inverted_cdf")), 1.0)


def _subtract_threshold(measures: Pair, scales: Pair, threshold: float, indices: Indices) -> Array:
    scores = (_combine_measures(measures, scales)[:, -1] - threshold).astype(np.float32)
    scores[indices[0]] = np.minimum(scores[indices[0]], 0)
    return scores


def _flag_near_negatives(
    scores: Array, features: Array, references: Pair, unit: bool, indices: Indices
) -> Array:
    """Raise `scores` of rows nearer to an out-of-class row than to any labelled row."""
    points = _normalize_if(features, unit)
    positive, negative = (find_exact_neighbors(points, keys, 1)[1][:, 0] for keys in references)
    margin = (positive - negative) / (positive + negative + 1e-30)
    lower_bound = CERTAIN_NOVELTY * np.sqrt((2 * margin).clip(0, 0.99))
    scores = np.where(margin > 0, np.maximum(scores, lower_bound), scores)
    scores[indices[0]] = np.maximum(scores[indices[0]], CERTAIN_NOVELTY)
    return scores
