"""Cross-validation of the ensemble: its weights, its out-of-fold scores and its final fit.

Each fold refits the whole model without that fold's labels, on the graph of all rows. The
out-of-fold scores therefore describe the model that is delivered.
"""

from collections.abc import Callable

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, sample_indices
from dasklrr.config import ModelConfig
from dasklrr.labels import Labels
from dasklrr.model_selection.folds import assign_node_folds
from dasklrr.semi_supervised.ensemble.models import (
    GRAPH,
    MODEL_NAMES,
    SUPERVISED_BASELINE,
    Ensemble,
    EnsembleInputs,
    EnsembleTrainer,
    fit_ensemble_weights,
    get_final_prior_weights,
    get_initial_prior_weights,
    make_one_hot_weights,
)
from dasklrr.semi_supervised.propagator import Propagator
from dasklrr.types import Array

N_FOLDS = 5
# Above this many rows times classes, three folds are used.
MAX_SCORES_FOR_ALL_FOLDS = 2**18
# A fold's solve stops at this multiple of the default residual.
FOLD_TOL_FACTOR = 10
# The base models are fitted on at most this many rows, rows times classes, and labels.
ENSEMBLE_SAMPLE_SIZE = 8192
MAX_SAMPLE_SCORES = 2**22
MAX_LABELS = 2048
# The weights and the calibration are fitted to this many held-out labels times classes.
VALIDATION_SCORES = 2**16
MIN_VALIDATION_LABELS = 400
# A base model with a lower weight is not worth its pass over the rows.
MIN_WEIGHT = 0.04

#: A block's held-out labels: row indices within the block, class codes and indices among labels.
type _FoldLabels = tuple[Array, Array, Array]


class EnsembleCrossValidator:
    """Fits the base models on each fold, and the ensemble weights on their out-of-fold scores.

    Parameters
    ----------
    features, smoothed : RowBlocks of shape (n_samples, n_components)
        The features of all rows, and their average over the graph. Without `smoothed`, only
        propagation and the supervised baseline are fitted.
    excluded : RowBlocks of bool, or None
        The rows that will get no label, and are left out of the fits.
    unit : bool
        Whether the features are L2-normalised.
    labels : Labels
    config : ModelConfig
    propagator : Propagator

    Attributes
    ----------
    weights : array of shape (n_models,)
    folds : array of shape (n_labels,)
        Each label's fold, or -1 if it is never held out.
    training_indices, validation_indices : arrays
        The indices, among the labels, of those that fit the base models and the weights.
    sample_indices : array
        The rows on which the base models are fitted.
    unlabelled_positions, validation_positions : arrays
        The positions in that sample of random unlabelled rows, and of the validation labels.
    held_out_scores : array of shape (n_models, n_validation_labels, n_classes)
    """

    def __init__(
        self,
        features: RowBlocks[Array],
        smoothed: RowBlocks[Array] | None,
        excluded: RowBlocks[Array] | None,
        unit: bool,
        labels: Labels,
        config: ModelConfig,
        propagator: Propagator,
    ) -> None:
        self.labels, self.features = labels, features
        self.smoothed = features if smoothed is None else smoothed
        n_rows, n_classes, seed = len(features), labels.n_classes, config.seed
        n_folds = N_FOLDS if n_rows * n_classes <= MAX_SCORES_FOR_ALL_FOLDS else 3
        node_ids = propagator.graph.get_node_ids(labels.rows)
        self.folds = assign_node_folds(labels, node_ids, n_folds, seed)

        held_out = np.flatnonzero(self.folds >= 0)
        training = labels.sample_balanced(max(MAX_LABELS, n_classes * (config.regression > 0)))
        size = int(np.clip(VALIDATION_SCORES // n_classes, MIN_VALIDATION_LABELS, MAX_LABELS))
        validation = held_out[sample_indices(len(held_out), size, seed)]
        self.training_indices, self.validation_indices = training, validation

        size = min(ENSEMBLE_SAMPLE_SIZE, MAX_SAMPLE_SCORES // n_classes)
        random_rows = sample_indices(n_rows, size, seed)
        if excluded is not None:
            random_rows = np.union1d(random_rows[~excluded.take(random_rows)], labels.rows[:1])
        self.sample_indices = np.union1d(random_rows, labels.rows[np.r_[training, validation]])
        unlabelled = labels.select_unlabelled(random_rows)
        self.unlabelled_positions = np.searchsorted(self.sample_indices, unlabelled)
        self.sample = features.zip(self.smoothed).take(self.sample_indices)
        positions = np.searchsorted(self.sample_indices, labels.rows)
        self.validation_positions = positions[validation]
        self.validation_codes = labels.codes[validation]

        training_labels = Labels(positions[training], labels.codes[training], n_classes)
        smoothed_sample = None if smoothed is None else self.sample[1]
        self.trainer = EnsembleTrainer(self.sample[0], smoothed_sample, training_labels, unit)
        self._sample_scores, self._held_out_blocks = self._propagate_folds(propagator)
        self._fit_weights(config.regression / 100)

    def _propagate_folds(
        self, propagator: Propagator
    ) -> tuple[list[Array], list[RowBlocks[Array]]]:
        """Return each fold's propagated scores of the sample, and of its held-out labels."""
        sample_scores, held_out_blocks = [], []
        for fold in range(self.folds.max() + 1):
            training = self.labels.select_subset(self.folds != fold)
            scores = propagator(training, tol_factor=FOLD_TOL_FACTOR).scores
            sample_scores.append(scores.take(self.sample_indices).astype(np.float32))
            held_out_blocks.append(scores.map(_select_rows, self._partition_fold(fold)).persist())
        return sample_scores, held_out_blocks

    def _partition_fold(self, fold: int) -> RowBlocks[_FoldLabels]:
        indices, labels = np.flatnonzero(self.folds == fold), self.labels
        return self.features.partition_indices(labels.rows[indices], labels.codes[indices], indices)

    def _fit_weights(self, min_baseline_weight: float) -> None:
        """Fit each fold's models, then `weights`, which give the baseline `min_baseline_weight`."""
        trainer, codes, folds = (
            self.trainer,
            self.validation_codes,
            self.folds[self.training_indices],
        )
        fold_inputs = [(scores, 1.0 * (folds != i)) for i, scores in enumerate(self._sample_scores)]
        self.models = [trainer.fit_regressors(*inputs) for inputs in fold_inputs]
        self.initial_weights = weights = make_one_hot_weights(GRAPH)
        self.held_out_scores = self._score_validation_labels()
        if trainer.lda:
            prior = get_initial_prior_weights(self.labels)
            self.initial_weights = fit_ensemble_weights(self.held_out_scores, codes, prior)
            self.models = [
                trainer.fit_lda(model, *inputs, self.initial_weights)
                for model, inputs in zip(self.models, fold_inputs, strict=True)
            ]
            self.held_out_scores = self._score_validation_labels()
            prior = get_final_prior_weights(self.initial_weights)
            weights = fit_ensemble_weights(self.held_out_scores, codes, prior)
        weights = np.where(weights < MIN_WEIGHT, 0, weights)
        baseline = min_baseline_weight * make_one_hot_weights(SUPERVISED_BASELINE)
        self.weights = (1 - min_baseline_weight) * (weights / weights.sum()) + baseline

    def get_sample_inputs(self, scores: Array, positions: Array) -> EnsembleInputs:
        """Return the ensemble's inputs at `positions` of the sample, given propagated `scores`."""
        return EnsembleInputs(*(values[positions] for values in (scores, *self.sample)))

    def _score_validation_labels(self) -> Array:
        shape = len(MODEL_NAMES), len(self.validation_codes), self.labels.n_classes
        held_out = np.zeros(shape, np.float32)
        for fold, (model, scores) in enumerate(zip(self.models, self._sample_scores, strict=True)):
            in_fold = self.folds[self.validation_indices] == fold
            inputs = self.get_sample_inputs(scores, self.validation_positions[in_fold])
            held_out[:, in_fold] = model.score_all_models(inputs)
        return held_out

    def score_held_out(self, scorer: Callable[[Array, Array], Array], n_outputs: int) -> Array:
        """Return `scorer(out-of-fold scores, class codes)`, of shape (n_labels, `n_outputs`).

        A label that is never held out gets NaN.
        """
        outputs = np.full((len(self.labels), n_outputs), np.nan)
        for fold, (model, scores) in enumerate(
            zip(self.models, self._held_out_blocks, strict=True)
        ):
            arguments = self._partition_fold(fold), broadcast_value(model), self.weights, scorer
            for indices, values in scores.reduce(
                _score_block, self.features, self.smoothed, *arguments
            ):
                outputs[indices] = values
        return outputs

    def combine_held_out_scores(self, weights: Array) -> Array:
        """Return the validation labels' out-of-fold scores under the ensemble `weights`."""
        return np.tensordot(weights.astype(np.float32), self.held_out_scores, 1)

    def fit(
        self, scores: RowBlocks[Array], sample_weight: Array
    ) -> tuple[Ensemble, EnsembleInputs]:
        """Fit the ensemble to all labels, given their propagated `scores` and `sample_weight`.

        Also return its inputs for random unlabelled rows that propagation reaches.
        """
        sample_scores = scores.take(self.sample_indices).astype(np.float32)
        inputs = sample_scores, sample_weight[self.training_indices]
        model = self.trainer.fit_regressors(*inputs)
        model = self.trainer.fit_lda(model, *inputs, self.initial_weights)
        positions = self.unlabelled_positions
        if (is_reached := sample_scores[positions].any(axis=1)).any():
            positions = positions[is_reached]
        return model, self.get_sample_inputs(sample_scores, positions)

    @property
    def unlabelled(self) -> EnsembleInputs:
        """The inputs of the inductive models, for random unlabelled rows."""
        no_scores = np.zeros((len(self.sample_indices), self.labels.n_classes))
        return self.get_sample_inputs(no_scores, self.unlabelled_positions)


def _select_rows(block: Array, fold_labels: _FoldLabels) -> Array:
    return block[fold_labels[0]]


def _score_block(
    scores: Array,
    features: Array,
    smoothed: Array,
    fold_labels: _FoldLabels,
    model: Ensemble,
    weights: Array,
    scorer: Callable[[Array, Array], Array],
) -> list[tuple[Array, Array]]:
    """Return `[(label indices, scorer's outputs)]`. `scores` has only the held-out rows."""
    rows, codes, indices = fold_labels
    if not len(rows):
        return []
    inputs = EnsembleInputs(scores, features[rows], smoothed[rows])
    return [(indices, scorer(model(inputs, weights), codes))]
