"""Serialisation of stage results and checkpoints as JSON trees whose leaves refer to arrays.

Nothing is pickled. JSON values are stored as they are. Any other node is an object whose "$" key
gives its type; for a dataclass, that is its tag in a `Schema`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.exchange import get_block_indices
from dasklrr.io.directory import StorageDirectory
from dasklrr.store.arrays import StoredArray, write_array, write_rows
from dasklrr.store.blocks import StoredSparse, read_block, write_block
from dasklrr.store.groups import write_node
from dasklrr.store.schema import Schema, get_field_names
from dasklrr.types import Json

EMPTY_SCHEMA = Schema()


def save_tree(
    value: Any,
    directory: StorageDirectory,
    schema: Schema = EMPTY_SCHEMA,
    name: str = "",
    *,
    ragged: bool = False,
) -> Any:
    """Write the arrays of `value` into `directory`, and return its JSON tree.

    Parameters
    ----------
    value : object
        Arrays, row blocks and scalars, nested in dataclasses, dicts, lists or tuples.
    directory : StorageDirectory
        Each array is written to a subdirectory that is named by its dotted path in `value`.
    schema : Schema
        The dataclasses that can be stored.
    name : str
        The dotted path of `value` itself.
    ragged : bool, default=False
        Allow blocks that are tuples of arrays of any shapes. They are not stored as zarr arrays.

    Raises
    ------
    TypeError
        If `value` contains anything else.
    """

    def save_items(items: Iterable[tuple[Any, Any]]) -> Json:
        return {
            key: save_tree(item, directory, schema, f"{name}.{key}".lstrip("."), ragged=ragged)
            for key, item in items
        }

    if isinstance(value, RowBlocks) and ragged:
        write_node(directory / name, "group", {})
        value.reduce(write_block, get_block_indices(value), directory / name)
        return {"$": "blocks", "name": name, "bounds": list(map(int, value.bounds))}
    if isinstance(value, RowBlocks):
        leaf = _encode_leaf("rows", stored := write_rows(value, directory / name))
        is_even = value.bounds == stored.ranges.bounds
        return leaf if is_even else leaf | {"bounds": to_json_value(value.bounds)}
    if isinstance(value, np.ndarray) and value.ndim:
        return _encode_leaf("array", write_array(value, directory / name))
    if isinstance(value, StoredArray | StoredSparse):
        return _encode_leaf("csr" if isinstance(value, StoredSparse) else "stored", value)
    if tag := schema.get_tag(type(value)):
        fields = ((key, getattr(value, key)) for key in get_field_names(type(value)))
        return {"$": tag, **save_items(fields)}
    if isinstance(value, Mapping) and all(isinstance(k, str) and k != "$" for k in value):
        return save_items(value.items())
    if type(value) in (list, tuple):
        items = list(save_items(enumerate(value)).values())
        return items if isinstance(value, list) else {"$": "tuple", "items": items}
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "text": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"{name} is a {type(value).__name__}, which cannot be stored")


def load_tree(tree: Any, directory: StorageDirectory, schema: Schema = EMPTY_SCHEMA) -> Any:
    """Rebuild the value that `save_tree` wrote as `tree`, given its `directory` and `schema`.

    Arrays are read now, and row blocks when a pass needs them. Raises `CorruptDataError` if a
    checksum fails, and `OutdatedError` if a node does not match `schema`.
    """
    if isinstance(tree, list):
        return [load_tree(item, directory, schema) for item in tree]
    if not isinstance(tree, dict):
        return tree
    match tree.get("$"):
        case None:
            return {key: load_tree(item, directory, schema) for key, item in tree.items()}
        case "tuple":
            return tuple(load_tree(tree["items"], directory, schema))
        case "float":
            return float(tree["text"])
        case "blocks":
            ranges = RowBlocks.from_bounds(tree["bounds"])
            return get_block_indices(ranges).map(read_block, directory / tree["name"])
        case "stored":
            return _decode_leaf(tree, directory)
        case "csr":
            return StoredSparse(**vars(_decode_leaf(tree, directory)))
        case "array":
            return _decode_leaf(tree, directory).read(range(tree["shape"][0]))
        case "rows":
            rows = _decode_leaf(tree, directory).rows()
            return rows.rechunk(tree.get("bounds", rows.bounds))
    node = {key: load_tree(item, directory, schema) for key, item in tree.items()}
    return schema.build_instance(node, directory.url)


def count_stored_bytes(tree: Any, node_type: str = "rows") -> int:
    """Return the size of the leaves of `tree` whose "$" is `node_type`: "rows" or "array"."""
    if isinstance(tree, dict) and tree.get("$") == node_type:
        return math.prod(tree["shape"]) * np.dtype(tree["dtype"]).itemsize
    members = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return sum(count_stored_bytes(member, node_type) for member in members)


def to_json_value(value: Any) -> Any:
    """Convert the nested `value` to strict JSON types, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _encode_leaf(node_type: str, array: StoredArray | StoredSparse) -> Json:
    metadata = {"shape": array.shape, "dtype": array.dtype, "chunk_rows": array.chunk_rows}
    return {"$": node_type, "name": array.directory.name, **to_json_value(metadata)}


def _decode_leaf(leaf: Json, directory: StorageDirectory) -> StoredArray:
    shape = tuple(leaf["shape"])
    return StoredArray(directory / leaf["name"], shape, leaf["dtype"], leaf["chunk_rows"])
