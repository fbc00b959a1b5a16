"""An in-memory inverted-file (IVF) index of fixed keys, for out-of-sample queries."""

import numpy as np

from dasklrr.blocks import as_row_blocks, sample_indices, use_local_executor
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors.exact import NO_CANDIDATES, TopK, find_exact_neighbors, select_top_k
from dasklrr.neighbors.ivf import (
    MAX_EXACT_ROWS,
    MAX_PROBES,
    N_VALIDATION_QUERIES,
    estimate_n_probes,
)
from dasklrr.neighbors.quantizer import fit_quantizer
from dasklrr.neighbors.shards import QueryBatch, Shard, merge_neighbors, search_shard
from dasklrr.types import Array

# Smaller than in the distributed search: with few keys, ranking all the cells is cheap.
ROWS_PER_CELL = 192


class IVFIndex:
    """An inverted-file index: each query probes the `n_probes` cells with the nearest centroids.

    The search is exact, and `n_probes` is 0, if `antipodal` is set or there are at most
    `MAX_EXACT_ROWS` keys.

    Parameters
    ----------
    keys : ndarray of shape (n_keys, n_features)
        The indexed points.
    k : int
        The number of neighbours per query.
    recall : float
        The target fraction of true neighbours. `n_probes` is tuned to it on a sample of the keys.
    antipodal : bool
        Whether to search the negated keys too.
    seed : int
        Seeds the coarse quantiser and the sample.
    """

    def __init__(self, keys: Array, k: int, recall: float, antipodal: bool, seed: int) -> None:
        self.keys, self.k, self.antipodal, self.n_probes = keys, k, antipodal, 0
        if antipodal or len(keys) <= MAX_EXACT_ROWS:
            return
        with use_local_executor():
            self.quantizer = fit_quantizer(as_row_blocks(keys), seed, ROWS_PER_CELL)
        cells = self.quantizer.assign_cells(keys)
        order = np.argsort(cells, kind="stable").astype(np.int32)
        self.shard = Shard(keys[order], cells[order], order)
        sample = sample_indices(len(keys), N_VALIDATION_QUERIES, seed + 1)
        true_cells = cells[find_exact_neighbors(keys[sample], keys, k, sample)[0]].ravel()
        ranks = self.quantizer.rank_cells(keys[sample].repeat(k, axis=0), true_cells, MAX_PROBES)
        self.n_probes = estimate_n_probes(ranks, recall)

    def __call__(self, queries: Array) -> TopK:
        """Return key indices and squared distances, each (n_queries, k), nearest first."""
        if self.antipodal:
            return find_exact_neighbors(queries, self.keys, self.k, antipodal=True)
        if not self.n_probes:  # a product's rounding depends on the batch, so recompute distances
            indices = find_exact_neighbors(queries, self.keys, self.k)[0]
            distances = [compute_squared_norms(queries - self.keys[column]) for column in indices.T]
            return indices, np.stack(distances, axis=1)
        probes, ids = self.quantizer.find_cells(queries, self.n_probes), np.arange(len(queries))
        top_k = select_top_k(NO_CANDIDATES, len(queries), self.k)
        for cells in (probes[:, :1], probes[:, 1:]):  # the first probe bounds the others
            batch = QueryBatch(ids, ids, queries, probes[:, 0], cells, top_k[1][:, -1])
            pairs = search_shard(self.shard, self.shard.rows, batch, self.k, np.ones(1, np.int8))[0]
            top_k = merge_neighbors(top_k, None, pairs)
        return top_k
