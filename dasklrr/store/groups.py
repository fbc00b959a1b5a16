"""Zarr groups whose attributes carry a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from dasklrr.io.directory import StorageDirectory
from dasklrr.types import Json


def compute_digest(value: Any) -> str:
    """Return the SHA-256 digest of the JSON `value`, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_node(directory: StorageDirectory, node_type: str, metadata: Mapping[str, Any]) -> None:
    """Write the zarr.json of `directory`. `node_type` is "group" or "array"."""
    document = {"zarr_format": 3, "node_type": node_type, **metadata}
    directory.write("zarr.json", json.dumps(document, allow_nan=False).encode())


def write_group(directory: StorageDirectory, attributes: Mapping[str, Any]) -> None:
    """Make `directory` a zarr group with `attributes` and their checksum."""
    attributes = {**attributes, "sha256": compute_digest(attributes)}
    write_node(directory, "group", {"attributes": attributes})


def read_group(directory: StorageDirectory) -> Json | None:
    """Return the group's attributes, or None if they are missing or lack a valid checksum."""
    try:
        attributes = dict(json.loads(directory.read("zarr.json") or b"")["attributes"])
        return attributes if attributes.pop("sha256") == compute_digest(attributes) else None
    except ValueError, KeyError, TypeError:
        return None
