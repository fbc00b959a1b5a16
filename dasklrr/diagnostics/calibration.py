"""Accuracy estimation, and temperature scaling of class scores to the estimated accuracy."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from dasklrr.diagnostics.label_noise import LabelNoiseEstimate
from dasklrr.model_selection.cross_validation import EnsembleCrossValidator
from dasklrr.semi_supervised.ensemble.class_priors import compute_logit_adjustment
from dasklrr.semi_supervised.ensemble.likelihood import Likelihood
from dasklrr.semi_supervised.ensemble.models import (
    SUPERVISED_BASELINE,
    Ensemble,
    EnsembleInputs,
    make_one_hot_weights,
)
from dasklrr.semi_supervised.scores import (
    compute_score_scale,
    compute_softmax,
    predict_class_indices,
)
from dasklrr.types import Array

# The prior accuracy is the mean confidence at this inverse temperature, in units of sqrt(n_classes)
# over the score scale. The prior has the weight of PRIOR_LABEL_COUNT labels.
PRIOR_INVERSE_TEMPERATURE = 1.5
PRIOR_LABEL_COUNT = 3
INTERVAL_QUANTILES = (0.05, 0.95)
# Each row keeps at least this fraction of the error rate's upper bound, because a whole cluster can
# be confidently misclassified.
ERROR_FLOOR_FRACTION = 0.2


@dataclass(frozen=True)
class AccuracyEstimate:
    """The expected accuracy on the unlabelled rows, with a 90% credible interval."""

    accuracy: float
    low: float
    high: float

    @classmethod
    def from_scores(
        cls, scores: Array, held_out: Array, codes: Array, noise_rate: float
    ) -> AccuracyEstimate:
        """Estimate accuracy from `scores` of random unlabelled rows and out-of-fold scores.

        `held_out` has the out-of-fold scores of the labels `codes`. Their accuracy is corrected for
        `noise_rate`, the fraction of incorrect labels, and for the difference in mean confidence
        between `scores` and `held_out`. The interval is that of a beta posterior.
        """
        factor = PRIOR_INVERSE_TEMPERATURE * scores.shape[1] ** 0.5 / compute_score_scale(scores)
        n_correct = PRIOR_LABEL_COUNT * min(compute_mean_confidence(factor * scores), 0.98)
        if len(codes):
            fit, predictions = Likelihood.fit(held_out, codes), predict_class_indices(held_out)
            shift = compute_mean_confidence(fit.inverse_temperature * scores)
            shift -= compute_mean_confidence(fit.inverse_temperature * held_out)
            accuracy = np.mean(predictions == codes) / (1 - noise_rate) + shift
            n_correct += len(codes) * float(np.clip(accuracy, 0, 1))
        total = len(codes) + PRIOR_LABEL_COUNT
        interval = betaincinv(n_correct + 0.5, total - n_correct + 0.5, INTERVAL_QUANTILES)
        return cls(n_correct / total, *interval.tolist())

    @property
    def range(self) -> list[float]:
        """The credible interval, rounded outwards to whole percents."""
        low, high = min(self.low, self.accuracy), max(self.high, self.accuracy)
        return [math.floor(100 * low) / 100, min(math.ceil(100 * high) / 100, 1)]

    def scale_by(self, fraction: float) -> AccuracyEstimate:
        """Return the estimate if all but `fraction` of the rows count as incorrect."""
        return AccuracyEstimate(fraction * self.accuracy, fraction * self.low, fraction * self.high)


def compute_mean_confidence(logits: Array) -> float:
    return float(compute_softmax(logits).max(axis=1).mean())


@dataclass(frozen=True)
class Calibration:
    """The map `softmax(inverse_temperature * (scores + bias))`, with a `floor` per class."""

    bias: Array
    inverse_temperature: float
    floor: Array

    @classmethod
    def fit(cls, scores: Array, bias: Array, estimate: AccuracyEstimate) -> Calibration:
        """Bisect for the temperature at which `scores` have a mean confidence of `estimate`."""
        has_labels = np.isfinite(bias)
        error_floor = ERROR_FLOOR_FRACTION * (1 - estimate.low) / max(has_labels.sum() - 1, 1)
        floor = has_labels * np.float32(error_floor)
        target = (estimate.accuracy - floor.max()) / (1 - floor.sum())
        scores = (scores + bias)[:, has_labels]
        low, high = np.log(np.array([0.05, 500]) / compute_score_scale(scores))
        for _ in range(14):
            middle = (low + high) / 2
            is_overconfident = compute_mean_confidence(float(np.exp(middle)) * scores) > target
            low, high = (low, middle) if is_overconfident else (middle, high)
        return cls(bias, float(np.exp(high)), floor)

    def __call__(self, scores: Array) -> Array:
        probabilities = compute_softmax((scores + self.bias) * self.inverse_temperature)
        return with_floor(probabilities, self.floor)


def with_floor(probabilities: Array, floor: Array) -> Array:
    """Rescale `probabilities` so that each class has at least its `floor`."""
    return probabilities * (1 - floor.sum()) + floor


def estimate_and_calibrate(
    validator: EnsembleCrossValidator,
    model: Ensemble,
    sample: EnsembleInputs,
    noise: LabelNoiseEstimate,
    class_shares: str,
) -> tuple[AccuracyEstimate, AccuracyEstimate, Calibration]:
    """Return the accuracy estimates of `model` and the supervised baseline, and a calibration.

    `sample` has the ensemble's inputs for random unlabelled rows. `class_shares` is the class prior
    setting.
    """
    labels, codes = validator.labels, validator.validation_codes
    noise_rate = noise.compute_noise_evidence(labels) * noise.estimate_noise_rate(labels)
    scores = model(sample, validator.weights)
    held_out = validator.combine_held_out_scores(validator.weights)
    estimate = AccuracyEstimate.from_scores(scores, held_out, codes, noise_rate)
    bias = compute_logit_adjustment(scores, labels, class_shares, 1 - estimate.accuracy)
    if (shift := np.nan_to_num(bias, neginf=0)).any():
        estimate = AccuracyEstimate.from_scores(scores + shift, held_out + shift, codes, noise_rate)
    weights = make_one_hot_weights(SUPERVISED_BASELINE)
    held_out = validator.combine_held_out_scores(weights)
    baseline_scores = model(validator.unlabelled, weights)
    baseline = AccuracyEstimate.from_scores(baseline_scores, held_out, codes, noise_rate)
    return estimate, baseline, Calibration.fit(scores, bias, estimate)
