"""Batch active learning by uncertainty-weighted k-medoids.

Each unlabelled component contributes one row. The others are selected greedily to minimise

    sum_i uncertainty_i * (distance from row i to the nearest labelled or selected row),

which favours representative, uncertain and diverse rows. The sum is approximated by importance
sampling, so the cost beyond a few passes over the rows does not depend on their number.
"""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from dasklrr.blocks import RowBlocks
from dasklrr.errors import InputError, LimitError
from dasklrr.graph.edges import Graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.types import Array

type Hubs = tuple[Array, Array, Array, Array]  # component id, degree, row index, component size

MAX_COUNT = 10_000
SUGGESTION_SAMPLE_SIZE = 4000
MEDOIDS_PER_SAMPLE = 500
MAX_LABELS = 20_000
# A confident row may still belong to a class that has no label yet.
MIN_UNCERTAINTY = 0.1
# The weight of a row that is nearer to an out-of-class row than to any labelled row.
OUT_OF_CLASS_WEIGHT = 0.001


def select_suggestions(
    graph: Graph,
    points: RowBlocks[Array],
    probabilities: RowBlocks[Array],
    labels: Labels,
    count: int,
    seed: int = 0,
    antipodal: bool = False,
    skip: ArrayLike = (),
    outside: ArrayLike = (),
) -> Array:
    """Return the indices of up to `count` unlabelled rows, in decreasing order of gain.

    `points` is the embedding that `graph` was built on; with `antipodal`, x and -x are identical.
    The row indices `skip` and `outside` are never returned. `outside` is annotated as of no class,
    so the rows near it are down-weighted.
    """
    validate_suggestion_count(count)
    outside = np.asarray(outside, np.int64)
    excluded = np.union1d(labels.rows, np.r_[np.asarray(skip, np.int64), outside])
    count = min(count, len(points) - len(excluded))
    rng = np.random.default_rng(seed)
    uncertainty, (total, n_unreached) = probabilities.map_reduce(_compute_uncertainty)
    # Once labelled, an unreached component is expected to have the mean uncertainty.
    uncertainty = uncertainty.map(np.nan_to_num, True, total / (len(points) - n_unreached))
    selected = _find_unreached_hubs(graph, probabilities) if n_unreached else np.empty(0, np.int64)
    selected = selected[~np.isin(selected, excluded)][:count]
    while len(selected) < count:
        rows, weights = _sample_by_uncertainty(uncertainty, np.union1d(excluded, selected), rng)
        center_indices = np.r_[rng.permutation(labels.rows)[:MAX_LABELS], selected]
        sample, centers = np.split(points.take(np.r_[rows, center_indices]), [len(rows)])
        nearest = _compute_nearest_distances(sample, centers, antipodal)
        if len(outside):
            gaps = _compute_nearest_distances(sample, points.take(outside[:MAX_LABELS]), antipodal)
            weights = np.where(gaps < nearest, OUT_OF_CLASS_WEIGHT * weights, weights)
        n_medoids = min(count - len(selected), MEDOIDS_PER_SAMPLE, len(rows))
        distances = _compute_pairwise_distances(sample, antipodal)
        medoids = select_greedy_medoids(distances, nearest, weights, n_medoids)
        del distances  # up to 64 MB
        selected = np.r_[selected, rows[medoids]]
    return selected


def validate_suggestion_count(count: int) -> None:
    """Raise unless `count` is an integer from 1 to `MAX_COUNT`."""
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"the number of suggestions must be a whole number above 0, not {count!r}")
    if count > MAX_COUNT:
        raise LimitError(f"{count:,} suggestions are over the limit of {MAX_COUNT:,} in one batch")


def select_greedy_medoids(
    distances: Array, nearest: Array, weights: Array, count: int
) -> list[int]:
    """Greedily select `count` medoids that minimise `sum(weights * nearest)`.

    `nearest` is each row's distance to the existing centres, and `distances` is the symmetric
    distance matrix. Each step updates the gains only from the rows that change their medoid.
    """

    def compute_gains(rows: Array) -> Array:
        savings = nearest[rows, None] - distances[rows]
        return weights[rows] @ np.maximum(savings, 0, out=savings)

    nearest, weights, selected = nearest.copy(), weights.astype(distances.dtype), []
    gains = compute_gains(np.arange(len(nearest))).astype(np.float64)
    for _ in range(count):
        best = int(gains.argmax())
        selected.append(best)
        closer = np.flatnonzero(distances[best] < nearest)
        gains -= compute_gains(closer)
        nearest[closer] = distances[best, closer]
        gains += compute_gains(closer)
        gains[best] = -np.inf
    return selected


def _compute_nearest_distances(queries: Array, keys: Array, antipodal: bool) -> Array:
    return np.sqrt(find_exact_neighbors(queries, keys, 1, antipodal=antipodal)[1][:, 0])


def _compute_pairwise_distances(points: Array, antipodal: bool) -> Array:
    points = points if antipodal else points - points.mean(axis=0)
    products, squares = points @ points.T, compute_squared_norms(points)
    products = np.abs(products) if antipodal else products
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0), dtype=np.float32)


def _compute_uncertainty(probabilities: Array) -> tuple[Array, tuple[float, int]]:
    """Return `(1 - margin) ** 2` (NaN if unreached), with its sum and its NaN count."""
    ranked = np.sort(probabilities, axis=1)
    margin = ranked[:, -1] - (ranked[:, -2] if ranked.shape[1] > 1 else 0)
    uncertainty = np.where(ranked[:, -1] > 0, np.maximum(1 - margin, MIN_UNCERTAINTY) ** 2, np.nan)
    return uncertainty, (np.nansum(uncertainty, dtype=np.float64), int(np.isnan(uncertainty).sum()))


def _sample_by_uncertainty(
    uncertainty: RowBlocks[Array], excluded: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return row indices and importance weights, by stratified sampling of `uncertainty`."""
    uncertainty = uncertainty.map(_zero_excluded, uncertainty.partition_indices(excluded))
    starts = np.cumsum([0, *uncertainty.reduce(_sum_block)])
    stratum, size = starts[-1] / SUGGESTION_SAMPLE_SIZE, SUGGESTION_SAMPLE_SIZE
    quantiles = stratum * (np.arange(size) + rng.random(size))
    parts = np.split(quantiles, np.searchsorted(quantiles, starts[1:-1]))
    local = uncertainty.with_blocks([q - start for q, start in zip(parts, starts, strict=False)])
    rows, weights = uncertainty.map(_invert_cdf, local, uncertainty.get_row_ranges()).gather()
    return rows, np.maximum(weights, stratum)


def _zero_excluded(uncertainty: Array, excluded: tuple[Array]) -> Array:
    uncertainty = uncertainty.astype(np.float64)
    uncertainty[excluded[0]] = 0
    return uncertainty


def _sum_block(uncertainty: Array) -> list[float]:
    return [uncertainty.sum()]


def _invert_cdf(uncertainty: Array, quantiles: Array, span: range) -> tuple[Array, Array]:
    rows = np.unique(np.searchsorted(uncertainty.cumsum(), quantiles, side="right"))
    rows = rows[rows < len(uncertainty)]
    return rows + span.start, uncertainty[rows]


def _find_unreached_hubs(graph: Graph, probabilities: RowBlocks[Array]) -> Array:
    """Return the row of highest degree in each unlabelled component, the largest first."""
    sharded = ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes)
    nodes = sharded.to_row_order(sharded.components.zip(sharded.degrees), 16)
    nodes = nodes.rechunk(probabilities.bounds)
    hubs = probabilities.map(_find_block_hubs, nodes, nodes.get_row_ranges()).gather()
    *_, rows, sizes = _reduce_hubs(*hubs)
    return rows[np.argsort(-sizes, kind="stable")]


def _find_block_hubs(probabilities: Array, nodes: tuple[Array, Array], span: range) -> Hubs:
    rows = np.flatnonzero(~probabilities.any(axis=1))
    return _reduce_hubs(nodes[0][rows], nodes[1][rows], rows + span.start, np.ones(len(rows)))


def _reduce_hubs(components: Array, degrees: Array, rows: Array, sizes: Array) -> Hubs:
    """Keep the entry of highest degree in each component, with the sum of its entries' sizes."""
    order = np.argsort(-degrees, kind="stable")
    ids, first, member = np.unique(components[order], return_index=True, return_inverse=True)
    return ids, degrees[order[first]], rows[order[first]], np.bincount(member, sizes[order])
