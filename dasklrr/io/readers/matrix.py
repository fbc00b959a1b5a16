"""Features from a matrix in a file of named arrays, with ids and labels from its vectors."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.blocks.unwritten import UnwrittenRowMask
from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import as_text, format_truncated_list
from dasklrr.io.classes import make_multilabel_error
from dasklrr.io.options import ReadOptions
from dasklrr.io.passthrough import pack_passthrough
from dasklrr.io.readers.arrays import (
    ColumnStack,
    LazyArray,
    SparseArray,
    as_vector,
    transpose_lazily,
)
from dasklrr.io.readers.base import (
    Batch,
    Source,
    normalize_column_name,
    select_columns,
    validate_n_features,
    warn_user,
)
from dasklrr.io.readers.columns import (
    ID_NAMES,
    LABEL_NAMES,
    find_column,
    find_passthrough_columns,
    is_id_like,
    is_label_like,
)
from dasklrr.io.readers.containers import OPENERS
from dasklrr.io.readers.inferred_labels import (
    drop_inferred_labels,
    find_status_column,
    warn_of_inferred_labels,
)
from dasklrr.io.readers.matrix_keys import (
    ArraysByKey,
    find_sample_vectors,
    get_basename,
    match_key,
    normalize_basename,
    select_matrix,
)
from dasklrr.types import Array

_MAX_READ_BYTES = 256 << 20


class MatrixSource(Source):
    """A dense or sparse matrix, read in slices that are aligned with its stored chunks.

    `file_format` is a key of `OPENERS`. The other arguments are `open_features`'s.
    """

    def __init__(
        self, url: str, options: ReadOptions, file_format: str, fitted_features: Collection[str]
    ) -> None:
        self.url, self._format = url, file_format
        with OPENERS[file_format](url) as container:
            keys = container.list_keys()
            if options.key and not match_key(keys, options.key):
                keys = [*keys, *match_key(container.list_frames(), options.key)]
            arrays = {key: container.get(key) for key in keys}
            self._key = select_matrix(arrays, options.key, url)
            matrix, metadata = arrays[self._key], container.describe(self._key)
            ignored = set(map(normalize_column_name, options.ignore_columns))
            all_vectors = find_sample_vectors(arrays, options, bool(container.obs_names_key))
            vectors = {
                key: vector
                for key, vector in all_vectors.items()
                if key != self._key and normalize_basename(key) not in ignored
            }
            axis = options.samples or metadata.samples or self._infer_sample_axis(matrix, vectors)
            self._is_transposed = axis == "columns"
            matrix = transpose_lazily(matrix) if self._is_transposed else matrix
            self.n_rows, self.n_features = map(int, matrix.shape)
            if isinstance(matrix, SparseArray):
                self.n_stored = int(matrix.data.shape[0])
            self._select_ids_and_labels(vectors, options, metadata.id_key)
            aligned = {key: v for key, v in all_vectors.items() if v.shape[0] == self.n_rows}
            self._select_passthrough(list(aligned), options)
            self._select_status(aligned)
            label_key = options.label_column or ""
            if label_key in arrays.keys() - vectors.keys() and len(arrays[label_key].shape) == 2:
                shape = tuple(arrays[label_key].shape)
                raise make_multilabel_error(url, f"{label_key!r} has the shape {shape}")
            self._feature_indices: list[int] | None = None
            if metadata.feature_key and axis == metadata.samples:
                names = as_text(container.get(metadata.feature_key)[:]).to_pylist()
                dropped = set(options.ignore_columns).difference(fitted_features)
                self._select_features(names, metadata.feature_indices, dropped, keys)
            validate_n_features(self.n_features, url, self.is_sparse)
            self._plan_reads(matrix, container.is_sequential)
            self._vector_keys = self._id, self._label, self._status, *self._passthrough
            keys = [self._key, *filter(None, self._vector_keys)]
            self._references = {key: container.locate(key) for key in keys}
            urls = container.find_dependencies([*keys, *filter(None, [metadata.feature_key])])
            self.dependencies = {other: location.compute_fingerprint(other) for other in urls}

    def _select_features(
        self, names: list[str], indices: Sequence[int] | None, ignored: set[str], keys: list[str]
    ) -> None:
        """Keep the features `indices`, or all, whose entry in `names` is not in `ignored`.

        An ignored name that matches neither a feature nor one of the array `keys` gives a warning.
        """
        if len(names) != self.n_features:
            raise InputError(
                f"{self.url} has {len(names):,} feature names for the {self.n_features:,} "
                f"features of {self._key!r}; save it again"
            )
        # Gene symbols can differ only in case, so an exact match excludes the others.
        exact = ignored.intersection(names)
        if inexact := set(map(normalize_column_name, ignored - exact)):
            known = {*map(normalize_column_name, names), *map(normalize_basename, keys)}
            if unknown := sorted(n for n in ignored if normalize_column_name(n) not in known):
                warn_user(f"{self.url} has no column {format_truncated_list(unknown)} to ignore")
        # If `_key` is a data frame, a column that holds the ids or labels is no feature.
        prefix, role_keys = f"{self._key}/", filter(None, (self._id, self._label))
        exact |= {key.removeprefix(prefix) for key in role_keys if key.startswith(prefix)}
        indices = [
            i
            for i in indices or range(len(names))
            if names[i] not in exact and normalize_column_name(names[i]) not in inexact
        ]
        self._feature_indices = indices if len(indices) < len(names) else None
        self.n_features, self.feature_names = len(indices), tuple(names[i] for i in indices)

    def _infer_sample_axis(self, matrix: LazyArray, vectors: ArraysByKey) -> str:
        """Return "rows", unless ids or labels in `vectors` match only the columns of `matrix`."""
        n_rows, n_columns = matrix.shape
        lengths = {
            vector.shape[0]
            for key, vector in vectors.items()
            if is_id_like(get_basename(key)) or is_label_like(get_basename(key))
        }
        if n_rows in lengths:
            return "rows"
        if self._format == ".mat" and n_columns in lengths:
            return "columns"
        if n_columns in lengths:
            raise InputError(
                f"the ids or labels in {self.url} are as many as the columns of {self._key!r}; "
                "pass --samples columns or --samples rows"
            )
        # Single-cell tools write Matrix Market files with a column per cell.
        if self._format == ".mtx" or (self._format == ".mat" and n_rows < n_columns):
            warn_user(
                f"{self.url} is read as {n_rows:,} samples of {n_columns:,} features; "
                "pass --samples columns if it is transposed"
            )
        return "rows"

    def _select_ids_and_labels(
        self, vectors: ArraysByKey, options: ReadOptions, default_id_key: str | None
    ) -> None:
        """Find the keys of the ids and labels among `vectors`, preferring those of `n_rows`."""
        aligned_keys = [key for key in vectors if vectors[key].shape[0] == self.n_rows]

        def find_key(requested: str | None, defaults: tuple[str, ...]) -> str | None:
            for keys in (aligned_keys, list(vectors)):
                names = [key if key == requested else get_basename(key) for key in keys]
                if (index := find_column(names, requested, defaults, self.url)) is None:
                    continue
                if (key := keys[index]) in aligned_keys:
                    return key
                # A vector `labels` of another length may list the class names.
                if normalize_column_name(names[index]) not in LABEL_NAMES:
                    raise InputError(
                        f"{key!r} in {self.url} has {vectors[key].shape[0]:,} values for "
                        f"{self.n_rows:,} samples; check --key, or pass --ignore-columns"
                    )
            return None

        self._id = find_key(options.id_column, () if default_id_key else ID_NAMES)
        if self._id is None and default_id_key in aligned_keys:
            self._id = default_id_key
        self._label = find_key(options.label_column, () if options.label_column else LABEL_NAMES)
        self.has_ids, self.has_labels = self._id is not None, self._label is not None
        self._is_minus_one_unlabelled = False
        if self._label and options.unlabelled is None and vectors[self._label].dtype.kind in "if":
            self._is_minus_one_unlabelled = is_minus_one_unlabelled(vectors[self._label][:])

    def _select_passthrough(self, keys: list[str], options: ReadOptions) -> None:
        """Find the entries of `options.show` among `keys`, by full key or by basename."""
        names = [key if key in options.show else get_basename(key) for key in keys]
        indices = find_passthrough_columns(names, options, self.url)
        self._passthrough = [keys[i] for i in indices]
        self.passthrough_columns = tuple(names[i] for i in indices)

    def _select_status(self, vectors: ArraysByKey) -> None:
        """Find the status in the labels' group among `vectors`, and warn of inferred labels."""
        self._status = None
        if self._label is None:
            return
        keys = [key for key in vectors if key.rpartition("/")[0] == self._label.rpartition("/")[0]]
        index = find_status_column(list(map(get_basename, keys)), get_basename(self._label))
        if index is None:
            return
        labels, status = (as_text(vectors[key][:]) for key in (self._label, keys[index]))
        _, n_inferred = drop_inferred_labels(labels, status)
        warn_of_inferred_labels(n_inferred, self.url)
        if n_inferred:
            self._status, self.interpreted_columns = keys[index], (keys[index],)

    def _plan_reads(self, matrix: LazyArray, is_sequential: bool) -> None:
        """Set the rows per stored chunk of `matrix`, and the minimum rows per read."""
        chunk_rows = (getattr(matrix, "chunks", None) or (1,))[0]
        self._chunk_rows, self._min_read_rows = matrix.shape[0] if is_sequential else chunk_rows, 1
        if not (is_sequential or self.is_sparse):  # a smaller read would decode a chunk repeatedly
            max_rows = _MAX_READ_BYTES // (matrix.shape[1] * matrix.dtype.itemsize)
            self._min_read_rows = min(chunk_rows, max_rows)

    def _iter_seek_rows(self, batch_rows: int) -> Iterable[int]:
        return range(0, self.n_rows or 0, max(self._chunk_rows, batch_rows))

    def _iter_raw_batches(
        self, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[tuple[int, Batch]]:
        assert stop is not None
        # Align reads with stored chunks, unless those are so small that decoding twice is cheap.
        unit = self._min_read_rows if 4 * self._min_read_rows > batch_rows else 1
        bounds = {-(-row // unit) * unit for row in range(start + batch_rows, stop, batch_rows)}
        bounds = {start, stop} | {bound for bound in bounds if bound < stop}
        # A worker that lacks the source of a virtual dataset would read fill values.
        if missing := [url for url in self.dependencies if not location.list_files(url)]:
            raise InputError(f"cannot read {self.url}: its source {missing[0]} does not exist")
        with OPENERS[self._format](self.url) as container:
            arrays = {
                key: container.get(reference) if isinstance(reference, str) else reference
                for key, reference in self._references.items()
            }
            stored = arrays[self._key]
            matrix = transpose_lazily(stored) if self._is_transposed else stored
            if self._format == ".zarr" and not isinstance(stored, SparseArray | ColumnStack):
                matrix = UnwrittenRowMask(matrix, getattr(stored, "fill_value", None))
            vectors = [as_vector(arrays[key]) if key else None for key in self._vector_keys]
            for rows in starmap(slice, pairwise(sorted(bounds))):
                X = matrix.read_csr(rows) if isinstance(matrix, SparseArray) else matrix[rows]
                X = select_columns(X, self._feature_indices)
                X = X.astype(X.dtype.newbyteorder("="), copy=False)
                texts = (None if vector is None else as_text(vector[rows]) for vector in vectors)
                ids, labels, status, *passthrough = texts
                if status is not None:
                    labels, _ = drop_inferred_labels(labels, status)
                if self._is_minus_one_unlabelled:
                    labels = remove_minus_one(labels)
                yield rows.start, Batch(X, ids, labels, pack_passthrough(passthrough))


def is_minus_one_unlabelled(labels: Array) -> bool:
    """Return whether -1 means unlabelled, as in scikit-learn, rather than a class of -1 and 1."""
    return labels.dtype.kind in "if" and bool(np.any((labels < 1) & (labels != -1) | (labels > 1)))


def remove_minus_one(labels: pa.Array) -> pa.Array:
    """Return `labels` with "" for "-1"."""
    return pc.replace_substring_regex(labels, "^-1$", "")
