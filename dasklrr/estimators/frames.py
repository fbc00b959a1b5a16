"""pandas, polars, pyarrow and Dask frames as X, under the column rules of the file readers.

The libraries are recognised by their attributes, so that none of them is imported here.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dasklrr.blocks.reductions import stack_blocks
from dasklrr.blocks.sparse import to_dense
from dasklrr.errors import InputError
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.base import match_names
from dasklrr.io.readers.columns import (
    ColumnAdvice,
    assign_roles,
    check_not_row_numbers,
    make_non_numeric_error,
    warn_of_unused_columns,
)
from dasklrr.io.readers.vectors import VectorColumn, find_vector_columns, is_numeric
from dasklrr.types import Array

# Types and row counters are inferred from this many rows, as in a Parquet file.
HEAD_ROWS = 64
_ADVICE = ColumnAdvice(
    excluded="drop it, or rename it if it is a feature",
    several_vectors="pass only the column of features",
    unused="pass only the features",
    non_numeric="drop it, or encode it as numbers",
    row_counter="drop it, name it id, or cast it to float if it is a feature",
)


def is_frame(X: Any) -> bool:
    """Return whether `X` is a table with named columns."""
    return hasattr(X, "columns") and getattr(X, "ndim", 2) == 2  # a Dask series has columns too


def wrap_vectors(X: Any) -> Any:
    """Return a series or 1-D array `X` of vectors as a frame of one column; anything else as is."""
    if isinstance(X, pa.Array | pa.ChunkedArray):
        frame = pa.table([X], ["vectors"])
    elif isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype == object:
        frame = pa.table([_convert_to_arrow(X, "vectors")], ["vectors"])
    elif not is_frame(X) and (to_frame := getattr(X, "to_frame", None)):
        frame = to_frame("vectors")
    else:
        return X
    return frame if _find_vector_columns(_read_head(frame)) else X


def select_features(
    frame: Any, excluded_names: Collection[str] = (), feature_names: Sequence[str] = ()
) -> tuple[Any, tuple[str, ...]]:
    """Return the features of `frame`, and the names of its other columns.

    The features are a frame, or the matrix of a vector column. To predict, pass the columns that
    the fit excluded as `excluded_names`, which are dropped without a warning, and the fitted
    `feature_names`, which are kept whatever they suggest.
    """
    all_names = _get_names(frame)
    indices = [i for i, name in enumerate(all_names) if name not in excluded_names]
    frame, names = _take_columns(frame, indices), [all_names[i] for i in indices]
    if not names or set(names) == set(feature_names):
        return frame, ()
    if len(set(names)) < len(names):
        raise InputError("X has repeated column names; rename or drop the repeated columns")
    head = _read_head(frame)
    vector_names = _find_vector_columns(head)
    roles = assign_roles(
        names,
        ReadOptions(),
        "X",
        _get_index_names(frame),
        vector_names,
        needs_ids=False,
        advice=_ADVICE,
    )
    if not (selected := [names[i] for i in roles.features]):
        raise InputError("X has no columns other than ids and labels; rename its features")
    other_names = tuple(sorted(set(names) - set(selected)))
    if roles.is_vector:
        column = VectorColumn(selected[0], "X", head[selected[0]])
        numeric_names = [names[i] for i in roles.beside if is_numeric(head[names[i]].type)]
        warn_of_unused_columns(
            column.name, column.n_features, dict.fromkeys(numeric_names, list), True, "X", _ADVICE
        )
        return _read_vectors(_get_column(frame, roles.features[0]), column, head), other_names
    for name in selected:
        if not (is_numeric(dtype := head[name].type) or pa.types.is_null(dtype)):
            raise make_non_numeric_error(name, f"{dtype} values", "X", _ADVICE)
    first = head[selected[0]]
    if pa.types.is_integer(first.type) and len(selected) > 1 and roles.id is None:
        check_not_row_numbers(selected[0], first.drop_null().to_pylist(), "X", _ADVICE)
    return _take_columns(frame, roles.features), other_names


def align_columns(frame: Any, fitted_keys: list[Any]) -> Any:
    """Return `frame` with the order and spelling of `fitted_keys`, the fitted column keys.

    Keys are compared as strings, as in a Parquet file, so 0 matches "0". If only one side has
    string keys and no key is common to both, the columns are matched by position.
    """
    keys = get_column_keys(frame)
    if keys == fitted_keys:
        return frame
    names, fitted_names = _get_names(frame), list(map(str, fitted_keys))
    is_mixed = has_only_strings(keys) != has_only_strings(fitted_keys)
    if is_mixed and set(names).isdisjoint(fitted_names):
        return frame
    order = match_names(names, fitted_names, "X", "drop it") or list(range(len(names)))
    if _is_arrow(frame):
        return frame.select(order).rename_columns(fitted_names)
    frame = frame[[keys[i] for i in order]]
    frame.columns = fitted_keys if hasattr(frame, "iloc") else fitted_names  # polars needs strings
    return frame


def get_column_keys(frame: Any) -> list[Any]:
    """Return the column names of `frame` in their own types: pandas also allows integers."""
    return frame.column_names if _is_arrow(frame) else list(frame.columns)


def has_only_strings(keys: list[Any]) -> bool:
    return all(isinstance(key, str) for key in keys)


def _is_arrow(frame: Any) -> bool:
    return isinstance(frame, pa.Table | pa.RecordBatch)


def _get_names(frame: Any) -> list[str]:
    return list(map(str, get_column_keys(frame)))


def _get_index_names(frame: Any) -> list[str]:
    """Return the columns in which an Arrow `frame` holds the index of a pandas frame."""
    metadata = (frame.schema.pandas_metadata if _is_arrow(frame) else None) or {}
    return [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]


def _get_column(frame: Any, index: int) -> Any:
    return frame.column(index) if _is_arrow(frame) else frame[frame.columns[index]]


def _take_columns(frame: Any, indices: list[int]) -> Any:
    if len(indices) == len(frame.columns):
        return frame
    if _is_arrow(frame):
        return frame.select(indices)
    keys = list(frame.columns)
    return frame[[keys[i] for i in indices]]


def _read_head(frame: Any) -> dict[str, pa.Array]:
    """Return the first rows of each column of `frame`. A Dask frame computes one partition."""
    if hasattr(frame, "dask"):
        heads = (part.map_partitions(_take_head).compute() for part in frame.partitions)
        head = next((head for head in heads if len(head)), frame._meta)
    else:
        head = _take_head(frame)
    return {
        name: _convert_to_arrow(_get_column(head, i), name).combine_chunks()
        for i, name in enumerate(_get_names(head))
    }


def _take_head(frame: Any) -> Any:
    return frame.slice(0, HEAD_ROWS) if _is_arrow(frame) else frame.head(HEAD_ROWS)


def _convert_to_arrow(column: Any, name: str) -> pa.ChunkedArray:
    """Return a series or array as Arrow values, with a categorical's values in place of codes."""
    if hasattr(column, "sparse"):  # pandas' SparseDtype, which Arrow does not take
        column = column.sparse.to_dense()
    if getattr(column, "dtype", None) is np.dtype(np.longdouble):  # Arrow has no such type
        column = column.astype(np.float64)
    if hasattr(type(column), "to_arrow"):
        column = column.to_arrow()
    elif not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column, from_pandas=True)
        except pa.ArrowException as error:
            raise InputError(
                f"column {name!r} of X holds neither numbers nor 1-D vectors ({error}); drop it"
            ) from None
    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _find_vector_columns(head: dict[str, pa.Array]) -> list[str]:
    return find_vector_columns({name: cells.type for name, cells in head.items()}, head.__getitem__)


def _read_vectors(series: Any, column: VectorColumn, head: dict[str, pa.Array]) -> Any:
    """Return the matrix of a `series` of vectors: a Dask array if the series is a Dask one."""
    if not hasattr(series, "dask"):
        return _convert_vectors(series, column, 0)
    import dask
    import dask.array as da

    dtype = np.result_type(column.to_matrix(head[column.name], 0).dtype, np.float32)
    lengths = series.map_partitions(len).compute().tolist()
    starts, convert = np.cumsum([0, *lengths]), dask.delayed(_convert_partition)
    blocks = [
        da.from_delayed(
            convert(partition, column, start, dtype), (length, column.n_features), dtype
        )
        for partition, start, length in zip(series.to_delayed(), starts, lengths, strict=False)
        if length
    ]
    return da.concatenate(blocks)


def _convert_vectors(series: Any, column: VectorColumn, first_row: int) -> Any:
    chunks = [chunk for chunk in _convert_to_arrow(series, column.name).chunks if len(chunk)]
    if not chunks:
        return np.empty((0, column.n_features))
    starts = np.cumsum([first_row, *map(len, chunks)]).tolist()
    return stack_blocks(
        [column.to_matrix(chunk, start) for chunk, start in zip(chunks, starts, strict=False)]
    )


def _convert_partition(series: Any, column: VectorColumn, first_row: int, dtype: Any) -> Array:
    return to_dense(_convert_vectors(series, column, first_row)).astype(dtype, copy=False)
