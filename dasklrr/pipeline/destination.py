"""The destination of a command's result: a table, or a copy of its AnnData input."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from dasklrr.blocks import iter_tiles, use_local_executor
from dasklrr.blocks.executors import get_executor
from dasklrr.errors import InputError, LimitError
from dasklrr.io import h5ad, location
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.output_file import Output
from dasklrr.io.readers import Source
from dasklrr.io.table import validate_output
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.neighbors.ivf import MAX_EXACT_ROWS
from dasklrr.pipeline.output import ResultTable, WriteCounters, iter_table_chunks, write_result
from dasklrr.pipeline.tables import CLASS_COLUMNS, PROBABILITY_PREFIX
from dasklrr.types import Array
from dasklrr.workflow.graph import GraphJob

# Bytes per row that this process needs to write AnnData: for obs; for the graph and embedding.
OBS_BYTES, GRAPH_BYTES = 150, 3000


@dataclass(frozen=True)
class Destination:
    """A validated `--out`. If `anndata_source` is set, `output` becomes a copy of that input."""

    output: Output
    probabilities: bool
    anndata_source: Source | None = None

    @property
    def url(self) -> str:
        return self.output.url

    @classmethod
    def from_arguments(
        cls,
        out: Location,
        source: Source | None,
        inputs: Iterable[Location],
        options: ReadOptions,
        probabilities: bool,
        *,
        with_graph: bool,
    ) -> Destination:
        """Validate `out` before any computation. `source` is None if the input no longer exists."""
        inputs = [*inputs, *(source.dependencies if source else ())]
        output = validate_output(out, inputs, (".csv", ".parquet", h5ad.SUFFIX), options)
        url = output.url
        if location.get_suffix(url) != h5ad.SUFFIX:
            return cls(output, probabilities)
        if source is None:
            raise InputError(f"{url} would be a copy of the input, which no longer exists")
        h5ad.validate_anndata_source(url, source)
        n_bytes = (source.n_rows or 0) * (OBS_BYTES + with_graph * GRAPH_BYTES)
        with use_local_executor():
            limit = get_executor().get_memory_limits()[1]
        if n_bytes > limit:
            raise LimitError(
                f"writing {url} needs about {n_bytes / 1e6:,.0f} MB in this process, which has "
                f"{limit / 1e6:,.0f} MB; end --out in .parquet, which is streamed"
            )
        return cls(output, True, source)

    def write(
        self,
        result: ResultTable,
        counters: WriteCounters,
        is_clustering: bool,
        job: GraphJob | None = None,
    ) -> None:
        """Write `result` and update `counters`. AnnData gets the embedding and graph of `job`."""
        if self.anndata_source is None:
            write_result(self.output, result, counters)
            return
        classes = result.class_names.cast(pa.string()).to_pylist()
        with h5ad.open_anndata_copy(
            self.anndata_source, self.output, classes, is_clustering
        ) as copy:
            if job:
                points, n_neighbors = job.points.gather(), job.config.n_neighbors
                copy.add_rows(h5ad.EMBEDDING, 0, points)
                matrices = _build_scanpy_matrices(job.graph.to_scipy(), points, n_neighbors)
                copy.add_graph(matrices, n_neighbors)
            start, obs_chunks = 0, []
            score_names = [PROBABILITY_PREFIX + name for name in classes]
            for chunk in iter_table_chunks(result, counters):
                names = set(chunk.column_names)
                if scores := [chunk[name] for name in score_names if name in names]:
                    copy.add_rows(copy.probabilities_key, start, np.column_stack(scores))
                obs_names = [name for name in chunk.column_names if name in h5ad.COLUMNS]
                obs_chunks.append(chunk.select(obs_names))
                start += len(chunk)
            copy.add_columns(pa.concat_tables(obs_chunks), CLASS_COLUMNS)


def _build_scanpy_matrices(
    W: sp.csr_array, points: Array, n_neighbors: int
) -> dict[str, sp.csr_array]:
    """Return the weights and connectivities of the symmetric `W`, and k-NN distances in `points`.

    As in UMAP's graphs, each row's largest connectivity is 1. UMAP samples an edge in proportion
    to its weight relative to the maximum, so one near-duplicate pair would starve the other edges.
    """
    rows, columns = W.tocoo().coords
    max_weights = W.max(axis=1).toarray().ravel()
    scaled = W.data / np.minimum(max_weights[rows], max_weights[columns])
    connectivities = sp.csr_array((scaled, W.indices, W.indptr), W.shape)
    distances = _compute_neighbor_distances(W, points, n_neighbors)
    return {"weights": W, "connectivities": connectivities, "distances": distances}


def _compute_neighbor_distances(W: sp.csr_array, points: Array, n_neighbors: int) -> sp.csr_array:
    """Return the Euclidean distances in `points` along the k shortest edges of each row of `W`.

    `scanpy.tl.ingest` needs the same k in every row, so a row with fewer edges gets its k nearest
    neighbours. k is `n_neighbors` - 1, as in scanpy, or less if that exact search would be needed
    for more than `MAX_EXACT_ROWS` rows.
    """
    n_rows, degrees = len(points), np.diff(W.indptr)
    max_k = (
        np.partition(degrees, MAX_EXACT_ROWS)[MAX_EXACT_ROWS]
        if n_rows > MAX_EXACT_ROWS
        else n_rows - 1
    )
    k = int(max(min(n_neighbors - 1, max_k), 1))

    def compute_lengths(rows: Array, columns: Array) -> Array:
        lengths = np.empty(len(rows), np.float32)
        for tile in iter_tiles(len(rows)):
            lengths[tile] = np.linalg.norm(points[rows[tile]] - points[columns[tile]], axis=1)
        return lengths

    rows, columns = W.tocoo().coords
    order = np.lexsort((compute_lengths(rows, columns), rows))
    neighbors, has_k_edges = np.empty((n_rows, k), W.indices.dtype), degrees >= k
    neighbors[has_k_edges] = columns[order[W.indptr[:-1][has_k_edges, None] + np.arange(k)]]
    if len(searched := np.flatnonzero(~has_k_edges)):
        neighbors[searched] = find_exact_neighbors(points[searched], points, k, searched)[0]
    neighbors.sort(axis=1)
    lengths = compute_lengths(np.arange(n_rows).repeat(k), neighbors.ravel())
    return sp.csr_array((lengths, neighbors.ravel(), np.arange(n_rows + 1) * k), W.shape)
