"""Selection of the graph by cross-validation on a sample."""

from dataclasses import replace
from functools import partial

import numpy as np

from dasklrr.blocks import (
    RowBlocks,
    as_row_blocks,
)
from dasklrr.config import ModelConfig
from dasklrr.graph.knn import build_knn_graph
from dasklrr.labels import Labels
from dasklrr.model_selection.candidates import (
    Settings,
    choose_n_components,
    is_large,
    make_candidates,
    needs_model_selection,
    select_explicit_model,
)
from dasklrr.model_selection.cross_validation import FOLD_TOL_FACTOR
from dasklrr.model_selection.evaluator import CandidateEvaluator, use_sample_executor
from dasklrr.model_selection.folds import assign_stratified_folds
from dasklrr.model_selection.result import CandidateScore, SelectionResult, describe_config
from dasklrr.model_selection.sample import SelectionSample
from dasklrr.semi_supervised.ensemble.likelihood import compute_log_posterior
from dasklrr.semi_supervised.propagator import Propagator
from dasklrr.semi_supervised.scores import compute_score_scale, predict_class_indices
from dasklrr.types import Array

SELECTION_SAMPLE_SIZE = 2000
N_FOLDS = 3
# Many edges with slowly decaying weights average out noise; a few sharp ones follow thin manifolds.
SOFT_EDGE_SETTINGS = {"n_neighbors": 12, "sharpness": 4.0}
SHARP_EDGE_SETTINGS = {"n_neighbors": 7, "sharpness": 8.0}
N_SHARPENED_CANDIDATES = 3
# Joint refinement usually improves a small graph; these are its settings and prior odds.
JOINT_SETTINGS = {"joint": 2, "pull": 2.0}
JOINT_PRIOR_ODDS = 10.0
# The prior odds of the default candidate against any other.
DEFAULT_PRIOR_ODDS = 100.0
# On large data, the further odds of the previous round's model, whose graph is stored. It must
# have this fraction of the components that the number of classes now requires.
PREVIOUS_PRIOR_ODDS = 1e6
MIN_COMPONENT_FRACTION = 0.8


def select_model_by_labels(
    X: RowBlocks[Array], labels: Labels, user_params: Settings, previous: ModelConfig | None = None
) -> SelectionResult:
    """Select the candidate with the highest posterior probability given the held-out labels.

    Parameters
    ----------
    X : RowBlocks of shape (n_samples, n_features)
    labels : Labels
    user_params : mapping
        The settings that the user fixed. If they name a model, it is not compared with others.
    previous : ModelConfig, optional
        The previous round's selection for the same data and settings.

    Returns
    -------
    SelectionResult
    """
    if not needs_model_selection(user_params):
        return select_explicit_model(X, user_params)
    seed = ModelConfig().with_overrides(user_params).seed
    sample = SelectionSample.from_rows(X, labels, SELECTION_SAMPLE_SIZE, seed)
    settings = {"refine": True, **SOFT_EDGE_SETTINGS, **user_params}
    configs = make_candidates(sample.X, len(X), labels.n_classes, settings)
    previous = previous if is_large(len(X), X.n_columns) else None
    if previous and previous not in configs:
        n_components = choose_n_components(len(X), X.n_columns, labels.n_classes)
        if (previous.rank or previous.directions or 0) >= MIN_COMPONENT_FRACTION * n_components:
            configs.append(previous)
        else:
            previous = None
    evaluator = CandidateEvaluator(sample, configs[0], partial(_score_held_out, sample))
    codes = sample.labels.codes[sample.labels.can_hold_out]
    evaluator.evaluate_candidates(configs if len(codes) else [])
    if not evaluator.results:
        reason = "The labels cannot compare models, so the usual one is used."
        return SelectionResult.from_config(configs[0], reason)
    losses = _compute_losses(evaluator, codes, previous)
    if len(sample.X) == len(X):  # a subsample cannot show whether fewer edges disconnect the graph
        for variant, n_best in (SHARP_EDGE_SETTINGS, N_SHARPENED_CANDIDATES), (JOINT_SETTINGS, 1):
            overrides = {name: value for name, value in variant.items() if name not in user_params}
            best = sorted(losses, key=losses.__getitem__)[:n_best]
            evaluator.evaluate_candidates([config.with_overrides(overrides) for config in best])
            losses = _compute_losses(evaluator, codes, previous)
    winner = min(losses, key=losses.__getitem__)
    is_favourite = winner == previous if previous else _is_default(winner, configs[0])
    favourite = "the last round's" if previous else "the usual one for such data"
    reason = (
        f"{len(losses)} graphs were tried on {len(sample.X):,} rows, hiding {len(codes):,} labels "
        f"in turn. {'None' if is_favourite else 'This'} was clearly better than {favourite}."
    )
    scores: dict[ModelConfig, CandidateScore] = {}
    for config, held_out in evaluator.results.items():
        accuracy = float(np.mean(predict_class_indices(held_out) == codes))
        scores[config] = {
            "name": describe_config(config),
            "loss": losses[config],
            "accuracy": accuracy,
        }
    return evaluator.select_best(scores, reason)


def _is_default(config: ModelConfig, default: ModelConfig) -> bool:
    """Return whether `config` equals `default`, joint refinement aside."""
    return replace(config, joint=default.joint, pull=default.pull) == default


def _compute_losses(
    evaluator: CandidateEvaluator[Array], codes: Array, previous: ModelConfig | None
) -> dict[ModelConfig, float]:
    """Return each candidate's negative log posterior, given the held-out class `codes`."""
    prior_odds = [
        DEFAULT_PRIOR_ODDS ** _is_default(config, evaluator.default_config)
        * JOINT_PRIOR_ODDS ** bool(config.joint)
        * PREVIOUS_PRIOR_ODDS ** (config == previous)
        for config in evaluator.results
    ]
    losses = -compute_log_posterior(list(evaluator.results.values()), codes, np.array(prior_odds))
    return dict(zip(evaluator.results, losses.tolist(), strict=True))


def _score_held_out(sample: SelectionSample, points: Array, config: ModelConfig) -> Array:
    """Return the out-of-fold propagated scores of `sample`'s labels, on the graph of `points`."""
    labels = sample.labels
    with use_sample_executor():
        X, embedding = as_row_blocks(sample.X, len(points)), as_row_blocks(points, len(points))
        graph = build_knn_graph(embedding, config)
        propagator = Propagator(X, sample.X, graph, embedding, None, config, labels.n_classes)
        folds = assign_stratified_folds(labels, N_FOLDS, config.seed)
        held_out = np.zeros((len(labels), labels.n_classes), np.float32)
        for fold in range(folds.max() + 1):
            training = labels.select_subset(folds != fold)
            scores = propagator(training, tol_factor=FOLD_TOL_FACTOR).scores.gather()
            scale = compute_score_scale(scores[training.select_unlabelled(np.arange(len(scores)))])
            held_out[folds == fold] = scores[labels.rows[folds == fold]] / scale
    return held_out[folds >= 0]
