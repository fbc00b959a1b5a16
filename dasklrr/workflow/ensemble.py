"""The steps that fit the classifier: features, propagation, cross-validation and calibration."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value
from dasklrr.config import ModelConfig
from dasklrr.diagnostics.calibration import AccuracyEstimate, Calibration, estimate_and_calibrate
from dasklrr.diagnostics.label_noise import LabelNoiseEstimate
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.smoothing import smooth_features
from dasklrr.labels import Labels
from dasklrr.model_selection.candidates import choose_n_components
from dasklrr.model_selection.cross_validation import (
    MAX_LABELS,
    EnsembleCrossValidator,
)
from dasklrr.preprocessing.default_scaling import MIN_WIDE_FEATURES, infer_default_scaling
from dasklrr.preprocessing.pca import PCATransform
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.semi_supervised.ensemble.models import Ensemble
from dasklrr.semi_supervised.propagator import Propagator, PropagatorResult
from dasklrr.semi_supervised.unlabelled_components import find_outlying_components
from dasklrr.types import Array
from dasklrr.workflow.graph import GraphJob

# The ensemble uses at least this many principal components, if the rows have them.
MIN_COMPONENTS = 128


@dataclass(frozen=True)
class EnsembleFit:
    """The calibrated ensemble `model` of a job, and what it was fitted from.

    `estimate` and `baseline` are the accuracies of the model and of the supervised baseline.
    `is_blank` marks the rows without a direction, and `is_unreached` those that get no label.
    """

    pca: PCATransform
    graph: ShardedGraph
    validator: EnsembleCrossValidator
    noise: LabelNoiseEstimate
    propagated: PropagatorResult
    model: Ensemble
    estimate: AccuracyEstimate
    baseline: AccuracyEstimate
    calibration: Calibration
    is_blank: RowBlocks[Array]
    is_unreached: RowBlocks[Array]


def fit_ensemble(X: RowBlocks[Array], sample: Array, labels: Labels, job: GraphJob) -> EnsembleFit:
    """Fit the ensemble to `labels` on the graph of `job`. `sample` holds some of the rows `X`."""
    config, n_classes = job.config, labels.n_classes
    n_components = max(choose_n_components(len(X), X.n_columns, n_classes), MIN_COMPONENTS)
    scaling = _choose_feature_scaling(config, sample)
    pca = PCATransform.fit(sample, replace(config, scaling=scaling), n_components)
    transforms = broadcast_value((pca, job.representation.features.scaling))
    transformed = X.map(_transform_block, transforms).persist_to_disk()
    features, is_blank = transformed.get_field(0), transformed.get_field(1)

    imputation_features = features if config.refine else None
    propagator = Propagator(
        X, sample, job.graph, job.points, imputation_features, config, n_classes
    )
    graph, is_outlying, smoothed = propagator.graph, None, None
    if config.refine:
        is_outlying = find_outlying_components(graph, features, labels, config.seed)
        if 1 < n_classes <= MAX_LABELS:
            smoothed = smooth_features(graph, features).persist_to_disk()

    validator = EnsembleCrossValidator(
        features, smoothed, is_outlying, pca.unit, labels, config, propagator
    )
    noise = LabelNoiseEstimate.from_cross_validation(validator)
    sample_weight = noise.compute_sample_weights(labels)
    propagated = propagator(labels, sample_weight)
    model, unlabelled = validator.fit(propagated.scores, sample_weight)
    estimates = estimate_and_calibrate(validator, model, unlabelled, noise, config.class_shares)
    is_unreached = propagated.scores.map(_is_zero_row) if is_outlying is None else is_outlying
    return EnsembleFit(
        pca, graph, validator, noise, propagated, model, *estimates, is_blank, is_unreached
    )


def _choose_feature_scaling(config: ModelConfig, sample: Array) -> str:
    """Return the scaling of the ensemble's features: by default, that of `config`.

    A baseline that only serves for comparison gets the default for `sample`, so that a bad scaling
    does not degrade it too. Low-dimensional rows keep their norm, which may separate classes.
    """
    uses_features = config.refine or config.regression
    scaling = config.scaling if uses_features else infer_default_scaling(sample)
    return "robust" if scaling.endswith("unit") and sample.shape[1] < MIN_WIDE_FEATURES else scaling


def _transform_block(block: Array, transforms: tuple[PCATransform, Scaling]) -> tuple[Array, Array]:
    """Return the features of the raw rows `block`, and the mask of those without a direction."""
    pca, scaling = transforms
    return pca(block), scaling.is_degenerate(block)


def _is_zero_row(scores: Array) -> Array:
    return ~np.asarray(scores.any(axis=1))
