"""The propagation stage: label propagation, the ensemble, calibration and diagnostics."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, use_local_executor
from dasklrr.blocks.selection import delete_rows, insert_rows, shift_indices
from dasklrr.diagnostics.calibration import Calibration
from dasklrr.diagnostics.metrics import LabellingMetrics, PredictionCounts, compute_metrics
from dasklrr.diagnostics.novel_classes import NovelGroup, find_novel_classes
from dasklrr.diagnostics.novelty import CERTAIN_NOVELTY, NoveltyScores, discount_by_novelty
from dasklrr.diagnostics.outliers import BLANK_ROW_SCORE, PCAResidualModel
from dasklrr.errors import InputError
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.model_selection.cross_validation import (
    ENSEMBLE_SAMPLE_SIZE,
)
from dasklrr.preprocessing.sampling import sample_raw_rows
from dasklrr.semi_supervised.ensemble.models import INDUCTIVE_WEIGHTS, Ensemble, EnsembleInputs
from dasklrr.semi_supervised.scores import compute_softmax
from dasklrr.types import Array
from dasklrr.workflow.ensemble import EnsembleFit, fit_ensemble
from dasklrr.workflow.graph import GraphJob, score_outliers
from dasklrr.workflow.prediction import NoveltyModel, Predictor, sample_anchor_indices
from dasklrr.workflow.zero_rows import exclude_from_labels, exclude_from_model, find_zero_rows


@dataclass(frozen=True)
class LabellingResult:
    """The result of the propagation stage.

    Attributes
    ----------
    probabilities : RowBlocks of shape (n_samples, n_classes)
        All zero for a row that no label reaches.
    outliers, novelty : RowBlocks of shape (n_samples,)
        Outlier and novelty scores. A row is flagged as novel above 0.
    suspicion, suggested : arrays of shape (n_labels,)
        Each label's error probability (or NaN) and out-of-fold prediction (or -1).
    predictor : Predictor
    n_components, n_unreached : int
        The connected components of the graph, and the rows without a label, `zero_rows` aside.
    convergence : Convergence
    metrics : LabellingMetrics
    zero_rows : array
        The indices of the zero vectors that are missing data.
    """

    probabilities: RowBlocks[Array]
    outliers: RowBlocks[Array]
    suspicion: Array
    suggested: Array
    predictor: Predictor
    n_components: int
    n_unreached: int
    convergence: Convergence
    metrics: LabellingMetrics
    novelty: RowBlocks[Array]
    zero_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def unfamiliar(self) -> RowBlocks[Array]:
        """Whether each row is flagged as belonging to no labelled class."""
        return self.novelty.map(np.greater, 0)


def run_propagation_stage(
    X: RowBlocks[Array], labels: Labels, outside: Array, job: GraphJob
) -> LabellingResult:
    """Label the rows `X` from `labels`, on the graph of `job`. The rows `outside` have no class.

    The ensemble makes dozens of small solves. If its sample is all the rows anyway, they run in
    this process: on a cluster, each of their iterations would wait for the scheduler.
    """
    is_local = job.config.refine and len(X) <= ENSEMBLE_SAMPLE_SIZE
    with use_local_executor() if is_local else nullcontext():
        if not len(zero_rows := find_zero_rows(X, job)):
            return _label_rows(X, labels, outside, job)
        if not (remaining_labels := exclude_from_labels(labels, zero_rows)):
            raise InputError("every labelled row is a zero vector; label rows that have features")
        labelling = _label_rows(
            delete_rows(X, zero_rows),
            remaining_labels,
            shift_indices(np.setdiff1d(outside, zero_rows), zero_rows),
            exclude_from_model(job, zero_rows),
        )
        return _insert_zero_rows(labelling, zero_rows, labels, outside, X.bounds)


def _insert_zero_rows(
    labelling: LabellingResult, zero_rows: Array, labels: Labels, outside: Array, bounds: list[int]
) -> LabellingResult:
    """Extend a `labelling` that excludes `zero_rows` to all rows, in blocks with these `bounds`.

    `labels` and `outside` are indexed among all rows.
    """
    # Zero vector i precedes the remaining row with the index offsets[i].
    offsets, metrics = shift_indices(zero_rows, zero_rows), labelling.metrics
    groups = [
        NovelGroup(
            size=group["size"], rows=(rows + np.searchsorted(offsets, rows, "right")).tolist()
        )
        for group in metrics.missing_groups
        for rows in [np.array(group["rows"])]
    ]
    n_unfamiliar = metrics.n_unfamiliar + len(np.setdiff1d(zero_rows, np.r_[labels.rows, outside]))
    unchecked = np.flatnonzero(np.isin(labels.rows, zero_rows))
    label_offsets = shift_indices(unchecked, unchecked)
    return replace(
        labelling,
        probabilities=insert_rows(labelling.probabilities, zero_rows, 0, bounds),
        outliers=insert_rows(labelling.outliers, zero_rows, BLANK_ROW_SCORE, bounds),
        novelty=insert_rows(labelling.novelty, zero_rows, CERTAIN_NOVELTY, bounds),
        suspicion=np.insert(labelling.suspicion, label_offsets, np.nan),
        suggested=np.insert(labelling.suggested, label_offsets, -1),
        metrics=replace(metrics, missing_groups=groups, n_unfamiliar=n_unfamiliar),
        zero_rows=zero_rows,
    )


def _label_rows(
    X: RowBlocks[Array], labels: Labels, outside: Array, job: GraphJob
) -> LabellingResult:
    """Like `run_propagation_stage`, for rows `X` without missing data."""
    seed, sample = job.config.seed, sample_raw_rows(X, job.config.seed)
    fit = fit_ensemble(X, sample, labels, job)
    validator = fit.validator
    novelty_scores = NoveltyScores.fit(validator, fit.graph, outside, seed)
    novelty = novelty_scores.scores.map(
        _mark_certainly_novel, fit.is_blank, fit.is_unreached
    ).persist()
    precision = novelty_scores.novelty_precision

    inputs = fit.propagated.scores.zip(validator.features, validator.smoothed, fit.is_unreached)
    model = broadcast_value(fit.model), validator.weights, fit.calibration
    annotated = inputs.partition_indices(np.union1d(labels.rows, outside))
    probabilities, counts = inputs.map_reduce(_predict_block, novelty, precision, annotated, *model)

    anchors = sample_anchor_indices(len(X), seed)
    anchor_probabilities = inputs.select_rows(anchors).map(_predict_transductive, *model).gather()
    residual_model = PCAResidualModel.fit(sample, job.representation.features.scaling, seed)
    novelty_model = NoveltyModel(novelty.take(anchors), precision, residual_model)
    groups = find_novel_classes(validator.smoothed, novelty, counts.sizes, outside, seed)
    return LabellingResult(
        probabilities=probabilities,
        outliers=score_outliers(X, residual_model, job, fit.graph),
        suspicion=fit.noise.label_error_probability,
        suggested=fit.noise.suggested,
        predictor=_build_predictor(job, fit, anchor_probabilities, novelty_model, sample),
        n_components=fit.graph.n_components,
        n_unreached=counts.n_unreached,
        convergence=fit.propagated.convergence,
        metrics=compute_metrics(validator, fit.noise, fit.estimate, fit.baseline, counts, groups),
        novelty=novelty,
    )


def _build_predictor(
    job: GraphJob,
    fit: EnsembleFit,
    probabilities: Array,
    novelty_model: NoveltyModel,
    sample: Array,
) -> Predictor:
    """Combine the anchors' transductive `probabilities` with the inductive models of `fit`."""
    embedding = fit.propagated.points, fit.propagated.augmenter
    return replace(
        Predictor.fit(
            job.representation, job.config, probabilities, novelty_model, sample, *embedding
        ),
        regression=fit.model.to_inductive_model(fit.pca, fit.validator.weights),
        inverse_temperature=fit.calibration.inverse_temperature,
        floor=fit.calibration.floor,
    )


def _mark_certainly_novel(novelty: Array, is_blank: Array, is_unreached: Array) -> Array:
    return np.where(is_blank | is_unreached, np.maximum(novelty, CERTAIN_NOVELTY), novelty)


def _predict_block(
    block: tuple[Array, ...],
    novelty: Array,
    novelty_precision: float,
    annotated: tuple[Array, ...],
    model: Ensemble,
    weights: Array,
    calibration: Calibration,
) -> tuple[Array, PredictionCounts]:
    """Return the probabilities of a `block` of (*ensemble inputs, is_unreached), and counts."""
    *inputs, is_unreached = block
    closed_set = calibration(model(EnsembleInputs(*inputs), weights))
    closed_set[is_unreached] = 0
    probabilities = discount_by_novelty(closed_set, novelty, novelty_precision)
    counts = PredictionCounts.from_block(probabilities, closed_set, novelty, annotated[0])
    return probabilities, counts


def _predict_transductive(
    block: tuple[Array, ...], model: Ensemble, weights: Array, calibration: Calibration
) -> Array:
    """Like `_predict_block`, with only the base models that need the graph."""
    *inputs, is_unreached = block
    scores = model(EnsembleInputs(*inputs), weights * (1 - INDUCTIVE_WEIGHTS))
    logits = (scores + calibration.bias) * calibration.inverse_temperature
    return compute_softmax(logits) * ~is_unreached[:, None]
