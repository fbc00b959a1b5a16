"""The lowest eigenpairs of the normalised Laplacian, initialised from a coarsened graph.

A matrix product moves information by one edge, so the iteration count would grow with the diameter
of the graph. The coarse eigenproblem resolves the long-range structure directly.
"""

import numpy as np
from scipy.linalg import eigh

from dasklrr.blocks import broadcast_value, sample_indices
from dasklrr.cluster.metrics import compute_cluster_adjacency
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import get_block_codes
from dasklrr.linalg.components import copy_from_nearest
from dasklrr.linalg.eigen import Eigenpairs, choose_block_size, compute_lowest_eigenpairs
from dasklrr.types import Array

TOLERANCE = 0.02
NODES_PER_GROUP = 16
MIN_GROUPS, MAX_GROUPS = 128, 1024


def compute_laplacian_spectrum(
    graph: ShardedGraph, roots: Array, n_pairs: int, seed: int, tol: float = TOLERANCE
) -> Eigenpairs:
    """Return up to `n_pairs` eigenpairs of I - D^-1/2 W D^-1/2 on the components of the `roots`.

    The vectors are zero on all other components.
    """
    degrees, block_size = graph.degrees, choose_block_size(n_pairs)
    n_groups = max(np.clip(len(degrees) // NODES_PER_GROUP, MIN_GROUPS, MAX_GROUPS), 3 * block_size)
    centers = np.union1d(roots, sample_indices(len(degrees), n_groups, seed))
    centers = centers[np.isin(graph.components.take(centers), graph.components.take(roots))]
    entries = degrees.partition_indices(centers, np.arange(len(centers)))
    seeds = degrees.get_row_ranges().map(get_block_codes, entries)
    groups = copy_from_nearest(graph.W, seeds, seeds.map(np.greater_equal, 0)).persist()
    adjacency = compute_cluster_adjacency(graph, groups, len(centers))
    vectors = broadcast_value(_solve_coarse_problem(adjacency, block_size))
    start = groups.map(_prolong_vectors, degrees, vectors)
    N = graph.W.scale_symmetrically(degrees.map(np.power, -0.5).persist(), np.float32).persist()
    return compute_lowest_eigenpairs(N, start, n_pairs, tol)


def _solve_coarse_problem(adjacency: Array, block_size: int) -> Array:
    """Solve (D - W) v = value D v on the coarse graph; a last row of zeros serves group -1."""
    volumes = adjacency.sum(axis=1)
    scale = np.where(volumes > 0, volumes, 1) ** -0.5
    laplacian = (np.diag(volumes) - adjacency) * scale * scale[:, None]
    vectors = eigh(laplacian, subset_by_index=(0, min(block_size, len(adjacency)) - 1))[1]
    return np.pad(vectors * scale[:, None], ((0, 1), (0, 0))).astype(np.float32)


def _prolong_vectors(groups: Array, degrees: Array, vectors: Array) -> Array:
    return vectors[groups] * np.sqrt(degrees).astype(np.float32)[:, None]
