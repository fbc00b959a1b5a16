"""10x Genomics feature-barcode matrices, with the values and names that scanpy reads."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import as_text, format_truncated_list
from dasklrr.io.location import FileInfo
from dasklrr.io.readers.arrays import (
    Container,
    DecodedArray,
    LazyArray,
    MatrixMetadata,
    SparseArray,
)
from dasklrr.io.readers.base import import_extra
from dasklrr.io.readers.delimited import COMPRESSIONS
from dasklrr.types import Array

# GEO puts a sample's accession before each file name.
MATRIX_FILE = re.compile(r"(?P<prefix>.*)matrix\.mtx(\.gz|\.bz2|\.zst)?")
_GENE_EXPRESSION = "Gene Expression"


def find_matrix_file(url: str, files: Sequence[FileInfo]) -> str:
    """Return the only `matrix.mtx` among `files`, the listing of the directory `url`."""
    matrix_urls = [file.url for file in files if MATRIX_FILE.fullmatch(file.url)]
    if len(matrix_urls) > 1:
        names = format_truncated_list([matrix_url[len(url) + 1 :] for matrix_url in matrix_urls])
        raise InputError(f"{url} holds several 10x matrices: {names}; pass the path of one")
    if not find_annotation_files(matrix_urls[0]):
        raise InputError(
            f"{matrix_urls[0]} needs barcodes.tsv and features.tsv or genes.tsv in the same "
            "directory; restore them, or pass the path of the matrix file"
        )
    return matrix_urls[0]


def find_annotation_files(matrix_url: str) -> list[str]:
    """Return the barcode and feature files of `matrix_url`, or [] unless both exist."""
    if not (match := MATRIX_FILE.fullmatch(matrix_url)):
        return []
    suffixes = dict.fromkeys((match[2] or "", ".gz", ""))
    urls = []
    for stems in (["barcodes"], ["features", "genes"]):
        candidates = (f"{match['prefix']}{stem}.tsv{ext}" for stem in stems for ext in suffixes)
        if (url := next(filter(location.list_files, candidates), None)) is None:
            return []
        urls.append(url)
    return urls


def annotate_matrix(matrix: Any, matrix_url: str, annotation_urls: list[str]) -> Container:
    """Return the SciPy or NumPy `matrix` of `matrix_url` with its barcodes and feature names.

    `annotation_urls` is the result of `find_annotation_files`.
    """
    from scipy.sparse import csc_array

    (barcodes, *_), features = map(_read_tsv, annotation_urls)
    expected_shape = len(features[0]), len(barcodes)
    if matrix.shape not in (expected_shape, expected_shape[::-1]):
        raise InputError(
            f"{matrix_url} has the shape {matrix.shape}, but {annotation_urls[1]} has "
            f"{expected_shape[0]:,} lines and {annotation_urls[0]} has {expected_shape[1]:,}; "
            "each needs one line for each feature or barcode, and no header"
        )
    names = features[1] if len(features) > 1 else features[0]
    arrays = {
        "matrix": SparseArray.from_scipy(csc_array(matrix, dtype=np.float32)),
        "barcodes": DecodedArray((len(barcodes),), barcodes.__getitem__),
        "features": _deduplicate_names(names, matrix_url),
    }
    metadata = MatrixMetadata(
        "columns" if matrix.shape == expected_shape else "rows",
        "barcodes",
        "features",
        _select_genes(features[2]) if len(features) > 2 else None,
    )
    return Container(
        lambda: ["matrix", "barcodes"],
        arrays.__getitem__,
        is_sequential=True,
        describe=lambda key: metadata,
        find_dependencies=lambda keys: annotation_urls,
    )


def list_matrix_groups(root: Any) -> list[str]:
    """Return the 10x matrices in the HDF5 file `root`: `matrix`, or in version 2 each genome."""

    def is_matrix_group(name: str) -> bool:
        members = ("barcodes", "data", "indices", "indptr", "shape")
        return all(f"{name}/{member}" in root for member in members) and (
            f"{name}/features/name" in root or f"{name}/gene_names" in root
        )

    return list(takewhile(is_matrix_group, ["matrix"] if "matrix" in root else root))


def open_matrix_groups(root: Any, group_names: list[str], url: str) -> Container:
    """Return the matrices `group_names` of the 10x HDF5 file `root`. `url` is for messages."""

    def get_array(key: str) -> LazyArray:
        node = root[key]
        if key in group_names:
            buffers = node["data"].astype(np.float32), node["indices"], node["indptr"]
            return SparseArray(*buffers, tuple(node["shape"][:].tolist()), is_csr=False)
        return node if key.endswith("/barcodes") else _deduplicate_names(as_text(node[:]), url)

    def describe_matrix(key: str) -> MatrixMetadata:
        if "gene_names" in root[key]:
            return MatrixMetadata("columns", f"{key}/barcodes", f"{key}/gene_names")
        gene_indices = _select_genes(as_text(root[key]["features/feature_type"][:]))
        return MatrixMetadata("columns", f"{key}/barcodes", f"{key}/features/name", gene_indices)

    keys = [*group_names, *(f"{name}/barcodes" for name in group_names)]
    return Container(lambda: keys, get_array, describe=describe_matrix)


def _read_tsv(url: str) -> list[pa.Array]:
    """Return up to three leading columns of the headerless TSV file `url`, as text."""
    with location.translate_io_errors(url), location.open_file(url) as file:
        table = csv.read_csv(
            pa.input_stream(file, COMPRESSIONS.get(location.get_suffix(url))),
            csv.ReadOptions(autogenerate_column_names=True),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=dict.fromkeys(("f0", "f1", "f2"), pa.string())),
        )
    return [as_text(column.combine_chunks()) for column in table.columns[:3]]


def _deduplicate_names(names: pa.Array, url: str) -> Array:
    """Return `names` with -1, -2... after repeated gene symbols. `url` is for messages."""
    make_index_unique = import_extra("anndata.utils", "anndata", url).make_index_unique
    import pandas as pd

    return make_index_unique(pd.Index(names.to_pylist())).to_numpy(object)


def _select_genes(feature_types: pa.Array) -> list[int] | None:
    """Return the indices of the genes among `feature_types`, or None if all or none are genes."""
    indices = [i for i, name in enumerate(feature_types.to_pylist()) if name == _GENE_EXPRESSION]
    return indices if 0 < len(indices) < len(feature_types) else None
