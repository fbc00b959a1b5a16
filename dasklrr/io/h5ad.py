"""AnnData output: a copy of the input, with results added under scanpy's conventional keys."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io import location
from dasklrr.io.classes import NONE_OF_THESE
from dasklrr.io.hdf5_writer import open_hdf5_writer
from dasklrr.io.output_file import Output
from dasklrr.io.readers import Source, find_format
from dasklrr.io.readers.base import import_extra
from dasklrr.io.readers.containers import OPENERS
from dasklrr.types import Array

SUFFIX, KEY = ".h5ad", "dasklrr"
EMBEDDING, CLUSTER_KEY = f"X_{KEY}", f"{KEY}_cluster"
COLUMNS = (
    *("label", "confidence", "status", "runner_up", "outlier"),
    *("suspect", "suggested", "novelty", "unfamiliar"),
)
# The HDF5 group of each element of a result.
_GROUPS = {**dict.fromkeys(COLUMNS, "obs"), "probabilities": "obsm", "classes": "uns"}
_GRAPH_MATRICES = ("connectivities", "distances")
_COPY_BUFFER_BYTES = 16 << 20


def validate_anndata_source(url: str, source: Source) -> None:
    """Validate that the .h5ad output `url` can be written as a copy of `source`.

    Raises `InputError` unless `source` is AnnData with one sample for each row of `obs`, and
    the anndata package is installed.
    """
    n_obs, suffix = None, find_format(source.url)[1]
    if suffix in OPENERS:
        with location.translate_io_errors(source.url), OPENERS[suffix](source.url) as container:
            n_obs = container.obs_names_key and container.get(container.obs_names_key).shape[0]
    if not n_obs:
        raise InputError(
            f"{url} would be a copy of the input, but {source.url} is not AnnData of version 0.7 "
            "or later; end --out in .csv or .parquet, or save the data with write_h5ad"
        )
    if n_obs != source.n_rows:
        raise InputError(
            f"{url} has a result for each of the {n_obs:,} rows of obs, but {source.n_rows:,} "
            "samples are read; check --key and --samples"
        )
    import_extra("anndata.io", "anndata", url)


def _get_key(prefix: str, element: str) -> str:
    """Return the name of `element`, a key of `_GROUPS`, in the result with this `prefix`."""
    return prefix if (prefix, element) == (CLUSTER_KEY, "label") else f"{prefix}_{element}"


class AnnDataWriter:
    """Adds a result with `n_rows` rows and these `classes` to `root`, an open `h5py.File`.

    A labelling has the prefix `KEY`, and a clustering `CLUSTER_KEY`. Each replaces only a previous
    result of the same type. `raise_write_error` raises if a write to `root` has failed.
    """

    def __init__(
        self,
        root: Any,
        n_rows: int,
        classes: Sequence[str],
        is_clustering: bool,
        raise_write_error: Callable[[], None],
    ) -> None:
        from anndata.io import read_elem

        self.root, self.n_rows, self.classes = root, n_rows, list(classes)
        self._raise_write_error = raise_write_error
        self._prefix = CLUSTER_KEY if is_clustering else KEY
        self.probabilities_key = _get_key(self._prefix, "probabilities")
        for name in ("obsm", "obsp", "uns"):
            if name not in root:
                _write_element(root, name, {})
        if root["obs"].attrs.get("encoding-version") != "0.2.0":  # AnnData before 0.8
            _write_element(root, "obs", read_elem(root["obs"]))
        elements = self._list_elements(KEY)
        is_unmarked_clustering = "outlier" in elements and "runner_up" not in elements
        if is_unmarked_clustering and not self._list_elements(CLUSTER_KEY):
            self._copy_result(KEY, CLUSTER_KEY)  # release 0.2.0 wrote both kinds under `KEY`
        self._copies_clustering = is_clustering and not self._has_labelling()
        self._remove_result(self._prefix)
        names = np.array([name for name in classes if name != NONE_OF_THESE], object)
        _write_element(root["uns"], _get_key(self._prefix, "classes"), names)

    def add_columns(self, table: pa.Table, class_columns: Collection[str]) -> None:
        """Add the columns of `table` to `obs`. Call it last, since it completes the result.

        String columns and `class_columns` become categorical. Unless the input has a labelling, a
        clustering is also written with the prefix `KEY`.
        """
        obs = self.root["obs"]
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name in class_columns:
                values = _to_categorical(column.cast(pa.string()), self.classes)
            elif column.type == pa.string():
                values = _to_categorical(column, sorted(column.unique().to_pylist()))
            else:
                values = column.to_numpy()
            _write_element(obs, _get_key(self._prefix, name), values)
            self._append_column_name(_get_key(self._prefix, name))
            self._raise_write_error()
        if self._copies_clustering:
            self._remove_result(KEY)
            self._copy_result(CLUSTER_KEY, KEY)

    def add_rows(self, name: str, start: int, block: Array) -> None:
        """Write `block` to `obsm[name]` at row `start`. A `start` of 0 creates the matrix."""
        obsm = self.root["obsm"]
        if not start:
            obsm.pop(name, None)
            matrix = obsm.create_dataset(name, (self.n_rows, block.shape[1]), np.float32)
            matrix.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        obsm[name][start : start + len(block)] = block
        self._raise_write_error()

    def add_graph(self, matrices: Mapping[str, sp.csr_array], n_neighbors: int) -> None:
        """Add the graph under `neighbors_key=KEY`, and as the default unless the user has one.

        `matrices` are written to `obsp`, and must include "connectivities" and "distances".
        `n_neighbors` is recorded in the graph's parameters.
        """
        obsp, uns, has_user_graph = self.root["obsp"], self.root["uns"], self._has_user_graph()
        params = {"method": KEY, "n_neighbors": n_neighbors, "metric": "euclidean"}
        params |= self._choose_representation()

        def write_metadata(name: str, prefix: str) -> None:
            keys = {f"{matrix_name}_key": prefix + matrix_name for matrix_name in _GRAPH_MATRICES}
            _write_element(uns, name, keys | {"params": params})

        for matrix_name, matrix in matrices.items():
            _write_element(obsp, f"{KEY}_{matrix_name}", sp.csr_matrix(matrix, dtype=np.float32))
            self._raise_write_error()
        write_metadata(KEY, f"{KEY}_")
        if has_user_graph:
            message = f'the input\'s own graph is kept; for the new one, pass neighbors_key="{KEY}"'
            warnings.warn(f"{message} to scanpy", DasklrrWarning, stacklevel=2)
            return
        for matrix_name in _GRAPH_MATRICES:
            obsp.pop(matrix_name, None)
            obsp[matrix_name] = obsp[f"{KEY}_{matrix_name}"]  # a hard link
        write_metadata("neighbors", "")

    def _choose_representation(self) -> dict[str, int | str]:
        """Return the parameter that selects the features `scanpy.tl.ingest` needs in a query."""
        if all(path in self.root for path in ("uns/pca", "varm/PCs", "obsm/X_pca")):
            return {"n_pcs": self.root["varm/PCs"].shape[1]}
        has_X = "X" in self.root and self.root["X"].attrs.get("encoding-type") != "null"
        return {"use_rep": "X" if has_X else EMBEDDING}

    def _list_elements(self, prefix: str) -> list[str]:
        return [e for e, group in _GROUPS.items() if _get_key(prefix, e) in self.root[group]]

    def _has_labelling(self) -> bool:
        """Return whether `obs` has columns of a result under `KEY` that copy no clustering."""
        import pandas as pd
        from anndata.io import read_elem

        obs = self.root["obs"]
        for element in set(COLUMNS).intersection(self._list_elements(KEY)):
            keys = _get_key(KEY, element), _get_key(CLUSTER_KEY, element)
            if keys[1] not in obs:
                return True
            column, cluster_column = (pd.Series(read_elem(obs[key])) for key in keys)
            if not column.equals(cluster_column):
                return True
        return False

    def _remove_result(self, prefix: str) -> None:
        obs, keys = self.root["obs"], {_get_key(prefix, element) for element in COLUMNS}
        obs.attrs["column-order"] = [name for name in obs.attrs["column-order"] if name not in keys]
        for element in self._list_elements(prefix):
            del self.root[_GROUPS[element]][_get_key(prefix, element)]

    def _copy_result(self, source_prefix: str, target_prefix: str) -> None:
        for element in self._list_elements(source_prefix):
            group, key = self.root[_GROUPS[element]], _get_key(target_prefix, element)
            group.copy(_get_key(source_prefix, element), key)
            if element in COLUMNS:
                self._append_column_name(key)

    def _append_column_name(self, name: str) -> None:
        attributes = self.root["obs"].attrs
        if name not in attributes["column-order"]:  # `write_elem` may have added it
            attributes["column-order"] = [*attributes["column-order"], name]

    def _has_user_graph(self) -> bool:
        """Return whether scanpy's default graph exists and is not from a previous result."""
        from anndata.io import read_elem

        obsp, uns = self.root["obsp"], self.root["uns"]

        def is_previous_result(matrix_name: str) -> bool:
            if (name := f"{KEY}_{matrix_name}") not in obsp:
                return False
            default, previous = (sp.csr_array(read_elem(obsp[key])) for key in (matrix_name, name))
            return not (default != previous).nnz

        method = uns.get("neighbors/params/method")
        if "neighbors" in uns and (method is None or str(read_elem(method)) != KEY):
            return True
        return not all(is_previous_result(name) for name in _GRAPH_MATRICES if name in obsp)


@contextmanager
def open_anndata_copy(
    source: Source, output: Output, classes: Sequence[str], is_clustering: bool
) -> Iterator[AnnDataWriter]:
    """Copy an AnnData input to an .h5ad output, and yield a writer that adds a result to it.

    Parameters
    ----------
    source : Source
        The .h5ad or zarr input, validated by `validate_anndata_source`.
    output : Output
        Replaced by the copy only if the block succeeds.
    classes : sequence of str
        The class or cluster names, in the order of their codes.
    is_clustering : bool
        Whether the result is a clustering rather than a labelling.

    Yields
    ------
    AnnDataWriter

    Raises
    ------
    InputError
        If a read or write fails, `source` changes, or the existing output may contain edits.
    """
    import anndata

    assert source.n_rows is not None
    is_zarr = find_format(source.url)[1] == ".zarr"
    with output.open_writer() as file:
        if not is_zarr:
            with source.require_unchanged():
                for chunk in _read_chunks(source.url):
                    file.write(chunk)
        with (
            open_hdf5_writer(file, "w" if is_zarr else "r+") as (root, raise_write_error),
            location.translate_io_errors(output.url, "write"),
            warnings.catch_warnings(action="ignore", category=anndata.OldFormatWarning),
        ):
            if is_zarr:
                import zarr

                store = location.open_zarr_store(source.url, read_only=True)
                with source.require_unchanged():
                    group = zarr.open_group(store, mode="r", use_consolidated=False)
                    _copy_group(group, root, raise_write_error)
            yield AnnDataWriter(root, source.n_rows, classes, is_clustering, raise_write_error)


def _read_chunks(url: str) -> Iterator[bytes]:
    """Yield the content of `url`. Read errors name `url` rather than the output."""
    with location.translate_io_errors(url), location.open_file(url) as file:
        while chunk := file.read(_COPY_BUFFER_BYTES):
            yield chunk


def _copy_group(source: Any, target: Any, raise_write_error: Callable[[], None]) -> None:
    """Copy the zarr group `source` to the HDF5 group `target`, numeric arrays in slices.

    AnnData has the same layout in both formats.
    """
    from anndata.io import read_elem

    target.attrs.update(source.attrs)
    for name, node in source.members():
        if not hasattr(node, "shape"):
            _copy_group(node, target.create_group(name), raise_write_error)
        elif node.attrs.get("encoding-type") == "null":
            _write_element(target, name, None)
        elif node.shape and node.size and node.dtype.kind in "biuf":
            array = target.create_dataset(name, node.shape, node.dtype)
            array.attrs.update(node.attrs)
            step = max(_COPY_BUFFER_BYTES * node.shape[0] // node.nbytes, node.chunks[0])
            for start in range(0, node.shape[0], step):
                array[start : start + step] = node[start : start + step]
                raise_write_error()
        else:
            _write_element(target, name, read_elem(node))


def _write_element(group: Any, name: str, value: Any) -> None:
    from anndata.io import write_elem

    write_elem(group, name, value)


def _to_categorical(column: pa.ChunkedArray, names: Sequence[str]) -> Any:
    """Encode `column` with the categories `names`, except unused ones, which scanpy rejects."""
    import pandas as pd

    codes = pc.index_in(column, pa.array(names, pa.string())).fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(codes, pd.Index(names, object)).remove_unused_categories()
