"""Columns with a vector per cell: lists, Arrow tensors, Spark ML vectors or text."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.errors import InputError
from dasklrr.io.arrow import (
    NUMBER_PATTERN,
    as_text,
    from_numpy,
    is_empty,
    is_list,
    mask_as_null,
    to_numpy,
)
from dasklrr.io.readers.columns import as_matrix
from dasklrr.types import Array

# NumPy 2 prints the items of a list as np.float32(0.5).
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
_VECTOR_PREFIX = re.compile(
    rf"\s*[\[({{]\s*(np\.\w+\()?({NUMBER_PATTERN}|nan|-?inf)\)?([\s,;]|[\]}}]$)", re.I
)
_SPARK_FIELDS = ["type", "size", "indices", "values"]


def is_numeric(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a scalar integer, float, bool or decimal type."""
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(predicate(dtype) for predicate in predicates)


def _is_vector_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list or tensor of numbers, or a Spark ML vector."""
    dtype = getattr(dtype, "storage_type", dtype)
    if is_list(dtype):
        return is_numeric(dtype.value_type) or _is_vector_type(dtype.value_type)
    return pa.types.is_struct(dtype) and [field.name for field in dtype] == _SPARK_FIELDS


def is_vector_text(cell: str) -> bool:
    """Return whether `cell` starts like a vector: "[0.1, 0.2]", "[0.1 0.2]" or "{0.1,0.2}"."""
    return _VECTOR_PREFIX.match(cell) is not None and not re.search(r"[\])}]\s+[^\W\d]", cell)


def find_vector_columns(
    types: Mapping[str, pa.DataType], read_head: Callable[[str], pa.Array]
) -> list[str]:
    """Return the columns whose entry in `types` is a vector or, if there is none, whose text is.

    `read_head` returns the first cells of the column with a given name.
    """
    if vector_names := [name for name in types if _is_vector_type(types[name])]:
        return vector_names
    text_types = pa.string(), pa.large_string(), pa.string_view()
    heads = {name: as_text(read_head(name)[:1]) for name in types if types[name] in text_types}
    return [name for name in heads if any(map(is_vector_text, heads[name].to_pylist()))]


class VectorColumn:
    """A decoder of the vector column `name` of `url`, whose first cells are `head`.

    Every vector must have the shape of the first.
    """

    def __init__(self, name: str, url: str, head: pa.Array) -> None:
        self.name, self.url = name, url
        self._shape: list[int] = []
        self.n_features = self.to_matrix(head[:1], 0).shape[1] if len(head) else 1

    def to_matrix(self, cells: pa.Array, first_row: int) -> Any:
        """Decode `cells` to shape (len(cells), n_features), as CSR if any vector is sparse.

        `first_row` is the file's row index of the first cell, for messages.
        """
        n_rows, values = len(cells), getattr(cells, "storage", cells)
        if pa.types.is_struct(values.type):
            return self._decode_spark(values, first_row)
        if is_text := not is_list(values.type):
            values = self._split_items(as_text(values), first_row)
        depth = 0
        while is_list(values.type):  # a tensor as lists of lists is flattened
            self._validate_lengths(_fill_nulls(pc.list_value_length(values)), depth, first_row)
            values, depth = values.flatten(), depth + 1
        if is_text:
            values = self._parse_numbers(values, first_row)
        return as_matrix(pa.record_batch([values], ["values"])).reshape(n_rows, -1)

    def _validate_lengths(self, lengths: Array, depth: int, first_row: int) -> None:
        """Raise `InputError` unless the `lengths` of the lists at `depth` equal that in row 0."""
        if depth == len(self._shape):
            self._shape.append(int(lengths[0]))
            if not lengths[0]:
                raise InputError(f"row 0 of {self.url} has no values in {self.name!r}; remove it")
        if len(invalid := np.flatnonzero(lengths != self._shape[depth])):
            row = first_row + invalid[0] // math.prod(self._shape[:depth])
            raise InputError(
                f"row {row:,} of {self.url} has {lengths[invalid[0]]:,} values in {self.name!r} "
                f"and row 0 has {self._shape[depth]:,}; give all vectors the same length"
            )

    def _split_items(self, text: pa.Array, first_row: int) -> pa.Array:
        """Split each bracketed string of `text` into a list of items."""
        is_bracketed = pc.or_(
            pc.match_substring_regex(text, r"(?s)^[\[({].*[\])}]$"), is_empty(text)
        )
        if len(invalid := np.flatnonzero(~to_numpy(is_bracketed))):
            raise self._make_parse_error(first_row + invalid[0], text[invalid[0]].as_py())
        text = pc.ascii_trim_whitespace(pc.utf8_slice_codeunits(text, 1, -1))
        if pc.any(pc.match_substring(text, "np.")).as_py():
            text = pc.replace_substring_regex(text, _NUMPY_SCALAR, r"\1")
        text = mask_as_null(is_empty(text), text)
        # Where semicolons separate the items, a comma is a decimal mark and fails to parse.
        for separator in ";,":
            if pc.any(pc.match_substring(text, separator)).as_py():
                return pc.split_pattern(text, separator)
        return pc.ascii_split_whitespace(text)

    def _parse_numbers(self, items: pa.Array, first_row: int) -> pa.Array:
        items = pc.ascii_trim_whitespace(items)
        try:
            return items.cast(pa.float64())
        except pa.ArrowInvalid:
            is_valid = pc.match_substring_regex(items, f"(?i)^({NUMBER_PATTERN}|[+-]?(nan|inf))$")
            invalid = int(np.argmin(to_numpy(is_valid)))
            row = first_row + invalid // self._shape[0]
            raise self._make_parse_error(row, items[invalid].as_py()) from None

    def _make_parse_error(self, row: int, text: str) -> InputError:
        advice = "write each vector as [0.1, 0.2]"
        if text == "...":
            advice = "the vector was shortened when printed, so save it again with .tolist()"
        return InputError(f"row {row:,} of {self.url} has {text[:40]!r} in {self.name!r}; {advice}")

    def _decode_spark(self, cells: pa.Array, first_row: int) -> Any:
        """Decode Spark ML vectors: type 1 is dense, and type 0 has a size, indices and values."""
        vector_type, size, indices, values = cells.flatten()
        counts, is_sparse = _fill_nulls(pc.list_value_length(values)), _fill_nulls(vector_type) == 0
        self._validate_lengths(np.where(is_sparse, _fill_nulls(size), counts), 0, first_row)
        data = as_matrix(pa.record_batch([values.flatten()], ["values"]))[:, 0].astype(float)
        if not is_sparse.any():
            return data.reshape(len(cells), -1)
        from scipy.sparse import csr_array

        indptr = np.r_[0, counts.cumsum()]
        columns = np.arange(len(data)) - np.repeat(indptr[:-1], counts)
        sparse_indices = indices.filter(from_numpy(is_sparse)).flatten()
        columns[np.repeat(is_sparse, counts)] = _fill_nulls(sparse_indices)
        X = csr_array((data, columns, indptr), (len(cells), self._shape[0]))
        X.check_format()
        return X


def _fill_nulls(integers: pa.Array) -> Array:
    """Return `integers` as a NumPy array with 0 for null."""
    zero = from_numpy(np.zeros(1, np.int64))[0]
    return to_numpy(pc.coalesce(integers, zero)) if len(integers) else np.zeros(0, np.int64)
