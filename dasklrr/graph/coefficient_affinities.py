"""The papers' affinities from the coefficient matrix C, sparsified to each row's largest entries.

    absolute    W = (|C| + |C|') / 2
    colinkage   W = (C + C')^2, negative entries clipped to zero

For factored C either is a product of two thin matrices, so sparsifying it is a maximum
inner-product search.
"""

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, broadcast_value, iter_tiles, require_memory
from dasklrr.blocks.all_gather import all_gather
from dasklrr.blocks.reductions import stack_blocks
from dasklrr.config import GraphConfig
from dasklrr.graph.edges import Graph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.linalg.svd import compute_gram
from dasklrr.neighbors import expand_to_rows, find_neighbors
from dasklrr.neighbors.exact import mark_retrieved
from dasklrr.representation.coefficients import LowRankFactors, SparseCoefficients, to_padded
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

# Up to this many rows, all edges are kept unless the `links` setting limits them.
MAX_DENSE_ROWS = 4096
# Above this many rows, a row's edges are selected among its nearest neighbours in the embedding.
MAX_EXACT_ROWS = 20_000
CANDIDATES_PER_EDGE = 5
N_VALIDATION_QUERIES = 256
TILE_VALUES = 2**20

#: (targets, weights), each of shape (n_rows, k) and padded with -1 and 0.
type _Edges = tuple[Array, Array]


def build_absolute_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    """Return the graph of |C| for the coefficients of `fit`, sparsified as `config` sets."""
    C = fit.coefficients
    if isinstance(C, LowRankFactors):
        return _build_from_factors(*C.get_factors(), fit, config, use_abs=True)
    assert isinstance(C, SparseCoefficients)
    k = min(config.links or C.values.n_columns, C.values.n_columns)
    spans = C.values.get_row_ranges()
    edges = C.values.map(np.abs).map(_select_edges, C.columns, spans, k, config.threshold).persist()
    return Graph(edges.get_field(0), edges.get_field(1))


def build_colinkage_graph(fit: RepresentationFit, config: GraphConfig) -> Graph:
    """Return the graph of (C + C')^2 for the coefficients of `fit`, sparsified as `config` sets."""
    C = fit.coefficients
    if isinstance(C, LowRankFactors):
        # With F = [T, U] and G = [U, T], C + C' = F G' and its square is F (G'G) F'.
        T, U = C.get_factors()
        F = T.zip(U).map(np.hstack)
        gram = broadcast_value(compute_gram(U.zip(T).map(np.hstack), dtype=np.float64))
        return _build_from_factors(F.map(_multiply_block, gram), F, fit, config, use_abs=False)
    assert isinstance(C, SparseCoefficients)
    n_rows, spans = len(C.values), C.values.get_row_ranges()
    require_memory(48 * n_rows * C.values.n_columns, "colinkage of sparse codes", "use absolute")
    gathered, k = all_gather(C.to_csr(), C.values), _resolve_edges_per_row(n_rows, config)
    edges = spans.map(_compute_sparse_colinkage, gathered, k, config.threshold).persist()
    return Graph(edges.get_field(0), edges.get_field(1))


def _multiply_block(block: Array, matrix: Array) -> Array:
    return block @ matrix.astype(block.dtype)


def _resolve_edges_per_row(n_rows: int, config: GraphConfig) -> int:
    k = min(config.links or (n_rows if n_rows <= MAX_DENSE_ROWS else config.n_neighbors), n_rows)
    require_memory(40 * n_rows * k, f"{k:,} edges per row", "set fewer links", pooled=True)
    return k


def _select_edges(
    weights: Array, columns: Array, rows: range, k: int, threshold: float | None
) -> _Edges:
    """Keep each row's `k` largest positive off-diagonal `weights`.

    Weights below `threshold` times the row's maximum are dropped too.
    """
    diagonal = np.arange(rows.start, rows.stop, rows.step)[:, None]
    columns, weights = np.broadcast_arrays(columns, np.where(columns == diagonal, 0, weights))
    if k < weights.shape[1]:
        top_k = np.argpartition(weights, -k, axis=1)[:, -k:]
        columns, weights = (np.take_along_axis(part, top_k, axis=1) for part in (columns, weights))
    mask = (weights > 0) & (weights >= (threshold or 0) * weights.max(axis=1, keepdims=True))
    return np.where(mask, columns, -1).astype(np.int32), (weights * mask).astype(np.float32)


def _compute_sparse_colinkage(
    span: range, C: sp.csr_array, k: int, threshold: float | None
) -> _Edges:
    S, parts = sp.csr_array(C + C.T), []
    for tile in iter_tiles(len(span), 256):
        rows = span[tile]
        square = S[rows.start : rows.stop] @ S
        columns, weights = to_padded(square, max(np.diff(square.indptr).max(), k))
        parts.append(_select_edges(weights, columns, rows, k, threshold))
    return stack_blocks(parts)


def _build_from_factors(
    left: RowBlocks[Array],
    right: RowBlocks[Array],
    fit: RepresentationFit,
    config: GraphConfig,
    use_abs: bool,
) -> Graph:
    """Return the graph of the largest entries of ``left @ right.T``; in magnitude if `use_abs`."""
    n_rows, k = len(left), _resolve_edges_per_row(len(left), config)
    n_bytes = 16 * n_rows * right.n_columns
    require_memory(n_bytes, f"a factor of {n_rows:,} x {right.n_columns:,}", "use affinity cosine")
    pool, n_pool = None, CANDIDATES_PER_EDGE * k
    if n_rows > MAX_EXACT_ROWS and 16 * n_pool < n_rows:
        points = fit.embedding.map(normalize_rows)
        knn = find_neighbors(points, n_pool, config.recall, config.seed, use_abs, use_row_ids=True)
        pool = expand_to_rows(knn.keys, knn.nodes, 4 * n_pool).rechunk(left.bounds)
    args = left.get_row_ranges(), all_gather(right, left), pool, k, config.threshold, use_abs
    edges, (n_retrieved, n_true) = left.map_reduce(_search_inner_products, *args)
    recall = n_retrieved / n_true if n_true else 1.0
    return Graph(edges.get_field(0), edges.get_field(1), recall=recall)


def _search_inner_products(
    left: Array,
    span: range,
    right: Array,
    pool: Array | None,
    k: int,
    threshold: float | None,
    use_abs: bool,
) -> tuple[_Edges, tuple[int, int]]:
    """Return a block's edges, selected among each row's candidates in `pool`, or among all rows.

    With a `pool`, also count the retrieved and the true edges of the block's validation queries.
    """

    def find_edges(rows: slice, pool: Array | None) -> _Edges:
        if pool is None:
            columns, weights = np.arange(len(right)), left[rows] @ right.T
        else:
            columns = pool[rows]
            weights = (right[columns] @ left[rows, :, None])[..., 0] * (columns >= 0)
        weights = np.abs(weights) if use_abs else weights
        return _select_edges(weights, columns, span[rows], k, threshold)

    values_per_row = len(right) if pool is None else pool.shape[1] * right.shape[1]
    tiles = iter_tiles(len(left), max(TILE_VALUES // values_per_row, 16))
    edges = stack_blocks([find_edges(tile, pool) for tile in tiles])
    if pool is None:
        return edges, (0, 0)
    stride = max(len(right) // N_VALIDATION_QUERIES, 1)
    queries = slice(-span.start % stride, None, stride)
    is_retrieved = mark_retrieved(find_edges(queries, None)[0], edges[0][queries])
    return edges, (int(is_retrieved.sum()), is_retrieved.size)
