"""The stages that labelling and clustering share: the representation and the graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import scipy.sparse as sp

from dasklrr.blocks import RowBlocks
from dasklrr.config import GraphConfig, ModelConfig, RepresentationConfig
from dasklrr.diagnostics.checks import check_graph, emit_warnings
from dasklrr.diagnostics.outliers import PCAResidualModel, compute_outlier_scores
from dasklrr.graph.affinities import as_points, build_graph, validate_affinity
from dasklrr.graph.edges import Graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.user_graph import as_graph, compute_negative_log_degree
from dasklrr.labels import Labels
from dasklrr.model_selection.result import SelectionResult
from dasklrr.preprocessing.projection import SparseProjection
from dasklrr.representation.fitting import fit_storable_representation
from dasklrr.representation.result import Representation
from dasklrr.types import Array, Json
from dasklrr.workflow.stages import NO_CACHE, StageCache, select_fields


@dataclass(frozen=True)
class JobInputs:
    """The dense rows `X` of a job, and the settings `user_params` that the user fixed.

    `graph` is the user's adjacency matrix, if any. New rows go through `projection`, if any.
    """

    X: RowBlocks[Array]
    user_params: Mapping[str, Any]
    graph: sp.csr_array | None = None
    projection: SparseProjection | None = None


@dataclass(frozen=True)
class RepresentationJob:
    """A job's results up to the representation. `sample_selection` was made on a sample."""

    sample_selection: SelectionResult
    representation: Representation

    @property
    def selection(self) -> SelectionResult:
        """The effective selection: the fallback, if the selected model collapsed on all rows."""
        has_collapsed = self.sample_selection.fallback and self.representation.fit.rank is None
        return self.sample_selection.use_fallback() if has_collapsed else self.sample_selection

    @property
    def config(self) -> ModelConfig:
        return self.selection.config

    def summarize_model(self) -> Json:
        """Return the model selection under its public keys, as in `choice_` and a job's summary."""
        return self.selection.to_json()

    @property
    def points(self) -> RowBlocks[Array]:
        """The embedding of each row in the space of the neighbour search."""
        return self.representation.fit.embedding.map(as_points, self.config)


@dataclass(frozen=True)
class GraphJob(RepresentationJob):
    """A job's results up to the graph."""

    graph: Graph


def run_representation_stage(
    inputs: JobInputs,
    labels: Labels | None,
    selection: SelectionResult,
    cache: StageCache = NO_CACHE,
) -> RepresentationJob:
    """Fit the model of `selection` to `inputs`. `labels` count only under a label constraint."""
    X, config = inputs.X, selection.config
    validate_affinity(config, len(X))
    stored = cache.get_or_compute(
        "represent",
        _fit_with_fallback,
        X,
        select_fields(labels, Labels) if labels and config.label_constraint else None,
        select_fields(config, RepresentationConfig),
        selection.fallback and select_fields(selection.fallback, RepresentationConfig),
        selection.min_rank,
    )
    representation = cache.compute_unstored("represent", Representation.attach_rows, stored, X)
    return RepresentationJob(selection, representation)


def _fit_with_fallback(
    X: RowBlocks[Array],
    labels: Labels | None,
    settings: RepresentationConfig,
    fallback: RepresentationConfig | None,
    min_rank: int,
) -> Representation:
    """Fit `settings`, or `fallback` if there is one and the rank is below `min_rank`."""
    representation = fit_storable_representation(X, settings, labels)
    if fallback and (representation.fit.rank or 0) < min_rank:
        return fit_storable_representation(X, fallback, labels)
    return representation


def run_graph_stage(
    inputs: JobInputs,
    labels: Labels | None,
    selection: SelectionResult,
    cache: StageCache = NO_CACHE,
) -> GraphJob:
    """Run `run_representation_stage`, then build the graph or adopt the user's."""
    job = run_representation_stage(inputs, labels, selection, cache)
    config, representation = job.config, job.representation
    if inputs.graph is None:
        settings = select_fields(config, GraphConfig)
        graph = cache.get_or_compute("graph", _fit_graph, representation, settings)
    else:
        graph = cache.get_or_compute("graph", as_graph, inputs.graph)
    emit_warnings(check_graph(inputs.X, config, representation.fit, graph))
    return GraphJob(selection, representation, graph)


def _fit_graph(representation: Representation, settings: GraphConfig) -> Graph:
    return build_graph(representation.fit, settings)


def score_outliers(
    X: RowBlocks[Array], residual_model: PCAResidualModel, job: GraphJob, graph: ShardedGraph
) -> RowBlocks[Array]:
    """Return the outlier score of each row of `X`, from `residual_model` and the model of `job`.

    The model's error is the row's representation error, else the distance to its k-th neighbour,
    else its negative log degree in `graph`.
    """
    if (errors := job.representation.fit.errors) is None:
        if (by_node := job.graph.kth_neighbor_distance) is None:
            by_node = graph.W.shards.map(compute_negative_log_degree)
        errors = graph.to_row_order(by_node, 4)
    scaling = job.representation.features.scaling
    return compute_outlier_scores(X, residual_model, errors.persist(), scaling, job.config.seed)
