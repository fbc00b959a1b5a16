"""`--graph`: reading a precomputed graph and aligning its nodes with the rows of the data."""

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from dasklrr.errors import InputError
from dasklrr.graph.user_graph import as_square_weights, validate_adjacency, validate_weights
from dasklrr.io import location
from dasklrr.io.labels import find_rows_by_id
from dasklrr.io.readers.graph_file import GraphFile, read_graph
from dasklrr.pipeline.request import OBSP_PREFIX, Request, make_read_options
from dasklrr.store.dataset import StoredDataset
from dasklrr.workflow.preparation import validate_user_graph_settings


def open_graph(request: Request) -> GraphFile | None:
    """Read the graph of `request`, if any. This does not need the data, so it can fail early."""
    if request.graph is None:
        if request.settings.get("affinity") == "precomputed":
            raise InputError("--affinity precomputed needs the graph; pass --graph FILE")
        return None
    validate_user_graph_settings(request.settings, bool(request.batch))
    is_in_data = request.graph.startswith(OBSP_PREFIX)
    path = (request.data, request.graph) if is_in_data else (request.graph,)
    file = read_graph(make_read_options(request.options), *path)
    if file.is_list and location.is_within(request.graph, request.data):
        raise InputError(f"{file.url} has a line for each edge; DATA needs one for each node")
    return file


def align_graph_to_rows(file: GraphFile, data: StoredDataset) -> sp.csr_array:
    """Return the validated adjacency. Nodes match rows by id if `file` has ids, else by index."""
    n_rows, chunks = data.n_rows, data.iter_id_chunks()
    if file.is_list:
        return validate_adjacency(_convert_edge_list(file, data), file.url)
    W = as_square_weights(file.W, file.url)
    if (n_nodes := W.shape[0]) != n_rows:
        raise InputError(f"{file.url} is a graph of {n_nodes:,} nodes, for {n_rows:,} rows of data")
    if file.ids and chunks and not pa.chunked_array([file.ids]).equals(pa.chunked_array(chunks)):
        order = np.argsort(find_rows_by_id(file.ids, data.iter_id_chunks(), n_rows, file.url))
        W = W[order][:, order]
    return validate_adjacency(W, file.url)


def _convert_edge_list(file: GraphFile, data: StoredDataset) -> sp.csr_array:
    """Return the adjacency of the edges in `file`. Repeats in either direction are averaged."""
    rows = find_rows_by_id(file.ids, data.iter_id_chunks(), data.n_rows, file.url).astype(np.int32)
    edges, shape = sp.coo_array(file.W), (data.n_rows, data.n_rows)
    i, j = rows[edges.row], rows[edges.col]
    validate_weights(edges.data, lambda k: ", ".join(data.get_ids([i[k], j[k]])), file.url)
    sums, counts = (sp.csr_array((v, (i, j)), shape) for v in (edges.data, np.ones(len(i), "f4")))
    sums, counts = sums + sums.T, counts + counts.T
    counts.data = 1 / counts.data.astype(np.float64)
    return sums * counts
