"""Pairwise distances and exact (brute-force) k-nearest-neighbour search, by matrix products."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import iter_tiles
from dasklrr.blocks.reductions import select_block_rows, stack_blocks
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.types import Array

# The number of entries in one tile of a distance matrix.
TILE_VALUES = 2**18
MAX_KEYS_PER_SCAN = 4096

#: Neighbour ids and squared distances, each of shape (n_queries, k), nearest first.
#: Missing neighbours are padded with -1 and infinity.
type TopK = tuple[Array, Array]


class CandidatePairs(NamedTuple):
    """Candidate (query, key) pairs and their squared distances, each of shape (n_pairs,)."""

    query: Array
    key: Array
    distance: Array


NO_CANDIDATES = CandidatePairs(*(np.empty(0, dtype) for dtype in (np.int32, np.int32, np.float32)))


def compute_squared_distances(X: Array, Y: Array) -> Array:
    """Return |X[i] - Y[j]|^2, of shape (len(X), len(Y)). Rounding can make an entry negative."""
    return compute_squared_norms(X)[:, None] - 2 * X @ Y.T + compute_squared_norms(Y)


def compute_partial_distances(X: Array, Y: Array) -> Array:
    """Return |X[i] - Y[j]|^2 - |X[i]|^2, which suffices to rank the rows of `Y` for each i."""
    return compute_squared_norms(Y) - 2 * X @ Y.T


def _iter_half_distances(queries: Array, keys: Array) -> Iterator[tuple[slice, Array]]:
    """Yield tiles of `queries`, with half their squared distances to all `keys`.

    Both sides are centred on the keys, so that float32 resolves distances that are small relative
    to the norms. The norms are appended as two columns, so that a tile is a single product.
    """
    if not len(keys):
        return
    center = keys.mean(axis=0)
    right = np.ones((len(keys), keys.shape[1] + 2), np.float32)
    right[:, -1] = compute_squared_norms(np.subtract(keys, center, out=right[:, :-2])) / 2
    for tile in iter_tiles(len(queries), max(TILE_VALUES // max(right.shape), 128)):
        left = np.empty((tile.stop - tile.start, right.shape[1]), np.float32)
        np.subtract(center, queries[tile], out=left[:, :-2])
        left[:, -2], left[:, -1] = compute_squared_norms(left[:, :-2]) / 2, 1
        yield tile, left @ right.T


def _select_smallest(
    half_distances: Array, k: int, bound: Array | None, axis: int
) -> tuple[Array, Array, Array]:
    """Return (rows, columns, squared distances) that include the `k` smallest along `axis`.

    Comparing with the squared distance `bound` costs far less than partitioning, which therefore
    runs only if `bound` is None or admits too many entries.
    """
    limit = np.inf if bound is None else np.expand_dims(bound / 2, axis)
    mask = None if bound is None else half_distances <= limit
    if mask is None or np.count_nonzero(mask) > 4 * k * half_distances.shape[1 - axis]:
        if kth := min(k, half_distances.shape[axis]) - 1:
            threshold = np.partition(half_distances, kth, axis).take(kth, axis)
        else:
            threshold = half_distances.min(axis)
        mask = half_distances <= np.minimum(limit, np.expand_dims(threshold, axis))
    indices = np.flatnonzero(mask)
    rows, columns = np.divmod(indices.astype(np.int32), np.int32(half_distances.shape[1]))
    return rows, columns, np.maximum(2 * half_distances.ravel()[indices], 0)


def scan_candidates(
    queries: Array, keys: Array, k: int, bound: Array | None = None, key_bound: Array | None = None
) -> tuple[CandidatePairs, CandidatePairs]:
    """Return the forward and reverse candidate pairs between `queries` and `keys`.

    The forward pairs include each query's `k` nearest keys within its squared distance `bound`.
    The reverse pairs reuse the distances with the roles swapped: they include each key's `k`
    nearest queries within `key_bound`, and are empty if that is None.
    """
    forward, reverse = [NO_CANDIDATES], [NO_CANDIDATES]
    for tile, half_distances in _iter_half_distances(queries, keys):
        tile_bound = None if bound is None else bound[tile]
        query, key, distance = _select_smallest(half_distances, k, tile_bound, 1)
        forward.append(CandidatePairs(query + tile.start, key, distance))
        if key_bound is not None:
            query, key, distance = _select_smallest(half_distances, k, key_bound, 0)
            reverse.append(CandidatePairs(key, query + tile.start, distance))
    return stack_blocks(forward), stack_blocks(reverse)


def select_top_k(pairs: CandidatePairs, n_queries: int, k: int) -> TopK:
    """Return the `k` nearest keys among the `pairs` of each query below `n_queries`."""
    # Non-negative floats sort as their bits do, so one integer sort orders by (query, distance).
    sort_key = pairs.query.astype(np.int64) << 32
    sort_key |= np.abs(pairs.distance).view(np.int32)
    order = np.argsort(sort_key)
    counts = np.bincount(pairs.query, minlength=n_queries)
    mask = np.arange(k) < counts[:, None]
    selected = order[((counts.cumsum() - counts)[:, None] + np.arange(k))[mask]]
    keys = np.full((n_queries, k), -1, pairs.key.dtype)
    distances = np.full((n_queries, k), np.inf, np.float32)
    keys[mask], distances[mask] = pairs.key[selected], pairs.distance[selected]
    return keys, distances


def to_candidate_pairs(keys: Array, distances: Array) -> CandidatePairs:
    """Invert `select_top_k`: flatten `keys` and `distances`, dropping the padding."""
    mask = keys >= 0
    return CandidatePairs(np.nonzero(mask)[0].astype(np.int32), keys[mask], distances[mask])


def mark_retrieved(expected: Array, retrieved: Array) -> Array:
    """Return, for each non-padding id in `expected`, whether that row of `retrieved` has it.

    Both have shape (n_queries, k). The mean of the result is the recall.
    """
    return (expected[:, :, None] == retrieved[:, None, :]).any(axis=2)[expected >= 0]


def find_exact_neighbors(
    queries: Array, keys: Array, k: int, exclude: Array | None = None, antipodal: bool = False
) -> TopK:
    """Find the exact Euclidean k nearest `keys` of each query, in memory.

    Parameters
    ----------
    queries : ndarray of shape (n_queries, n_features)
    keys : ndarray of shape (n_keys, n_features)
    k : int
        The number of neighbours.
    exclude : ndarray of shape (n_queries,), optional
        The index of a key to exclude for each query, typically the query itself.
    antipodal : bool
        Whether to search the negated keys too, under the same indices.

    Returns
    -------
    indices, squared_distances : ndarray of shape (n_queries, k)
        Nearest first; padded with -1 and infinity if there are fewer than `k` keys.
    """
    signs, n_scans = (1, -1)[: 1 + antipodal], len(keys) // MAX_KEYS_PER_SCAN + 1
    previous: list[CandidatePairs] = []
    bound, n_candidates = None, k + (exclude is not None)
    for start in range(n_scans):  # each subset of the keys tightens the bound for the next
        subset = keys[start::n_scans]
        scans = (scan_candidates(queries, sign * subset, n_candidates, bound) for sign in signs)
        pairs = stack_blocks([forward for forward, _ in scans])
        pairs = pairs._replace(key=pairs.key * np.int32(n_scans) + np.int32(start))
        if exclude is not None:
            pairs = select_block_rows(pairs, np.flatnonzero(pairs.key != exclude[pairs.query]))
        top_k = select_top_k(stack_blocks([*previous, pairs]), len(queries), k)
        previous, bound = [to_candidate_pairs(*top_k)] if n_scans > 1 else [], top_k[1][:, -1]
    return top_k
