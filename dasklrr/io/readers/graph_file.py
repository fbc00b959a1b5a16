"""Readers of a precomputed graph: a square matrix, AnnData's `obsp`, or an edge list."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from dasklrr.blocks.executors import reserve_memory, use_local_executor
from dasklrr.errors import InputError
from dasklrr.io.arrow import (
    NUMBER_PATTERN,
    as_text,
    format_truncated_list,
    is_empty,
    to_numpy,
    to_string_array,
)
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.arrays import Container, SparseArray
from dasklrr.io.readers.base import normalize_column_name
from dasklrr.io.readers.containers import OPENERS
from dasklrr.io.readers.formats import COLUMNAR_FORMATS, open_input
from dasklrr.io.readers.label_file import Table, open_table
from dasklrr.io.readers.layout import HEAD_LINES, detect_decimal_mark, is_number
from dasklrr.types import Array

# Measured peak memory for each stored entry of a matrix, and for each line of an edge list.
BYTES_PER_ENTRY, BYTES_PER_LINE = 60, 170
_DEFAULT_KEY = "obsp/connectivities"
_ENDPOINT_NAMES = [("source", "target"), ("from", "to"), ("src", "dst"), ("row", "col"), ("i", "j")]


@dataclass(frozen=True)
class GraphFile:
    """A weight matrix `W` of shape (n_nodes, n_nodes), and the node `ids` if the file has any.

    For an edge list (`is_list`), `W` is a COO array with one entry per line, which may stand for
    the edge in each direction.
    """

    url: str
    W: sp.sparray | Array
    ids: pa.Array | None
    #: The estimated memory that reading, checking and holding the graph takes.
    peak_bytes: int
    is_list: bool = False


def read_graph(options: ReadOptions, url: str, key: str | None = None) -> GraphFile:
    """Load a precomputed graph into this process's memory.

    Parameters
    ----------
    options : ReadOptions
        Parsing options for an edge list.
    url : str
        A file of arrays, or a table of edges.
    key : str, optional
        The matrix in a file of several arrays. For AnnData the default is `obsp/connectivities`.

    Returns
    -------
    GraphFile

    Raises
    ------
    InputError
        If `url` is unreadable or holds no unambiguous graph.
    LimitError
        If the graph would not fit in memory. This is checked before it is loaded.
    """
    with open_input(url) as (files, file_format):
        if file_format in OPENERS:
            with OPENERS[file_format](url) as container:
                return _read_matrix(container, key, url)
        if key:
            raise InputError(f"{url} is not an AnnData file, so it has no {key}")
        if file_format in (".csv", ".xlsx", *COLUMNAR_FORMATS):
            table = open_table(url, options, files, file_format)
            return _read_edge_list(table, file_format in COLUMNAR_FORMATS, options.decimal, url)
    raise InputError(
        f"{url} is not in a format for graphs; save a matrix as .npz or .h5ad, or a list of edges "
        "as .csv or .parquet"
    )


def _read_matrix(container: Container, key: str | None, url: str) -> GraphFile:
    """Read the adjacency matrix `key` of `container`, or else its default or only matrix."""
    keys, id_key = container.list_keys(), container.obs_names_key
    if id_key:
        keys, key = [name for name in keys if name.startswith("obsp/")], key or _DEFAULT_KEY
    listing = format_truncated_list(keys)
    if key and key not in keys:
        advice = f"it has {listing}" if keys else "run scanpy.pp.neighbors first"
        raise InputError(f"{url} has no graph {key}; {advice}")
    if not key and len(keys) != 1:
        advice = "save the graph by itself, as scipy.sparse.save_npz does"
        raise InputError(f"{url} has the arrays {listing}; {advice}")
    container.find_dependencies([key or keys[0]])  # raises if a source file is missing
    array = container.get(key or keys[0])
    ids = as_text(container.get(id_key)[:]) if id_key else None
    if isinstance(array, SparseArray):
        peak_bytes = _check_memory(BYTES_PER_ENTRY * array.data.shape[0], url)
        return GraphFile(url, array.read_csr(slice(None)), ids, peak_bytes)
    dense_bytes = _check_memory(math.prod(array.shape) * array.dtype.itemsize, url)
    W = array[:]
    peak_bytes = _check_memory(dense_bytes + BYTES_PER_ENTRY * int(np.count_nonzero(W)), url)
    return GraphFile(url, W, ids, peak_bytes)


def _check_memory(n_bytes: int, url: str) -> int:
    """Return `n_bytes`, or raise `LimitError` if this process lacks that much for the graph."""
    with use_local_executor(), reserve_memory(int(n_bytes), 0, f"the graph {url} alone"):
        return int(n_bytes)


def _read_edge_list(table: Table, has_header: bool, decimal: str | None, url: str) -> GraphFile:
    """Read the edges in `table`. Unless `has_header`, its column names may be the first edge."""
    keys = list(map(normalize_column_name, table.names))
    indices = [i for i, key in enumerate(keys) if key and table.names[i] not in table.index_names]
    endpoints = next((pair for pair in _ENDPOINT_NAMES if set(pair) <= set(keys)), None)
    if endpoints:
        other_indices = [i for i in indices if keys[i] not in endpoints]
        weight_indices = [keys.index("weight")] if "weight" in keys else other_indices
        indices = [*map(keys.index, endpoints), *weight_indices]
    if len(indices) not in (2, 3):
        raise InputError(
            f"{url} starts with {format_truncated_list(table.names)}; a list of edges has the "
            "columns source,target and perhaps weight"
        )
    columns = table.read(indices[:1])
    peak_bytes = _check_memory(BYTES_PER_LINE * len(columns[0]), url)
    columns += table.read(indices[1:])
    named_columns = list(zip([table.names[i] for i in indices], columns, strict=True))
    has_header |= any(
        len(column) and is_number(column[0].as_py()) and not is_number(name)
        for name, column in named_columns
    )
    if not (endpoints or has_header):
        columns = [pa.concat_arrays([to_string_array([name]), c]) for name, c in named_columns]
    del named_columns
    is_edge = pc.invert(pc.and_(is_empty(columns[0]), is_empty(columns[1])))
    sources, targets, *extra = (column.filter(is_edge) for column in columns)
    if not len(sources):
        raise InputError(f"{url} has no edges")
    weights = _parse_weights(extra[0], decimal, url) if extra else np.ones(len(sources))
    nodes = pa.concat_arrays([sources, targets]).dictionary_encode()
    W = sp.coo_array((weights, np.split(to_numpy(nodes.indices), 2)), (len(nodes.dictionary),) * 2)
    return GraphFile(url, W, nodes.dictionary, peak_bytes, is_list=True)


def _parse_weights(cells: pa.Array, decimal: str | None, url: str) -> Array:
    """Parse `cells` as float64, with the mark `decimal` or else the detected one."""
    decimal = decimal or detect_decimal_mark(cells[:HEAD_LINES].to_pylist(), url)
    text = pc.replace_substring(cells, decimal, ".")
    invalid = cells.filter(pc.invert(pc.match_substring_regex(text, f"^({NUMBER_PATTERN})$")))
    if len(invalid):
        listing = format_truncated_list(invalid)
        raise InputError(f"{url} has weights that are not numbers: {listing}")
    return to_numpy(text.cast(pa.float64()))
