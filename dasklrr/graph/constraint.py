"""The cannot-link label constraint, for models that have no coefficients to constrain."""

from dataclasses import replace

import numpy as np

from dasklrr.graph.edges import Graph
from dasklrr.labels import Labels
from dasklrr.representation.terms import find_forbidden_pairs
from dasklrr.types import Array


def apply_label_constraint(graph: Graph, labels: Labels) -> Graph:
    """Zero the edges of `graph` between rows whose `labels` differ.

    A node of duplicate rows takes the first of their labels.
    """
    nodes, first = np.unique(graph.get_node_ids(labels.rows), return_index=True)
    codes = labels.codes[first]
    labelled = graph.targets.partition_indices(nodes, codes)
    weights = graph.weights.map(_mask_forbidden_edges, graph.targets, labelled, nodes, codes)
    return replace(graph, weights=weights)


def _mask_forbidden_edges(
    weights: Array, targets: Array, labelled: tuple[Array, ...], nodes: Array, codes: Array
) -> Array:
    rows, source_codes = labelled
    index = np.minimum(np.searchsorted(nodes, targets[rows]), len(nodes) - 1)
    target_codes = np.where(nodes[index] == targets[rows], codes[index], -1)
    weights = weights.copy()
    weights[rows] *= ~find_forbidden_pairs(source_codes, target_codes)
    return weights
