"""Feature smoothing over the graph, by truncated personalised PageRank iterations."""

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.types import Array

N_SMOOTHING_STEPS = 3
TELEPORT_PROBABILITY = 0.3
BATCH_COLUMNS = 64


def smooth_features(graph: ShardedGraph, features: RowBlocks[Array]) -> RowBlocks[Array]:
    """Return S after three steps of S = 0.3 F + 0.7 D^-1 W S, starting from S = F.

    Columns are processed in batches, so that a shard's halo needs no more memory than in a solve.

    Parameters
    ----------
    graph : ShardedGraph
        The adjacency W and the degrees D.
    features : RowBlocks of shape (n_samples, n_features)
        F, in row order.

    Returns
    -------
    RowBlocks of shape (n_samples, n_features)
        Partitioned like `features`.
    """
    W, batches = graph.W, []
    for start in range(0, features.n_columns, BATCH_COLUMNS):
        columns = features.map(_select_columns, slice(start, start + BATCH_COLUMNS))
        S = F = graph.to_node_order(columns, 4 * BATCH_COLUMNS).persist()
        for _ in range(N_SMOOTHING_STEPS):
            S = F.map(_apply_smoothing_step, W @ S, graph.degrees)
        S = graph.to_row_order(S, 4 * BATCH_COLUMNS).rechunk(features.bounds).persist_to_disk()
        batches.append(S)
    return batches[0].zip(*batches[1:]).map(np.hstack)


def _select_columns(block: Array, columns: slice) -> Array:
    return np.ascontiguousarray(block[:, columns])


def _apply_smoothing_step(F: Array, sums: Array, degrees: Array) -> Array:
    scale = ((1 - TELEPORT_PROBABILITY) / degrees).astype(F.dtype)[:, None]
    return sums.astype(F.dtype, copy=False) * scale + TELEPORT_PROBABILITY * F
