"""Detection of label errors from out-of-fold predictions."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dasklrr.labels import Labels
from dasklrr.model_selection.cross_validation import EnsembleCrossValidator
from dasklrr.semi_supervised.ensemble.likelihood import Likelihood
from dasklrr.semi_supervised.ensemble.models import SUPERVISED_BASELINE, make_one_hot_weights
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.types import Array

MIN_RELIABLE_LABELS = 30
MIN_SAMPLE_WEIGHT = 0.02
# Classes overlap, so out-of-fold disagreement up to this rate is attributed to the model.
CLASS_OVERLAP_RATE = 0.05


@dataclass(frozen=True)
class LabelNoiseEstimate:
    """Each label's error probability and out-of-fold prediction (`suggested`).

    They are NaN and -1 for a label that was never held out.
    """

    label_error_probability: Array
    suggested: Array

    @classmethod
    def from_cross_validation(cls, validator: EnsembleCrossValidator) -> LabelNoiseEstimate:
        results = np.full((len(validator.labels), 2), np.nan)
        if len(codes := validator.validation_codes):
            fit = Likelihood.fit(validator.combine_held_out_scores(validator.weights), codes)
            results = validator.score_held_out(partial(_score_labels, fit), 2)
            # Every model contradicts an incorrect label, so the baseline bounds the noise rate.
            weights = make_one_hot_weights(SUPERVISED_BASELINE)
            baseline = Likelihood.fit(validator.combine_held_out_scores(weights), codes)
            results[:, 0] *= min(baseline.noise / fit.noise, 1)
        suggested = np.nan_to_num(results[:, 1], nan=-1).astype(int)
        return cls(np.where(suggested < 0, np.nan, results[:, 0]), suggested)

    @property
    def n_checked(self) -> int:
        return int((self.suggested >= 0).sum())

    def compute_sample_weights(self, labels: Labels) -> Array:
        """Return a weight in (0, 1] for each of `labels`.

        The only label in a subcluster looks like a label error, but is the most informative.
        So weights fall only if the estimated noise rate exceeds `CLASS_OVERLAP_RATE`.
        """
        penalty = self.compute_noise_evidence(labels) * np.nan_to_num(self.label_error_probability)
        return np.maximum(1 - penalty, MIN_SAMPLE_WEIGHT)

    def compute_noise_evidence(self, labels: Labels) -> float:
        """Return a ramp from 0 at a noise rate of `CLASS_OVERLAP_RATE` to 1 at twice that."""
        return float(np.clip(self.estimate_noise_rate(labels) / CLASS_OVERLAP_RATE - 1, 0, 1))

    def estimate_noise_rate(self, labels: Labels) -> float:
        """Return the expected fraction of incorrect labels among the held-out `labels`."""
        disputed = self.label_error_probability[self.suggested != labels.codes]
        return float(np.nansum(disputed) / max(self.n_checked, 1))

    def format_notes(self, labels: Labels) -> list[str]:
        """Return messages on too few, unvalidated or noisy `labels`."""
        notes, n_checked = [], self.n_checked
        if n_checked < MIN_RELIABLE_LABELS:
            notes.append(f"Only {n_checked} labels can be checked, so confidence is rough.")
        if names := labels.format_class_names(labels.singleton_classes):
            notes.append(f"These have under two labels and could not be checked: {names}.")
        if (noise_rate := self.estimate_noise_rate(labels)) >= 0.1:
            notes.append(
                f"About {noise_rate:.0%} of the labels look wrong; see the suspect labels."
            )
        return notes


def _score_labels(fit: Likelihood, scores: Array, codes: Array) -> Array:
    return np.c_[fit.compute_label_error_probability(scores, codes), predict_class_indices(scores)]
