"""The labelling job: model selection, representation, graph and label propagation."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from dasklrr.diagnostics.checks import check_labelling, emit_warnings
from dasklrr.errors import InputError
from dasklrr.labels import Labels, NamedLabels
from dasklrr.model_selection.result import SelectionResult
from dasklrr.model_selection.supervised import select_model_by_labels
from dasklrr.semi_supervised.propagation import warn_if_incomplete
from dasklrr.types import Json
from dasklrr.workflow.graph import GraphJob, JobInputs, run_graph_stage
from dasklrr.workflow.propagation import LabellingResult, run_propagation_stage
from dasklrr.workflow.stages import NO_CACHE, StageCache, select_fields


@dataclass(frozen=True)
class LabellingJob(GraphJob):
    """The results of every stage of a labelling job."""

    labelling: LabellingResult

    def summarize_model(self) -> Json:
        """Return the model selection and the labelling's metrics, under their public keys."""
        return super().summarize_model() | asdict(self.labelling.metrics)


def run_labelling_job(
    inputs: JobInputs,
    labels: NamedLabels | None,
    cache: StageCache = NO_CACHE,
    outside: np.ndarray | None = None,
) -> LabellingJob:
    """Label every row.

    Parameters
    ----------
    inputs : JobInputs
        The rows and the user's settings; model selection completes those.
    labels : NamedLabels or None
    cache : StageCache
    outside : array, optional
        The sorted indices of the rows that are annotated as belonging to no class.

    Returns
    -------
    LabellingJob

    Raises
    ------
    InputError
        If there are no labels.
    """
    outside = np.empty(0, np.int64) if outside is None else outside
    if not labels:
        raise InputError("no row has a label; give at least one for each class")
    selection = select_labelling_model(inputs, labels, cache)
    job = run_graph_stage(inputs, labels, selection, cache)
    # The stage names only classes with one label, so renaming any other keeps its cache key.
    counts = labels.counts.tolist()
    names = [name * (count < 2) for name, count in zip(labels.classes, counts, strict=True)]
    stage_labels = NamedLabels(labels.rows, labels.codes, labels.n_classes, names)
    labelling = cache.get_or_compute(
        "propagate", run_propagation_stage, inputs.X, stage_labels, outside, job
    )
    warn_if_incomplete(labels, labelling.n_unreached, "rows")
    emit_warnings(check_labelling(labels, labelling.metrics))
    return LabellingJob(selection, job.representation, job.graph, labelling)


def select_labelling_model(
    inputs: JobInputs, labels: Labels, cache: StageCache = NO_CACHE
) -> SelectionResult:
    """Run the model selection stage for `inputs`, by cross-validation of `labels`.

    On large data the previous round's selection is favoured, since its graph is stored. It is
    deliberately not in the key: otherwise no rerun would match the key of the run before it.
    """
    X, user_params = inputs.X, inputs.user_params
    previous = cache.find_latest("choose", X=X, user_params=user_params, n_clusters=None)
    select_model = partial(select_model_by_labels, previous=previous and previous.config)
    return cache.get_or_compute(
        "choose", select_model, X, select_fields(labels, Labels), user_params
    )
