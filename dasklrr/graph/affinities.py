"""The affinities by name, and graph construction from a fitted representation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dasklrr.config import GraphConfig
from dasklrr.errors import InputError, LimitError
from dasklrr.graph.coefficient_affinities import build_absolute_graph, build_colinkage_graph
from dasklrr.graph.constraint import apply_label_constraint
from dasklrr.graph.edges import Graph
from dasklrr.graph.heat import build_heat_graph
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.matching import build_matching_graph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.representation.coefficients import to_padded
from dasklrr.representation.registry import MAX_MATCHING_ROWS, MODELS, resolve_terms
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import Terms
from dasklrr.types import Array

# A zero row is moved this far from the origin, where it would be the nearest neighbour of every
# noisy unit-norm row.
ZERO_ROW_OFFSET = 3


def resolve_affinity(config: GraphConfig) -> str:
    """Return `config.affinity`, with "auto" replaced by the default of `config.model`."""
    return MODELS[config.model].affinity if config.affinity == "auto" else config.affinity


def validate_affinity(config: GraphConfig, n_rows: int) -> None:
    """Check that `config.affinity` supports the model and `n_rows` rows.

    Raises
    ------
    InputError
        If the model does not support the affinity.
    LimitError
        If `n_rows` is too large for "matching".
    """
    choices = ("auto", *MODELS[config.model].affinities)
    choices += ("precomputed",) * (config.model == "neighbors")
    if config.affinity not in choices:
        raise InputError(
            f"{config.representation} does not take affinity={config.affinity}; "
            f"use {', '.join(choices)}"
        )
    if config.affinity == "matching" and n_rows > MAX_MATCHING_ROWS:
        raise LimitError(
            f"matching takes at most {MAX_MATCHING_ROWS:,} rows, not {n_rows:,}; use absolute"
        )


def as_points(embedding: Array, config: GraphConfig) -> Array:
    """Map `embedding` to points whose Euclidean neighbours are, or approximate, the edges.

    Rows are L2-normalised, unless the affinity of `config` is Euclidean or its model is sparse.
    The shape, (n_samples, n_components), is unchanged.
    """
    embedding = embedding.astype(np.result_type(embedding, np.float32), copy=False)
    is_euclidean = resolve_affinity(config) in ("euclidean", "heat", "precomputed")
    if is_euclidean or MODELS[config.model].sparse:
        return embedding
    points = normalize_rows(embedding)
    points[~embedding.any(axis=1), :1] = ZERO_ROW_OFFSET
    return points


def compute_query_edges(
    points: Array, anchors: Array, config: GraphConfig
) -> tuple[Array, Array] | None:
    """Compute the edges from out-of-sample points to the anchors, for a sparse model.

    Each point is sparse-coded over the anchors. NNLRS and LRRLC couple the rows, so for them the
    lasso code under the same constraints is used as an approximation.

    Parameters
    ----------
    points : ndarray of shape (n_queries, n_components)
    anchors : ndarray of shape (n_anchors, n_components)
    config : GraphConfig

    Returns
    -------
    (anchor_indices, weights) or None
        Padded arrays of shape (n_queries, max_degree). None if the model is not sparse, in which
        case the nearest anchors apply.
    """
    if not MODELS[config.model].sparse:
        return None
    from dasklrr.representation.baselines.sparse_coding.solver import encode_new_rows

    terms = resolve_terms(config)
    if terms.entrywise:
        terms = Terms("squared", nonnegative=terms.nonnegative, affine=terms.affine)
        config = replace(config, lam=None)
    C = encode_new_rows(points, anchors, terms, config)
    keys, values = to_padded(C, np.diff(C.indptr).max(initial=1))
    return keys, np.abs(values)


def _build_embedding_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    return build_knn_graph(fit.embedding.map(as_points, config), config)


GRAPH_BUILDERS: dict[str, Callable[[RepresentationFit, GraphConfig], Graph]] = {
    "cosine": _build_embedding_graph,
    "euclidean": _build_embedding_graph,
    "heat": build_heat_graph,
    "absolute": build_absolute_graph,
    "colinkage": build_colinkage_graph,
    "matching": build_matching_graph,
}


def build_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    """Build the affinity graph of a fitted representation.

    Parameters
    ----------
    fit : RepresentationFit
        If it has a label `constraint`, edges between different classes are zeroed.
    config : GraphConfig
        Selects the affinity and its sparsification.

    Returns
    -------
    Graph

    Raises
    ------
    InputError
        If every coefficient of `fit` is zero.
    """
    if fit.rank == 0:
        alternative = "" if MODELS[config.model].sparse else ", or set rank"
        raise InputError(f"lam={fit.lam:g} makes every coefficient zero; raise it{alternative}")
    graph = GRAPH_BUILDERS[resolve_affinity(config)](fit, config)
    return apply_label_constraint(graph, fit.constraint) if fit.constraint else graph
