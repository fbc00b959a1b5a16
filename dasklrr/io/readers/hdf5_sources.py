"""The source files of HDF5 virtual datasets, external links and external storage.

HDF5 substitutes fill values for a missing virtual source, so each source is checked here.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import h5py

from dasklrr.errors import InputError
from dasklrr.io import location


def find_external_files(root: Any, keys: Sequence[str], url: str) -> list[str]:
    """Return the other files that hold values of the nodes `keys` of `root`, the file at `url`.

    For a key that is not an HDF5 path, as in AnnData, its deepest existing group is searched.
    Raises `InputError` if a source is missing, or if `url` is remote and has any.
    """
    visited: set[Any] = set()
    paths = {path for key in keys for path in _iter_node_files(root, key, url, visited)}
    return sorted({os.path.abspath(path) for path in paths} - {os.path.abspath(url)})


def _iter_node_files(group: Any, key: str, url: str, visited: set[Any]) -> Iterator[str]:
    """Yield the files that store the node `key` of `group`, unless the node is in `visited`."""
    node = group
    for path in accumulate(key.strip("/").split("/"), "{}/{}".format):
        if (link := group.get(path, getlink=True)) is None:
            break
        if isinstance(link, h5py.ExternalLink):
            _require_local(url, link.filename)
        if (node := group.get(path)) is None:
            raise _make_missing_error(url, path, getattr(link, "filename", link.path))
        if not location.is_remote(url):
            yield node.file.filename
    if (identity := (node.file.filename, node.name)) in visited or node == group:
        return
    visited.add(identity)
    if isinstance(node, h5py.Group):
        for name in node:
            yield from _iter_node_files(node, name, url, visited)
    elif node.is_virtual:
        yield from _iter_virtual_sources(node, url, visited)
    elif node.external:
        yield from _iter_raw_files(node, url)


def _iter_virtual_sources(dataset: Any, url: str, visited: set[Any]) -> Iterator[str]:
    """Yield the source files of the virtual `dataset`, recursively."""
    layout = dataset.id.get_create_plist()
    sources = {
        (layout.get_virtual_filename(i), layout.get_virtual_dsetname(i))
        for i in range(layout.get_virtual_count())
    }
    for file_name, source_key in sources:
        if file_name == ".":
            yield from _iter_source_files(dataset.file, source_key, dataset.name, url, visited)
            continue
        _require_local(url, file_name)
        if not (paths := _resolve_source_file(file_name, dataset.file.filename)):
            raise _make_missing_error(url, dataset.name, file_name)
        for path in paths:
            yield path
            with h5py.File(path, "r") as file:
                yield from _iter_source_files(file, source_key, dataset.name, url, visited)


def _iter_source_files(
    file: Any, key: str, target: str, url: str, visited: set[Any]
) -> Iterator[str]:
    """Yield the files that store the dataset `key` of `file`, a source of the dataset `target`."""
    if "%" in key:  # a pattern of numbered datasets, whose count sets the extent
        return
    if key not in file:
        raise _make_missing_error(url, target, f"{file.filename}:{key}")
    yield from _iter_node_files(file, key, url, visited)


def _resolve_source_file(file_name: str, parent_path: str) -> list[str]:
    """Return the files that HDF5 opens for the source `file_name` of the file `parent_path`.

    The search order is that of `H5Pset_virtual`. In `file_name`, `%b` is a block number.
    """
    origin = os.path.dirname(os.path.abspath(parent_path))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(os.pathsep)
    real_origin = os.path.dirname(os.path.realpath(parent_path))
    directories = [*filter(None, prefixes), origin, "", real_origin]
    pattern = "%".join(part.replace("%b", "[0-9]*") for part in glob.escape(file_name).split("%%"))
    candidates = [pattern] if os.path.isabs(pattern) else []
    relative = os.path.basename(pattern) if candidates else pattern
    candidates += [os.path.join(glob.escape(directory), relative) for directory in directories]
    return next(filter(None, map(glob.glob, candidates)), [])


def _iter_raw_files(dataset: Any, url: str) -> Iterator[str]:
    """Yield the external storage files of `dataset`. HDF5 would pad a truncated one with zeros."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    remaining_bytes = dataset.nbytes
    for file_name, offset, size in dataset.external:
        _require_local(url, file_name)
        if not (byte_count := min(size, remaining_bytes)):
            return
        path = os.path.join(prefix, file_name)
        if not os.path.isfile(path) or os.path.getsize(path) < offset + byte_count:
            raise _make_missing_error(url, dataset.name, file_name)
        remaining_bytes -= byte_count
        yield path


def _require_local(url: str, file_name: str) -> None:
    """Raise `InputError` if `url`, which refers to `file_name`, is remote."""
    if location.is_remote(url):
        raise InputError(
            f"{url} stores values in {file_name}, which HDF5 can only open on a local disk; "
            "download both files, or copy the values into one file"
        )


def _make_missing_error(url: str, key: str, source: str) -> InputError:
    """Return the error for the node `key` of `url`, whose `source` cannot be read."""
    return InputError(
        f"{key!r} in {url} stores its values in {source}, which is missing or truncated; restore it"
    )
