"""Class scores of shape (n_samples, n_classes), with zero rows where no label reaches."""

from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks, sample_indices
from dasklrr.config import ModelConfig
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.semi_supervised.propagation import PropagationScores, propagate_scores
from dasklrr.types import Array

MAX_SAMPLED_VALUES = 2**18


def predict_class_indices(scores: Array) -> Array:
    """Return each row's best class, or -1 for a row of zeros."""
    return np.where(scores.any(axis=1), scores.argmax(axis=1), -1).astype(np.int32)


def compute_score_scale(scores: Array) -> float:
    """Return the root mean square norm of the non-zero centred rows of `scores`, or 1 if none."""
    variances = scores.var(axis=1, dtype=np.float64)
    mean_variance = variances.sum() / max(np.count_nonzero(variances), 1)
    return float(np.sqrt(mean_variance * scores.shape[1])) or 1.0


def compute_softmax(logits: Array) -> Array:
    powers = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -60))
    return powers / powers.sum(axis=-1, keepdims=True)


def compute_class_midpoint(scores: Array) -> Array:
    """Return the unweighted mean of the predicted classes' mean `scores`.

    `smooth` centres its scores on the mean row, which lies inside the largest class and so biases
    predictions against it. Scores centred on this midpoint favour no class size.
    """
    scores, midpoint = scores[scores.any(axis=1)], np.zeros(scores.shape[1], scores.dtype)
    for _ in range(4):
        classes = (scores - midpoint).argmax(axis=1)
        sizes = np.bincount(classes)
        if np.count_nonzero(sizes) > 1:
            midpoint = (1 / sizes[classes] @ scores / np.count_nonzero(sizes)).astype(scores.dtype)
    return midpoint


def _subtract_midpoint(scores: Array, midpoint: Array) -> Array:
    """Subtract `midpoint` from the non-zero rows of `scores`."""
    return np.where(scores.any(axis=1, keepdims=True), scores - midpoint, 0)


def sample_scores(scores: RowBlocks[Array], labels: Labels, seed: int) -> Array:
    """Return the `scores` of a sample of reached rows that have no `labels`."""
    size = max(MAX_SAMPLED_VALUES // max(scores.n_columns, 32), 4000)
    sample = scores.take(labels.select_unlabelled(sample_indices(len(scores), size, seed)))
    return sample[sample.any(axis=1)] if sample.any() else sample


def propagate_and_center(
    graph: ShardedGraph,
    labels: Labels,
    config: ModelConfig,
    weights: Array | None = None,
    tol_factor: float = 1,
) -> PropagationScores:
    """Run `propagate_scores`; unless `config.refine`, centre `smooth` on the class midpoint."""
    result = propagate_scores(graph, labels, config, weights=weights, tol_factor=tol_factor)
    if config.propagation != "smooth" or config.refine:
        return result
    midpoint = compute_class_midpoint(sample_scores(result.scores, labels, config.seed))
    return replace(result, scores=result.scores.map(_subtract_midpoint, midpoint))
