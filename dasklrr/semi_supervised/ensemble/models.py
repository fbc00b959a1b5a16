"""The base models of the ensemble, and their weights.

Each gives class scores of unit scale (`compute_score_scale`). They are fitted on a bounded sample,
whose inputs come from the graph of all rows, and then apply to any row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import iter_tiles
from dasklrr.labels import Labels
from dasklrr.linalg.distances import normalize_rows
from dasklrr.preprocessing.features import LinearMap
from dasklrr.preprocessing.kernels import Nystrom
from dasklrr.preprocessing.pca import PCATransform
from dasklrr.semi_supervised.ensemble.kernel_ridge import InductiveModel, KernelRidge
from dasklrr.semi_supervised.ensemble.lda import SelfTrainingLDA
from dasklrr.semi_supervised.ensemble.likelihood import compute_log_posterior
from dasklrr.semi_supervised.scores import compute_score_scale
from dasklrr.types import Array

MODEL_NAMES = (
    "propagation",
    "regression on the labels alone",
    "regression on smoothed rows",
    "Gaussian classes",
    "Gaussian classes on smoothed rows",
)
GRAPH, SUPERVISED_BASELINE, SMOOTHED, GAUSSIAN, SMOOTHED_GAUSSIAN = range(len(MODEL_NAMES))
# The standard deviation of the log-normal perturbations of the prior weights.
LOG_WEIGHT_STD = 1.0
N_WEIGHT_SAMPLES = 24
# The prior probability of each model by itself.
SINGLE_MODEL_PRIOR = 0.1


def make_one_hot_weights(model: int) -> Array:
    """Return the ensemble weights that select only `model`."""
    return np.eye(len(MODEL_NAMES))[model]


#: The models that need only a row's own features.
INDUCTIVE_WEIGHTS = make_one_hot_weights(SUPERVISED_BASELINE) + make_one_hot_weights(GAUSSIAN)


class EnsembleInputs(NamedTuple):
    """The base models' inputs: propagated scores (`graph`), features, and smoothed features."""

    graph: Array
    features: Array
    smoothed: Array


@dataclass(frozen=True)
class Ensemble:
    """The fitted base models, None if omitted. `scales` normalise their scores to unit scale."""

    baseline: Nystrom
    smoothed: Nystrom | None
    lda: LinearMap | None
    scales: Array
    unit: bool

    def score_model(self, model: int, inputs: EnsembleInputs) -> Array:
        """Return the unscaled (n_samples, n_classes) scores of `model`."""
        if model == SUPERVISED_BASELINE:
            return self.baseline(inputs.features)[0]
        if model == SMOOTHED and self.smoothed:
            features = normalize_rows(inputs.smoothed) if self.unit else inputs.smoothed
            return self.smoothed(features)[0]
        if model in (GAUSSIAN, SMOOTHED_GAUSSIAN) and self.lda:
            return self.lda(inputs.features if model == GAUSSIAN else inputs.smoothed)
        return inputs.graph * (model == GRAPH)

    def score_all_models(self, inputs: EnsembleInputs) -> Array:
        """Return unit-scale scores of shape (n_models, n_samples, n_classes)."""
        return np.array([self.score_model(m, inputs) * s for m, s in enumerate(self.scales)])

    def __call__(self, inputs: EnsembleInputs, weights: Array) -> Array:
        """Return the sum of the unit-scale scores under `weights`."""
        total = np.zeros(inputs.graph.shape, np.float32)
        for tile in iter_tiles(len(total)):
            batch = EnsembleInputs(*(view[tile] for view in inputs))
            for model in np.flatnonzero(weights).tolist():
                factor = float(weights[model] * self.scales[model])
                total[tile] += factor * self.score_model(model, batch)
        return total

    def to_inductive_model(self, pca: PCATransform, weights: Array) -> InductiveModel | None:
        """Return the graph-free terms as a map from raw rows; None if their `weights` are 0."""
        if not weights @ INDUCTIVE_WEIGHTS:
            return None
        factors = (weights * self.scales).astype(np.float32)
        kernel = replace(self.baseline, whiten=self.baseline.whiten * factors[SUPERVISED_BASELINE])
        lda, factor = self.lda, factors[GAUSSIAN]
        linear = LinearMap(lda.matrix * factor, lda.offset * factor) if lda else None
        return InductiveModel(pca, kernel, linear)


class EnsembleTrainer:
    """Fits the base models to a sample's `features`, with any subset of `labels` held out.

    Without `smoothed` features there is only propagation and the supervised baseline. `unit`
    L2-normalises the smoothed features for the regression.
    """

    def __init__(self, features: Array, smoothed: Array | None, labels: Labels, unit: bool) -> None:
        self.labels, self.unit = labels, unit
        self.unlabelled_indices = labels.select_unlabelled(np.arange(len(features)))
        self.baseline = KernelRidge(features, labels.rows)
        self.smoothed = self.lda = None
        if smoothed is not None:
            self.smoothed = KernelRidge(normalize_rows(smoothed) if unit else smoothed, labels.rows)
            self.lda = SelfTrainingLDA(features, smoothed)

    def _fit_scale(self, scores: Array) -> float:
        return 1 / compute_score_scale(scores[self.unlabelled_indices])

    def fit_regressors(self, graph: Array, sample_weight: Array) -> Ensemble:
        """Fit the regressions; `graph` is the propagated scores. Weight 0 holds a label out."""
        scales, fitted = np.zeros(len(MODEL_NAMES), np.float32), {}
        scales[GRAPH] = self._fit_scale(graph)
        for model, ridge in ((SUPERVISED_BASELINE, self.baseline), (SMOOTHED, self.smoothed)):
            if ridge:
                fitted[model] = ridge.fit(self.labels, sample_weight)
                scales[model] = self._fit_scale(ridge.kernel @ fitted[model].whiten)
        return Ensemble(fitted[SUPERVISED_BASELINE], fitted.get(SMOOTHED), None, scales, self.unit)

    def fit_lda(
        self, ensemble: Ensemble, graph: Array, sample_weight: Array, weights: Array
    ) -> Ensemble:
        """Add the LDA, self-trained from the scores of `ensemble` under `weights`."""
        if not (self.lda and self.smoothed and ensemble.smoothed):
            return ensemble
        factors = (weights * ensemble.scales).tolist()
        start = factors[GRAPH] * graph.astype(np.float32)
        start += self.baseline.kernel @ (factors[SUPERVISED_BASELINE] * ensemble.baseline.whiten)
        start += self.smoothed.kernel @ (factors[SMOOTHED] * ensemble.smoothed.whiten)
        fitted = self.lda.fit(start, self.labels, sample_weight)
        scales = ensemble.scales.copy()
        scales[GAUSSIAN] = self._fit_scale(fitted(self.lda.features + self.lda.center))
        scales[SMOOTHED_GAUSSIAN] = self._fit_scale(fitted(self.lda.smoothed + self.lda.center))
        return replace(ensemble, lda=fitted, scales=scales)


def get_initial_prior_weights(labels: Labels) -> Array:
    """Return the prior weights of the models other than the LDA.

    Regression gains with the `labels` per class. With few classes the graph's coarsest clusters
    are likely to be the classes, which favours propagation.
    """
    n_classes = max(int(np.count_nonzero(labels.counts)), 2)
    per_class = len(labels) / n_classes
    weights = np.zeros(len(MODEL_NAMES))
    weights[SUPERVISED_BASELINE] = per_class / (per_class + 10)
    weights[SMOOTHED] = 0.2 + per_class / (per_class + 3)
    weights *= 0.6 * (1 - 1.8 / n_classes)
    weights[GRAPH] = 1
    return weights / weights.sum()


def get_final_prior_weights(start: Array) -> Array:
    """Return the prior weights of all models, from the weights `start` that initialised the LDA."""
    weights = 0.35 * start
    weights[[GAUSSIAN, SMOOTHED_GAUSSIAN]] = 0.1, 0.55
    return weights


def fit_ensemble_weights(scores: Array, codes: Array, prior_weights: Array) -> Array:
    """Return the posterior mean of candidate weight vectors (Bayesian model averaging).

    `scores`, of shape (n_models, n_labels, n_classes), are out-of-fold scores of the labels
    `codes`. The candidates are log-normal perturbations of `prior_weights` and the one-hot vectors,
    so that a clearly best model can take all the weight.
    """
    if not len(codes):
        return prior_weights
    normal = np.random.default_rng(0).normal(size=(N_WEIGHT_SAMPLES // 2, len(prior_weights)))
    samples = prior_weights * np.exp(LOG_WEIGHT_STD * np.r_[normal, -normal])
    one_hot = np.eye(len(prior_weights))[prior_weights > 0]
    candidates = np.r_[samples / samples.sum(axis=1, keepdims=True), one_hot].astype(np.float32)
    prior = np.repeat([1 / len(samples), SINGLE_MODEL_PRIOR], [len(samples), len(one_hot)])
    held_out = [np.tensordot(weights, scores, 1) for weights in candidates]
    return np.exp(compute_log_posterior(held_out, codes, prior)) @ candidates
