"""Files of named arrays: .npy, .npz, zarr, HDF5, AnnData, 10x, Matrix Market and .mat."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dasklrr.blocks.sparse import is_sparse
from dasklrr.io import location
from dasklrr.io.readers.anndata_elements import (
    is_anndata,
    is_encoded_group,
    open_anndata,
    open_encoded_group,
)
from dasklrr.io.readers.arrays import Container, LazyArray, NpyArray, SparseArray
from dasklrr.io.readers.base import import_extra
from dasklrr.io.readers.delimited import COMPRESSIONS
from dasklrr.io.readers.matlab import load_variables, open_hdf5_variable, warn_of_objects
from dasklrr.io.readers.tenx import (
    annotate_matrix,
    find_annotation_files,
    find_matrix_file,
    list_matrix_groups,
    open_matrix_groups,
)

type Opener = Callable[[str], AbstractContextManager[Container]]


def _wrap_array(array: LazyArray, is_sequential: bool = False) -> Container:
    """Return a container that holds only `array`, under the key "X"."""
    return Container(lambda: ["X"], lambda name: array, is_sequential)


@contextmanager
def open_npy(url: str) -> Iterator[Container]:
    with location.open_file(url) as file:
        yield _wrap_array(NpyArray.from_file(file))


@contextmanager
def open_npz(url: str) -> Iterator[Container]:
    """Open an archive of `numpy.savez` or `scipy.sparse.save_npz`."""
    import zipfile

    with location.open_file(url) as file, zipfile.ZipFile(file) as archive, ExitStack() as members:
        keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

        def get_array(name: str) -> NpyArray:
            member = members.enter_context(archive.open(f"{name}.npy"))
            return NpyArray.from_file(member, can_seek=False)

        if not {"format", "shape", "data"} <= set(keys):
            yield Container(lambda: keys, get_array, is_sequential=True)
        elif (layout := np.load(archive.open("format.npy")).astype(str).item()) in ("csr", "csc"):
            buffers = get_array("data"), get_array("indices"), get_array("indptr")[:]
            shape = tuple(get_array("shape")[:].tolist())
            yield _wrap_array(SparseArray(*buffers, shape, layout == "csr"), is_sequential=True)
        else:
            from scipy.sparse import load_npz

            file.seek(0)
            yield _wrap_array(SparseArray.from_scipy(load_npz(file)), is_sequential=True)


@contextmanager
def open_mtx(url: str) -> Iterator[Container]:
    """Load a Matrix Market file, or a 10x directory with its barcodes and feature names."""
    from scipy.io import mmread

    if (files := location.list_files(url)) and files[0].url != url:
        url = find_matrix_file(url, files)
    with location.open_file(url) as file:
        content = pa.input_stream(file, COMPRESSIONS.get(location.get_suffix(url))).read()
    matrix = mmread(io.BytesIO(content), spmatrix=False)
    del content
    if annotation_urls := find_annotation_files(url):
        yield annotate_matrix(matrix, url, annotation_urls)
    else:
        yield _wrap_array(SparseArray.from_scipy(matrix) if is_sparse(matrix) else matrix, True)


@contextmanager
def open_zarr(url: str) -> Iterator[Container]:
    import zarr

    store = location.open_zarr_store(url, read_only=True)
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        yield _wrap_array(root)
    else:  # consolidated metadata goes stale when an array is rewritten
        yield _open_group(zarr.open_group(store, mode="r", use_consolidated=False), url)


@contextmanager
def open_hdf5(url: str) -> Iterator[Container]:
    """Open a plain HDF5, AnnData, 10x or MATLAB 7.3 file."""
    with open_hdf5_root(url) as root:
        from dasklrr.io.readers.hdf5_sources import find_external_files

        groups = [] if is_anndata(root) else list_matrix_groups(root)
        container = open_matrix_groups(root, groups, url) if groups else _open_group(root, url)
        yield container._replace(find_dependencies=partial(find_external_files, root, url=url))


@contextmanager
def open_hdf5_root(url: str) -> Iterator[Any]:
    """Open `url` as a read-only `h5py.File`, with hdf5plugin's filters if they are installed."""
    h5py = import_extra("h5py", "anndata" if location.get_suffix(url) == ".h5ad" else "hdf5", url)
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers zstd, Blosc and other filters)
    try:
        with h5py.File(location.open_file(url) if location.is_remote(url) else url, "r") as root:
            yield root
    except OSError as error:
        if re.search("plugin|filter", str(error)):
            import_extra("hdf5plugin", "hdf5", url)
        raise


@contextmanager
def open_mat(url: str) -> Iterator[Container]:
    from scipy.io.matlab import matfile_version

    with location.open_file(url) as file:
        if matfile_version(file)[0] == 2:  # -v7.3 is HDF5
            with open_hdf5(url) as container:
                yield container
        else:
            yield load_variables(file, url)


def _open_group(root: Any, url: str) -> Container:
    """Return the arrays of the HDF5 or zarr group `root`, decoding AnnData and MATLAB layouts."""
    if is_anndata(root):
        return open_anndata(root, url)

    def list_keys() -> list[str]:
        keys = list(_iter_array_keys(root))
        is_matlab = "#subsystem#" in root
        objects = [key for key in keys if is_matlab and "MATLAB_object_decode" in root[key].attrs]
        warn_of_objects(objects, url)
        return [key for key in keys if key not in objects]

    return Container(list_keys, lambda key: _open_member(root[key], root, url))


def _iter_array_keys(group: Any, prefix: str = "") -> Iterator[str]:
    """Yield the path of each array below `group`, with `prefix` before it."""
    if "pandas_type" in group.attrs:  # its blocks mix ids and labels with features, unnamed
        raise ValueError("it is in pandas's own HDF5 layout; save the frame with to_parquet")
    for name in sorted(group.keys()):
        node = group[name]
        if getattr(node, "shape", None) or "MATLAB_sparse" in node.attrs or is_encoded_group(node):
            yield prefix + name
        elif hasattr(node, "keys") and name not in ("#refs#", "#subsystem#", "uns"):
            yield from _iter_array_keys(node, f"{prefix}{name}/")


def _open_member(node: Any, root: Any, url: str) -> LazyArray:
    """Return `node`, a dataset of `root` or a group that encodes one array."""
    if hasattr(node, "shape"):
        return open_hdf5_variable(node, root) if "MATLAB_class" in node.attrs else node
    if "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        return SparseArray(node["data"], node["ir"], node["jc"], shape, is_csr=False)
    return open_encoded_group(node, url)


#: The opener of each array format, by the suffix that `find_format` returns.
OPENERS: dict[str, Opener] = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".zarr": open_zarr,
    ".mat": open_mat,
    ".mtx": open_mtx,
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), open_hdf5),
}
