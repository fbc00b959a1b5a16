"""The coarse quantiser of the IVF index: k-means centroids of cells of a few hundred rows."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from dasklrr.blocks import (
    RowBlocks,
    as_row_blocks,
    broadcast_value,
    compute_shard_rows,
    iter_tiles,
    make_even_bounds,
    sample_indices,
    shuffle_records,
    use_local_executor,
)
from dasklrr.blocks.exchange import find_owner_blocks
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors.exact import find_exact_neighbors
from dasklrr.types import Array

TRAINING_ROWS_PER_CELL = 48
N_LLOYD_ITERATIONS = 4
MAX_CELLS = 2**16
CELLS_PER_REGION = 32
CANDIDATES_PER_REGION = 512
# The degree of the centroids' k-NN graph, by which cells are numbered.
N_CENTROID_NEIGHBORS = 8


def group_indices_by_label(labels: Array) -> list[tuple[int, Array]]:
    """Return `(label, indices)` for each distinct value of the non-negative integer `labels`."""
    narrow = labels.astype(np.min_scalar_type(labels.max(initial=0)))  # NumPy radix-sorts these
    order = np.argsort(narrow, kind="stable")
    counts = np.bincount(labels)
    ends = counts.cumsum()
    return [(int(i), order[ends[i] - counts[i] : ends[i]]) for i in np.flatnonzero(counts)]


def assign_to_centroids(points: Array, centers: Array) -> Array:
    """Return the index of the nearest row of `centers` for each row of `points`."""
    origin = centers.mean(axis=0)
    centers = centers - origin
    half_norms = compute_squared_norms(centers) / 2
    labels = np.empty(len(points), np.int32)
    for tile in iter_tiles(len(points)):
        scores = (points[tile] - origin) @ centers.T
        scores -= half_norms
        labels[tile] = scores.argmax(axis=1)
    return labels


@dataclass(frozen=True)
class CoarseQuantizer:
    """A two-level quantiser: a point is compared only with the cells near its nearest region.

    One region per `CELLS_PER_REGION` cells keeps the cost of assignment near-linear in the rows.

    Attributes
    ----------
    centers : ndarray of shape (n_cells, n_features)
        The cells' centroids.
    regions : ndarray of shape (n_regions, n_features)
        The k-means centroids of `centers`.
    candidates : ndarray of shape (n_regions, n_candidates)
        The cells nearest to each region.
    """

    centers: Array
    regions: Array
    candidates: Array

    @classmethod
    def from_centroids(cls, centers: Array, rng: np.random.Generator) -> CoarseQuantizer:
        """Fit the regions of the cells with these `centers`."""
        if (n_cells := len(centers)) <= CANDIDATES_PER_REGION:
            return cls(centers, centers[:1], np.arange(n_cells, dtype=np.int32)[None])
        initial = centers[rng.choice(n_cells, n_cells // CELLS_PER_REGION, replace=False)]
        with use_local_executor():
            regions = _fit_centroids(as_row_blocks(centers, n_cells), initial, rng)
        candidates = find_exact_neighbors(regions, centers, CANDIDATES_PER_REGION)[0]
        return cls(centers, regions, candidates)

    def find_cells(self, points: Array, n_probes: int) -> Array:
        """Return up to `n_probes` nearest cells of each of the `points`, nearest first."""
        cells = np.empty((len(points), min(n_probes, self.candidates.shape[1])), np.int32)
        for region, rows in group_indices_by_label(assign_to_centroids(points, self.regions)):
            candidates = self.candidates[region]
            queries, centers = points.take(rows, axis=0), self.centers[candidates]
            if n_probes == 1:
                cells[rows, 0] = candidates[assign_to_centroids(queries, centers)]
            else:
                cells[rows] = candidates[find_exact_neighbors(queries, centers, cells.shape[1])[0]]
        return cells

    def assign_cells(self, points: Array) -> Array:
        """Return the nearest cell of each of the `points`."""
        return self.find_cells(points, 1)[:, 0]

    def rank_cells(self, points: Array, cells: Array, n_probes: int) -> Array:
        """Return the rank of `cells[i]` among the `n_probes` probes of `points[i]`, or infinity."""
        matches = self.find_cells(points, n_probes) == cells[:, None]
        return np.where(matches.any(axis=1), matches.argmax(axis=1), np.inf)


def _fit_centroids(points: RowBlocks[Array], centers: Array, rng: np.random.Generator) -> Array:
    """Run distributed Lloyd iterations from `centers`, one pass each, dropping empty cells.

    Unlike in `dasklrr.cluster.kmeans`, assignment is approximate and sums are in float64.
    """
    for _ in range(N_LLOYD_ITERATIONS):
        quantizer = broadcast_value(CoarseQuantizer.from_centroids(centers, rng))
        sums, sizes = points.reduce(_sum_by_cell, quantizer)
        centers = (sums[sizes > 0] / sizes[sizes > 0, None]).astype(centers.dtype)
        del quantizer
    return centers


def _sum_by_cell(points: Array, quantizer: CoarseQuantizer) -> tuple[Array, Array]:
    sums, sizes = np.zeros(quantizer.centers.shape), np.zeros(len(quantizer.centers))
    for cell, rows in group_indices_by_label(quantizer.assign_cells(points)):
        sums[cell], sizes[cell] = points.take(rows, axis=0).sum(axis=0, dtype=float), len(rows)
    return sums, sizes


def _order_centroids(centers: Array, rng: np.random.Generator) -> Array:
    """Return the reverse Cuthill-McKee order of the k-NN graph of `centers`.

    This breadth-first order keeps clusters contiguous, so that a range of cells is adjacent
    mainly to the ranges before and after it.
    """
    cells = CoarseQuantizer.from_centroids(centers, rng).find_cells(centers, N_CENTROID_NEIGHBORS)
    indptr = np.arange(0, cells.size + 1, cells.shape[1], dtype=np.int32)
    adjacency = sp.csr_array((np.ones(cells.size), cells.ravel(), indptr), (len(centers),) * 2)
    return reverse_cuthill_mckee(adjacency)


def fit_quantizer(points: RowBlocks[Array], seed: int, rows_per_cell: int) -> CoarseQuantizer:
    """Fit one cell per `rows_per_cell` rows by k-means on a sample; near cells get near ids.

    The sample stays sharded: only the centroids are gathered in this process.
    """
    rng = np.random.default_rng(seed)
    n_cells = int(np.clip(len(points) // rows_per_cell, 1, MAX_CELLS))
    rows = sample_indices(len(points), n_cells * TRAINING_ROWS_PER_CELL, seed)
    bounds = make_even_bounds(len(rows), compute_shard_rows(len(rows), 4 * points.n_columns))
    selection = points.partition_indices(rows, find_owner_blocks(np.arange(len(rows)), bounds))
    addressed = points.map(_dispatch_sample, selection)
    sample = shuffle_records(addressed, RowBlocks.from_bounds(bounds).spans).persist()
    initial = sample.take(rng.choice(len(rows), n_cells, replace=False))
    centers = _fit_centroids(sample, initial, rng)
    return CoarseQuantizer.from_centroids(centers[_order_centroids(centers, rng)], rng)


def _dispatch_sample(points: Array, selection: tuple[Array, ...]) -> tuple[Array, Array]:
    """Address the rows `selection[0]` to the shards `selection[1]`."""
    return selection[1], points[selection[0]]
