"""AnnData in HDF5 or zarr, decoded lazily through anndata's `read_dispatched`.

Keys follow the AnnData object (`obs/label`, `layers/counts`), whatever the layout on disk. The
index of a data frame has the key `_index`, and its column names have the key `_columns`.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from dasklrr.errors import InputError
from dasklrr.io.readers.arrays import (
    ColumnStack,
    Container,
    DecodedArray,
    LazyArray,
    MatrixMetadata,
    SparseArray,
)
from dasklrr.io.readers.base import import_extra

_OBS_NAMES = "obs/_index"


def is_anndata(root: Any) -> bool:
    """Return whether the HDF5 or zarr group `root` was written by anndata 0.7 or later."""
    if "obs" not in root or "var" not in root:
        return False
    return not {"encoding-type", "_index"}.isdisjoint(root["obs"].attrs)


def open_anndata(root: Any, url: str) -> Container:
    """Return the elements of the AnnData group `root`, except `uns`. `url` is for messages."""
    anndata = import_extra("anndata", "anndata", url)

    @cache
    def list_elements() -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore", category=anndata.OldFormatWarning):
            return dict(_iter_slots(root, ""))

    def list_frames() -> list[str]:
        index_keys = [key for key in list_elements() if re.fullmatch("obsm/.*/_index", key)]
        return [key.removesuffix("/_index") for key in index_keys]

    def get_array(key: str) -> LazyArray:
        if key.endswith("/_columns"):
            frame_key = key.removesuffix("/_columns")
            return np.array([*_get_frame_columns(list_elements(), frame_key, url)], object)
        if key.startswith("obsm/") and f"{key}/_index" in list_elements():
            return ColumnStack([*_get_frame_columns(list_elements(), key, url).values()])
        element = root[key] if key.startswith("/") else list_elements()[key]
        return element if hasattr(element, "shape") else open_encoded_group(element, url)

    def locate_array(key: str) -> str | LazyArray:
        element = list_elements().get(key, key)  # a data frame is located by its key
        if isinstance(element, str | DecodedArray):
            return element
        is_external_link = hasattr(element, "file") and element.file != root.file
        return key if is_external_link else element.name

    def describe_matrix(key: str) -> MatrixMetadata:
        if key in list_frames():
            return MatrixMetadata("rows", _OBS_NAMES, f"{key}/_columns")
        has_var_axis = key in ("X", "raw/X") or key.startswith("layers/")
        feature_key = "raw/var/_index" if key == "raw/X" else "var/_index"
        has_names = has_var_axis and feature_key in list_elements()
        return MatrixMetadata("rows", _OBS_NAMES, feature_key if has_names else None)

    return Container(
        lambda: list(list_elements()),
        get_array,
        obs_names_key=_OBS_NAMES,
        describe=describe_matrix,
        locate=locate_array,
        list_frames=list_frames,
    )


def _get_frame_columns(elements: dict[str, Any], key: str, url: str) -> dict[str, LazyArray]:
    """Return the columns of the data frame `key` among `elements`, which must all be numeric."""
    columns = {
        name.removeprefix(f"{key}/"): element
        for name, element in elements.items()
        if name.startswith(f"{key}/") and element is not elements[f"{key}/_index"]
    }
    if not columns:
        raise InputError(f"{key!r} in {url} has no columns; check --key")
    for name, column in columns.items():
        if not hasattr(column, "dtype") or column.dtype.kind not in "biuf":
            raise InputError(
                f"{key!r} in {url} has the text, categorical or nullable column {name!r}; "
                "drop it, or save it with .astype(float)"
            )
    return columns


def _iter_slots(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield (key, element) for the AnnData or Raw `group`, with `prefix` before each key."""
    from anndata.experimental import read_dispatched

    for slot in sorted(set(group.keys()) - {"uns"}):
        if slot == "raw" and not hasattr(group[slot], "shape"):
            yield from _iter_slots(group[slot], "raw/")
        else:
            yield from _flatten_tree(read_dispatched(group[slot], _defer_read), prefix + slot)


def _flatten_tree(tree: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield (key, element) for the leaves of the nested dictionary `tree`, whose key is `key`."""
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from _flatten_tree(child, f"{key}/{name}")
    elif tree is not None:
        yield key, tree


def _defer_read(read: Callable[[Any], Any], name: str, element: Any, iospec: Any) -> Any:
    """A `read_dispatched` callback that resolves mappings and leaves arrays unread."""
    if hasattr(element, "shape"):
        return element if element.shape else None
    if iospec.encoding_type == "dataframe":
        return _list_columns(element, iospec.encoding_version)
    if iospec.encoding_type in ("dict", ""):
        return read(element)
    return None if iospec.encoding_type in ("awkward-array", "anndata") else element


def _list_columns(group: Any, encoding_version: str) -> dict[str, Any]:
    """Return the index and the columns of the data frame `group`, by name."""
    from anndata.experimental import read_dispatched
    from anndata.io import read_elem

    elements: list[Any] = []

    def read_placeholder(read: Callable[[Any], Any], name: str, element: Any, iospec: Any) -> Any:
        if iospec.encoding_type == "dataframe":
            return read(element)
        elements.append(element)
        return np.array([len(elements) - 1])

    # anndata does not pass the columns of 0.1.0, or an implicit index, through the callback.
    has_implicit_index = "df:shape" in group.attrs and "df:index" not in group.attrs
    if encoding_version == "0.1.0" or has_implicit_index:
        frame: Any = read_elem(group)
        index, columns = _load_column(frame.index), {n: _load_column(c) for n, c in frame.items()}
    else:
        frame = read_dispatched(group, read_placeholder)
        index, columns = elements[frame.index[0]], {n: elements[c.item()] for n, c in frame.items()}
    return {frame.index.name or "_index": index, **columns, "_index": index}


def _load_column(column: Any) -> DecodedArray:
    """Wrap a loaded pandas `column` or index: numbers as NumPy, anything else as Arrow."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return DecodedArray(column.shape, partial(getitem, column.to_numpy()), column.dtype)
    return DecodedArray(column.shape, partial(getitem, _convert_to_arrow(column.array)))


def _convert_to_arrow(values: Any) -> pa.Array:
    """Return the pandas extension array `values` as one Arrow array."""
    return pa.table({"values": values})["values"].combine_chunks()


def is_encoded_group(node: Any) -> bool:
    """Return whether `node` is a group that anndata's `write_elem` wrote for one array."""
    members = ("indptr", "codes", "mask")
    return (
        "encoding-type" in node.attrs
        and hasattr(node, "keys")
        and "_index" not in node.attrs
        and any(name in node for name in members)
    )


def open_encoded_group(group: Any, url: str) -> LazyArray:
    """Return the sparse matrix, or the categorical or nullable column, that `group` encodes.

    `url` is for messages.
    """
    import_extra("anndata", "anndata", url)
    import pandas as pd
    from anndata.experimental import read_dispatched
    from anndata.io import read_elem, sparse_dataset

    if "shape" in group.attrs:
        matrix = sparse_dataset(group, should_cache_indptr=False)
        # Unlike slicing `matrix`, SparseArray checks the indices before SciPy uses them.
        buffers = group["data"], group["indices"], group["indptr"]
        return SparseArray(*buffers, matrix.shape, matrix.format == "csr")
    read_categories = cache(lambda: pd.Index(read_elem(group["categories"])))

    def decode_rows(rows: slice) -> pa.Array:
        def read_slice(read: Callable[[Any], Any], name: str, element: Any, iospec: Any) -> Any:
            if name == f"{group.name}/categories":
                return read_categories()
            if not hasattr(element, "shape"):
                return read(element)
            is_hdf5_text = hasattr(element, "asstr") and element.dtype.kind in "OS"
            return (element.asstr("utf-8") if is_hdf5_text else element)[rows]

        return _convert_to_arrow(read_dispatched(group, read_slice))

    return DecodedArray(group["codes" if "codes" in group else "mask"].shape, decode_rows)
