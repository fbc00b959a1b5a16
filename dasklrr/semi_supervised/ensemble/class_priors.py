"""Logit adjustment: per-class score offsets that match a class prior."""

import numpy as np

from dasklrr.labels import Labels
from dasklrr.semi_supervised.scores import compute_score_scale, compute_softmax
from dasklrr.types import Array

SHARPNESS = 10.0
# Errors add about this variance, per unit of error rate, to the classes' log sizes.
LOG_SIZE_VARIANCE = 0.2
MAX_SHRINKAGE = 0.6


def compute_logit_adjustment(
    scores: Array, labels: Labels, class_shares: str, error: float
) -> Array:
    """Return the (n_classes,) offsets to `scores` that match the prior `class_shares`.

    `error` is the estimated error rate. A class without `labels` gets minus infinity.
    """
    has_labels = labels.counts > 0
    bias = np.where(has_labels, 0, -np.inf).astype(np.float32)
    if class_shares != "free" and has_labels.sum() > 1:
        sizes = (labels.counts if class_shares == "labels" else has_labels)[has_labels]
        scores = scores[:, has_labels]
        strength = compute_prior_shrinkage(scores, error) if class_shares == "estimated" else 1
        bias[has_labels] = strength * _fit_sinkhorn_bias(scores, sizes / sizes.sum())
    return bias


def _fit_sinkhorn_bias(scores: Array, priors: Array) -> Array:
    """Match `priors` by Sinkhorn iterations on a low-temperature softmax of `scores`."""
    factor, bias = SHARPNESS / compute_score_scale(scores), np.zeros(len(priors))
    for _ in range(100):
        predicted = compute_softmax(factor * scores + bias).mean(axis=0)
        bias -= np.log(predicted / np.maximum(priors, 1e-12))
    return bias / factor


def compute_prior_shrinkage(scores: Array, error: float) -> float:
    """Return the James-Stein shrinkage of the predicted class sizes towards uniform, in [0, 1].

    It is the fraction of their log variance that the `error` rate explains.
    """
    n_classes = scores.shape[1]
    sizes = np.bincount(scores.argmax(axis=1), minlength=n_classes) / len(scores)
    variance = np.log(sizes + 0.01 / n_classes).var(ddof=1)
    return min(LOG_SIZE_VARIANCE * error / (variance + 1e-9), MAX_SHRINKAGE)
