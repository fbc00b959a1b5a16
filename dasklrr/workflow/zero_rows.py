"""Excluding zero vectors that stand for missing data from the last stage of a job.

The stage runs on the other rows and on their induced subgraph. The excluded rows therefore enter
no propagation, cut, classifier or estimate.
"""

import warnings
from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value
from dasklrr.blocks.selection import delete_rows, shift_indices
from dasklrr.errors import DasklrrWarning
from dasklrr.graph.edges import Graph
from dasklrr.labels import Labels
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.types import Array
from dasklrr.workflow.graph import GraphJob


def find_zero_rows(X: RowBlocks[Array], job: GraphJob) -> Array:
    """Return the sorted indices of the missing rows of `X`, according to the scaling of `job`.

    A precomputed graph does not depend on the features, so none of its nodes is excluded.
    """
    scaling = job.representation.features.scaling
    if not scaling.zero_is_missing or job.config.affinity == "precomputed":
        return np.empty(0, np.int64)
    return X.map(_find_in_block, X.get_row_ranges(), scaling).gather()


def exclude_from_labels[L: Labels](labels: L, zero_rows: Array) -> L:
    """Return `labels` without those of `zero_rows`, indexed among the remaining rows."""
    keep = ~np.isin(labels.rows, zero_rows)
    rows = shift_indices(labels.rows[keep], zero_rows)
    return replace(labels, rows=rows, codes=labels.codes[keep])


def exclude_from_model(job: GraphJob, zero_rows: Array) -> GraphJob:
    """Return `job` without `zero_rows` in its embedding, errors and graph."""
    fit = job.representation.fit
    errors = None if fit.errors is None else delete_rows(fit.errors, zero_rows)
    fit = replace(fit, embedding=delete_rows(fit.embedding, zero_rows), errors=errors)
    representation = replace(job.representation, fit=fit)
    graph = _extract_subgraph(job.graph, zero_rows)
    return replace(job, representation=representation, graph=graph)


def warn_of_zero_rows(zero_rows: Array) -> None:
    """Issue a `DasklrrWarning` that counts the indices `zero_rows`, if there are any."""
    if len(zero_rows):
        message = (
            f"{len(zero_rows):,} of the rows of X are zero vectors, such as row {zero_rows[0]}; "
            "they are treated as missing data: unfamiliar, with confidence 0 and no inferred label"
        )
        warnings.warn(message, DasklrrWarning, stacklevel=3)


def _find_in_block(block: Array, span: range, scaling: Scaling) -> Array:
    return span.start + np.flatnonzero(scaling.is_missing(block))


def _extract_subgraph(graph: Graph, zero_rows: Array) -> Graph:
    deleted_nodes, nodes = np.unique(graph.get_node_ids(zero_rows)), None
    if graph.nodes is not None:
        nodes = delete_rows(graph.nodes, zero_rows)
        # Another row shares the node of the zero vectors if it has the same embedding.
        shared_nodes = nodes.map(np.intersect1d, broadcast_value(deleted_nodes)).gather()
        deleted_nodes = np.setdiff1d(deleted_nodes, shared_nodes)
        nodes = nodes.map(_map_node_ids, broadcast_value(deleted_nodes)).persist()
    targets = delete_rows(graph.targets, deleted_nodes)
    targets = targets.map(_map_node_ids, broadcast_value(deleted_nodes)).persist()
    weights, distances = delete_rows(graph.weights, deleted_nodes), graph.kth_neighbor_distance
    distances = None if distances is None else delete_rows(distances, deleted_nodes)
    return Graph(targets, weights, nodes, graph.recall, distances)


def _map_node_ids(node_ids: Array, deleted_nodes: Array) -> Array:
    """Return the new id of each node; -1, which means no edge, for a deleted one."""
    new_ids = shift_indices(node_ids, deleted_nodes).astype(node_ids.dtype)
    return np.where(np.isin(node_ids, deleted_nodes), -1, new_ids)
