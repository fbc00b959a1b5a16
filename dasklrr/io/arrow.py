"""Conversions to and from Arrow arrays, and string operations on ids and labels.

`pyarrow.array`, `Array.to_numpy` and any Python scalar passed to a compute function import pandas
if it is installed, which would dominate the start-up time of a small job. These conversions use
buffers and do not import it.
"""

import re
from collections.abc import Iterable, Sequence
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.types import Array

NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"
_FORMULA = r"'*[=+\-@\t\r]"


def to_string_array(values: Iterable[str | bytes]) -> pa.Array:
    """Return `values` as an Arrow string array; bytes must be UTF-8."""
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.binary(), len(encoded), buffers).cast(pa.string())


def from_numpy(values: Array) -> pa.Array:
    """Return the numeric or boolean vector `values` as an Arrow array."""
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    data_type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(data_type, len(values), [None, pa.py_buffer(values)])


def to_numpy(values: pa.Array) -> Array:
    """Return a read-only view of numeric or boolean `values`, which must have no nulls."""
    if pa.types.is_boolean(values.type):
        return to_numpy(values.cast(pa.uint8())).view(bool)
    return pa.record_batch([values], ["values"]).to_tensor().to_numpy()[:, 0]


def mask_as_null(mask: pa.Array, values: pa.Array) -> pa.Array:
    """Return `values` with nulls where `mask` is true."""
    return pc.if_else(mask, pa.nulls(1, values.type)[0], values)


def as_text(values: pa.Array | Array) -> pa.Array:
    """Return ids or labels of any type as trimmed strings: NaN and null as "", 3.0 as "3"."""
    if isinstance(values, np.ndarray):
        flat, is_numeric = values.ravel(), values.dtype.kind in "biuf"
        values = from_numpy(flat) if is_numeric else to_string_array(flat.tolist())
    return _convert_to_text(values)


def _convert_to_text(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        if values.type.value_type == pa.string_view():  # from polars; Arrow's take rejects views
            return as_text(as_text(values.dictionary).take(values.indices))
        values = values.dictionary_decode()
    values = getattr(values, "storage", values)
    if values.type == pa.binary(16):  # how Parquet and Arrow store a UUID
        return to_string_array(str(UUID(bytes=raw)) if raw else "" for raw in values.to_pylist())
    if pa.types.is_floating(values.type):
        values = mask_as_null(pc.is_nan(values), values)
        integers = values.cast(pa.int64(), safe=False)
        is_integer = pc.equal(integers.cast(values.type, safe=False), values)
        values = pc.if_else(is_integer, integers.cast(pa.string()), values.cast(pa.string()))
    text = pc.coalesce(values.cast(pa.string()), to_string_array([""])[0])
    return text if pa.types.is_integer(values.type) else pc.utf8_trim(text, _PADDING)


def is_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list, large list or fixed-size list."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_empty(text: pa.Array) -> pa.Array:
    """Return a boolean mask of the empty strings in `text`."""
    return pc.equal(text, to_string_array([""])[0])


def escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix spreadsheet formulas in `text` with an apostrophe. Numbers such as -1 are exempt."""
    is_formula = pc.match_substring_regex(text, f"^{_FORMULA}")
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, f"^{NUMBER_PATTERN}$"))
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def unescape_formulas(text: pa.Array) -> pa.Array:
    """Remove the apostrophes that `escape_formulas` added to `text`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1")


def get_natural_sort_key(name: str) -> tuple[int, float | list[int | str], str]:
    """Return a key that sorts numbers by value, then text with "part2" before "part10"."""
    if re.fullmatch(NUMBER_PATTERN, name):
        return 0, float(name), name
    parts = re.split(r"(\d{1,18})", name.casefold())
    return 1, [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def format_truncated_list(values: Sequence[str] | pa.Array, max_items: int = 5) -> str:
    """Quote the first `max_items` strings of `values`, and count the others, on one line."""
    suffix = f" and {len(values) - max_items:,} more" if len(values) > max_items else ""
    return ", ".join(repr(str(value)[:40]) for value in values[:max_items]) + suffix
