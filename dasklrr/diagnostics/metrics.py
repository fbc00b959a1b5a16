"""The metrics that a labelling reports."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasklrr.diagnostics.calibration import AccuracyEstimate
from dasklrr.diagnostics.label_noise import LabelNoiseEstimate
from dasklrr.diagnostics.novel_classes import NovelGroup
from dasklrr.model_selection.cross_validation import MAX_LABELS, EnsembleCrossValidator
from dasklrr.semi_supervised.ensemble.likelihood import Likelihood
from dasklrr.semi_supervised.ensemble.models import MODEL_NAMES
from dasklrr.semi_supervised.scores import compute_softmax, predict_class_indices
from dasklrr.types import Array

# In a class's precision, the mean confidence has the weight of this many held-out labels.
CONFIDENCE_PRIOR_COUNT = 10


@dataclass(frozen=True)
class LabellingMetrics:
    """The metrics of a labelling. The field names are public keys of `choice_`.

    Attributes
    ----------
    weights : dict of str to float
        The ensemble weight of each base model that has one.
    estimate : float or None
        The estimated accuracy on the unlabelled rows. None if no label can be held out.
    range : [float, float] or None
        Its 90% credible interval.
    baseline : float or None
        The estimated accuracy of the supervised baseline.
    baseline_range : [float, float] or None
        Its 90% credible interval.
    per_class : list of float or None
        The expected precision of each class.
    sizes : list of int
        The number of unlabelled rows predicted as each class.
    n_unfamiliar : int
        The number of unlabelled rows that are flagged as novel.
    missing_groups : list of NovelGroup
        Candidate novel classes.
    notes : list of str
        Remarks on the labels, for people.
    """

    weights: dict[str, float]
    estimate: float | None
    range: list[float] | None
    baseline: float | None
    baseline_range: list[float] | None
    per_class: list[float | None]
    sizes: list[int]
    n_unfamiliar: int
    missing_groups: list[NovelGroup]
    notes: list[str]


class PredictionCounts(NamedTuple):
    """Sums over the unlabelled rows.

    `sizes` and `confidence` are by predicted class. `familiar` is the total confidence before the
    novelty discount.
    """

    sizes: Array
    confidence: Array
    familiar: float
    n_unreached: int
    n_unfamiliar: int

    @classmethod
    def from_block(
        cls, probabilities: Array, familiar: Array, novelty: Array, labelled_indices: Array
    ) -> PredictionCounts:
        rows = np.delete(np.arange(len(novelty)), labelled_indices)
        codes, n_classes = predict_class_indices(probabilities)[rows], probabilities.shape[1]
        sizes = np.bincount(codes + 1, minlength=n_classes + 1)
        confidence = np.bincount(codes + 1, probabilities[rows, codes], n_classes + 1)
        undiscounted = float(familiar[rows, codes].sum(dtype=np.float64))
        n_novel = int((novelty[rows] > 0).sum())
        return cls(sizes[1:], confidence[1:], undiscounted, int(sizes[0]), n_novel)


def compute_metrics(
    validator: EnsembleCrossValidator,
    noise: LabelNoiseEstimate,
    estimate: AccuracyEstimate,
    baseline: AccuracyEstimate,
    totals: PredictionCounts,
    groups: list[NovelGroup],
) -> LabellingMetrics:
    """Return the metrics of a labelling. Unreached rows and novel rows count as incorrect.

    The credible interval is widened to cover two extremes: each of `groups` is a novel class, and
    no reached row is novel.
    """
    labels, has_validation = validator.labels, len(validator.validation_codes) > 0
    has_baseline = has_validation and labels.n_classes <= MAX_LABELS
    n_unlabelled = totals.sizes.sum() + totals.n_unreached
    novel_fraction = sum(group["size"] for group in groups) / max(n_unlabelled, 1)
    low = max(estimate.accuracy * (1 - float(novel_fraction)), 0)
    high = estimate.high
    if totals.familiar:
        kept = totals.confidence.sum() / totals.familiar
        fraction = float(kept * totals.sizes.sum() / n_unlabelled)
        estimate, baseline = estimate.scale_by(fraction), baseline.scale_by(float(kept))
        high *= fraction / float(kept)
    elif totals.n_unreached:
        estimate, high = estimate.scale_by(0), 0
    interval = AccuracyEstimate(estimate.accuracy, min(estimate.low, low), high).range
    weights = validator.weights
    return LabellingMetrics(
        weights={MODEL_NAMES[m]: float(weights[m]) for m in np.flatnonzero(weights)},
        estimate=estimate.accuracy if has_validation else None,
        range=interval if has_validation else None,
        baseline=baseline.accuracy if has_baseline else None,
        baseline_range=baseline.range if has_baseline else None,
        per_class=_estimate_class_precision(validator, totals),
        sizes=totals.sizes.tolist(),
        n_unfamiliar=totals.n_unfamiliar,
        missing_groups=groups,
        notes=noise.format_notes(labels),
    )


def _estimate_class_precision(
    validator: EnsembleCrossValidator, totals: PredictionCounts
) -> list[float | None]:
    """Return the expected precision of each class, or None if it cannot be validated.

    It is the mean confidence of the class's rows plus the shrunken out-of-fold calibration
    residual. The labels need not be a random sample, because hard ones have low confidence.
    """
    counts, n_classes = validator.labels.counts, validator.labels.n_classes
    if not len(codes := validator.validation_codes):
        return [None] * n_classes
    held_out = validator.combine_held_out_scores(validator.weights)
    probabilities = compute_softmax(Likelihood.fit(held_out, codes).inverse_temperature * held_out)
    predicted = probabilities.argmax(axis=1)
    residuals = np.bincount(predicted, (predicted == codes) - probabilities.max(axis=1), n_classes)
    correction = residuals / (np.bincount(predicted, minlength=n_classes) + CONFIDENCE_PRIOR_COUNT)
    expected = np.clip(totals.confidence / np.maximum(totals.sizes, 1) + correction, 0, 1)
    is_valid = (counts > 1) & (totals.sizes > 0)
    return [float(p) if valid else None for p, valid in zip(expected, is_valid, strict=True)]
