"""Precomputed graphs: validation, conversion to `Graph`, and a diffusion embedding."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from dasklrr.blocks import as_row_blocks, require_memory, sample_indices
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.graph.edges import Graph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.linalg.sharded import MatrixShard
from dasklrr.representation.coefficients import to_padded
from dasklrr.types import Array

# Smaller weights, relative to the maximum, are raised to this: float32 would lose them.
MIN_RELATIVE_WEIGHT = 1e-15
N_DIFFUSION_FEATURES = 64
N_DIFFUSION_STEPS = 16
# `_is_distance_matrix` samples this many rows, and this many edges of each.
N_CHECKED_ROWS, N_CHECKED_EDGES = 200, 30
# The fraction of rows with a negative correlation: under 0.1 for affinities, 0.9 for distances.
MAX_INVERTED_FRACTION = 0.65


def as_weights(W: Any, name: str = "W") -> sp.csr_array:
    """Return a float64 CSR copy of the sparse or dense matrix `W`, called `name` in errors.

    Raises `InputError` unless all entries are real, finite and non-negative.
    """
    W = W if sp.issparse(W) else np.asarray(W)
    if W.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers as weights, not {W.dtype}")
    W = sp.csr_array(W, dtype=np.float64, copy=True)
    index_dtype = sp.get_index_dtype(maxval=max(W.nnz, *W.shape))
    W.indices, W.indptr = sp.safely_cast_index_arrays(W, index_dtype)
    validate_weights(W.data, lambda i: f"{W.tocoo().row[i]}, {W.indices[i]}", name)
    return W


def validate_weights(weights: Array, format_edge: Callable[[int], str], name: str) -> None:
    """Raise `InputError` if the `weights` of the graph `name` are negative or non-finite.

    `format_edge(i)` describes the endpoints of `weights[i]`.
    """
    if len(invalid := np.flatnonzero(~(weights >= 0) | np.isinf(weights))):
        raise InputError(
            f"{name} has {len(invalid):,} negative or non-finite weights, the first being "
            f"{weights[invalid[0]]:g} at ({format_edge(invalid[0])}); "
            "clip them, or take absolute values"
        )


def as_square_weights(W: Any, name: str = "W") -> sp.csr_array:
    """Like `as_weights`, and raise `InputError` unless `W` is square and not empty."""
    shape = np.shape(W)
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise InputError(f"{name} must be a square matrix of weights, not of shape {shape}")
    return as_weights(W, name)


def symmetrize_adjacency(W: sp.csr_array) -> sp.csr_array:
    """Return (W + W') / 2 without its diagonal and without stored zeros."""
    W = sp.csr_array((W.data / 2, W.indices, W.indptr), W.shape)
    W = W + W.T
    return W - sp.diags_array(W.diagonal()) if W.diagonal().any() else W


def validate_adjacency(W: Any, name: str = "W") -> sp.csr_array:
    """Validate a precomputed affinity matrix and symmetrise it.

    Parameters
    ----------
    W : sparse matrix or array-like of shape (n_nodes, n_nodes)
    name : str
        The matrix's name in errors and warnings.

    Returns
    -------
    csr_array
        (W + W') / 2 without its diagonal.

    Raises
    ------
    InputError
        If `W` is not square, has invalid weights, or has no off-diagonal entry.

    Warns
    -----
    DasklrrWarning
        If `W` is asymmetric or appears to hold distances.
    """
    W = as_square_weights(W, name)
    if W.count_nonzero() == np.count_nonzero(W.diagonal()):
        raise InputError(f"{name} has no links: all its entries off the diagonal are zero")
    if _is_distance_matrix(W):
        message = (
            f"{name} seems to hold distances: larger weights connect less similar rows; pass "
            "affinities, such as exp(-d^2 / s^2), or 1 for each of a row's nearest neighbours"
        )
        warnings.warn(message, DasklrrWarning, stacklevel=2)
    if entry := _find_asymmetric_entry(W):
        i, j = entry
        message = (
            f"{name} is not symmetric: it has {W[i, j]:g} at ({i}, {j}) and {W[j, i]:g} at "
            f"({j}, {i}); the mean of the two directions is used"
        )
        warnings.warn(message, DasklrrWarning, stacklevel=2)
    return symmetrize_adjacency(W)


def _find_asymmetric_entry(W: sp.csr_array) -> tuple[int, int] | None:
    """Return the (row, column) at which `W` most exceeds its transpose, unless by rounding only."""
    difference = W - W.T
    if difference.data.max(initial=0) <= 1e-4 * W.max():
        return None
    index = difference.data.argmax()
    row = np.searchsorted(difference.indptr, index, "right") - 1
    return int(row), int(difference.indices[index])


def _is_distance_matrix(W: sp.csr_array) -> bool:
    """Return whether weight and neighbourhood overlap are negatively correlated in `W`.

    The overlap of an edge is the cosine similarity of its endpoints' rows. Rows are sampled.
    """
    covariances = []
    for row in sample_indices(W.shape[0], N_CHECKED_ROWS, 0):
        row_edges = W[[row]]
        nodes = row_edges.indices[(row_edges.indices != row) & (row_edges.data > 0)]
        nodes = np.r_[row, nodes[:: len(nodes) // N_CHECKED_EDGES + 1]]
        if len(nodes) > 4:
            edges = W[nodes] / row_edges.data.max()
            weights = edges[[0]][:, nodes[1:]].toarray()[0]
            # Without self-loops, a node's largest edge would never count towards the overlap.
            loops = edges.max(axis=1).toarray().ravel(), (np.arange(len(nodes)), nodes)
            edges = edges.maximum(sp.csr_array(loops, edges.shape))
            edges = sp.diags_array((edges.power(2).sum(axis=1) + 1e-300) ** -0.5) @ edges
            if np.ptp(weights) > 1e-6:
                overlaps = (edges[1:] @ edges[[0]].T).toarray()
                covariances.append((weights - weights.mean()) @ overlaps)
    is_conclusive = len(covariances) >= N_CHECKED_ROWS // 4
    return is_conclusive and bool(np.less(covariances, 0).mean() > MAX_INVERTED_FRACTION)


def reorder_nodes(W: sp.csr_array) -> tuple[sp.csr_array, Array]:
    """Permute `W` into reverse Cuthill-McKee order, which keeps edges within shards.

    Also returns the node of each original row.
    """
    order = reverse_cuthill_mckee(W, symmetric_mode=True)
    nodes, W = np.argsort(order).astype(np.int32), W[order]
    return sp.csr_array((W.data, nodes[W.indices], W.indptr), W.shape), nodes


def _rescale_to_float32(W: sp.csr_array) -> sp.csr_array:
    data = np.maximum(W.data / W.data.max(), MIN_RELATIVE_WEIGHT).astype(np.float32)
    return sp.csr_array((data, W.indices, W.indptr), W.shape)


def as_graph(W: sp.csr_array) -> Graph:
    """Convert the result `W` of `symmetrize_adjacency` to a `Graph` with maximum weight 1.

    Each edge is stored at its endpoint of lower degree, so that a hub does not widen the padding
    of every row. Raises `LimitError` if the padded arrays exceed the memory limit.
    """
    W, nodes = reorder_nodes(_rescale_to_float32(W))
    degrees = np.diff(W.indptr)
    rank = np.argsort(np.argsort(degrees, kind="stable")).astype(np.int32)
    W.data *= np.float32(2) * (rank.repeat(degrees) < rank[W.indices])
    W.eliminate_zeros()
    W.sort_indices()
    width = int(np.diff(W.indptr).max())
    description = f"a graph of {len(nodes):,} nodes with up to {width:,} edges per node"
    require_memory(8 * len(nodes) * width, description, "keep fewer edges per node", pooled=True)
    targets, weights = to_padded(W, width)
    return Graph(as_row_blocks(targets), as_row_blocks(weights), as_row_blocks(nodes))


def compute_negative_log_degree(shard: MatrixShard) -> Array:
    """Return minus the logarithm of the weighted degree of each node in `shard`."""
    degrees = sum(part.sum(axis=1) for part in shard)
    return -np.log(degrees + MIN_RELATIVE_WEIGHT).astype(np.float32)


def compute_diffusion_features(W: sp.csr_array, seed: int = 0) -> Array:
    """Embed the nodes of a graph by diffusing random vectors along lazy random walks.

    Euclidean distances between the embedded nodes approximate diffusion distances.

    Parameters
    ----------
    W : csr_array of shape (n_nodes, n_nodes)
        A symmetric adjacency matrix.
    seed : int
        Seeds the random vectors.

    Returns
    -------
    ndarray of shape (n_nodes, N_DIFFUSION_FEATURES)
        Centred and L2-normalised rows.
    """
    W = _rescale_to_float32(W)
    degrees = W.sum(axis=1)
    transition = sp.diags_array(1 / np.where(degrees > 0, degrees, 1)) @ W
    F = np.random.default_rng(seed).standard_normal((W.shape[0], N_DIFFUSION_FEATURES), np.float32)
    for _ in range(N_DIFFUSION_STEPS):
        F = 0.3 * F + 0.7 * (transition @ F)
    return normalize_rows(F - degrees @ F / degrees.sum())
