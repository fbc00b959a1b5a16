"""Semi-supervised linear discriminant analysis (LDA) by self-training."""

import numpy as np

from dasklrr.labels import Labels
from dasklrr.preprocessing.features import LinearMap
from dasklrr.semi_supervised.scores import compute_score_scale, compute_softmax
from dasklrr.types import Array

N_ITER = 3
# This many times the median variance is added to the covariance in every direction. That is for
# many features, where that variance is noise; with fewer features it is less, in proportion.
SHRINKAGE = 1.5
FULL_SHRINKAGE_FEATURES = 100
# The inverse temperature of the memberships for unit-scale scores, divided by sqrt(n_classes).
SHARPNESS = 8.0
# The weight of the initial scores in each iteration, relative to the LDA logits.
INITIAL_SCORE_WEIGHT = 0.5


class SelfTrainingLDA:
    """Centred `features` and `smoothed` features and their covariance, cached for repeated fits."""

    def __init__(self, features: Array, smoothed: Array) -> None:
        self.center = features.mean(axis=0)
        self.features, self.smoothed = features - self.center, smoothed - self.center
        total = (self.features.T @ self.features).astype(np.float64) / len(features)
        variances = np.linalg.eigvalsh(total)
        floor = SHRINKAGE * np.median(variances) * min(len(total) / FULL_SHRINKAGE_FEATURES, 1)
        self.total = total + (floor + 1e-5 * variances[-1] + 1e-30) * np.eye(len(total))

    def fit(self, initial: Array, labels: Labels, sample_weight: Array) -> LinearMap:
        """Return the map from features to logits, self-trained from the scores `initial`.

        Each iteration computes soft memberships, fits the class means, priors and pooled
        covariance, and rescores the smoothed rows. Label i is clamped with `sample_weight[i]`.
        """
        scores = initial = initial / compute_score_scale(initial)
        sharpness = SHARPNESS * initial.shape[1] ** 0.5
        for _ in range(N_ITER):
            memberships = compute_softmax(sharpness / compute_score_scale(scores) * scores)
            memberships[labels.rows] *= 1 - sample_weight[:, None]
            memberships[labels.rows, labels.codes] += sample_weight
            sizes = memberships.sum(axis=0, dtype=np.float64) + 1e-6
            means = memberships.T @ self.features / sizes[:, None]
            within = self.total - means.T * (sizes / len(memberships)) @ means
            slopes = np.linalg.solve(within, means.T)
            offset = np.log(sizes) - (means.T * slopes).sum(axis=0) / 2
            logits = LinearMap(slopes, offset)(self.smoothed)
            scores = logits / compute_score_scale(logits) + INITIAL_SCORE_WEIGHT * initial
        return LinearMap(slopes.astype(np.float32), offset - self.center @ slopes)
