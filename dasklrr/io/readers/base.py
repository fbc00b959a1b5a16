"""The `Source` interface of all feature readers, and operations on its batches."""

import copy
import hashlib
import importlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dasklrr.blocks import compute_block_rows
from dasklrr.blocks.reductions import stack_blocks
from dasklrr.blocks.sparse import cast_bool_to_uint8, compute_sparse_block_rows, is_sparse, to_dense
from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.location import (
    FileInfo,
    compute_fingerprint,
    require_unchanged,
    translate_io_errors,
)
from dasklrr.io.options import ReadOptions

MAX_FEATURES = 100_000
MAX_SPARSE_FEATURES = 5_000_000
TEXT_SAMPLE_ROWS = 64


class Batch(NamedTuple):
    """Consecutive rows. `ids` and `labels` are Arrow strings without nulls; "" is unlabelled."""

    #: Shape (n_rows, n_features): a NumPy array or, with `sparse=True`, possibly a CSR matrix.
    X: Any
    ids: pa.Array | None = None
    labels: pa.Array | None = None
    #: The source's `passthrough_columns`, packed by `pack_passthrough`.
    passthrough: pa.StructArray | None = None

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    def slice_rows(self, start: int, stop: int | None = None) -> Batch:
        """Return a view of the rows from `start` to `stop`."""
        texts = (None if text is None else text[start:stop] for text in self[1:])
        return Batch(self.X[start:stop], *texts)


class Source(ABC):
    """A reader of feature vectors. It holds no open file and no data, so tasks can pickle it."""

    url: str
    n_features: int
    feature_names: tuple[str, ...] | None = None
    #: None for text, whose length is known only once it has been read.
    n_rows: int | None = None
    #: The approximate number of stored entries of a sparse file; None if the file is dense.
    n_stored: int | None = None
    has_ids = False
    has_labels = False
    #: The columns of `ReadOptions.show` that the file has, in the file's spelling.
    passthrough_columns: tuple[str, ...] = ()
    #: The estimated bytes of passthrough text per row.
    text_bytes = 0
    #: Changes whenever a file or an option does.
    fingerprint = ""
    #: Columns that are not read as stored: partitions, `ClassLabel` codes and a result's status.
    #: They are part of `fingerprint`, so a copy that was ingested without these rules is replaced.
    interpreted_columns: tuple[str, ...] = ()
    #: The fingerprint of the files alone, when they were opened.
    version = ""
    #: The fingerprint of each file outside `url` that holds some of the data.
    dependencies: Mapping[str, str] = MappingProxyType({})
    #: False if partitioning has regrouped the rows, so that a row number identifies no sample.
    preserves_row_order = True
    #: Whether such rows have no id column, and are identified as PART#ROW.
    has_part_ids = False
    #: The permutation of the features that `align_features` has set.
    _feature_order: list[int] | None = None

    @property
    def is_sparse(self) -> bool:
        return self.n_stored is not None

    def compute_block_rows(self) -> int:
        """Return the number of rows per block."""
        if self.n_rows and self.n_stored is not None:
            block_rows = compute_sparse_block_rows(self.n_rows, self.n_features, self.n_stored)
            return self.limit_rows(block_rows)
        return self.limit_rows(compute_block_rows(self.n_rows, self.n_features))

    def limit_rows(self, n_rows: int) -> int:
        """Cap `n_rows` so that a block's passthrough text fits the size of a feature block."""
        return min(n_rows, compute_block_rows(None, self.text_bytes // 4))

    def measure_text_bytes(self) -> int:
        """Return the mean bytes of passthrough text in the first `TEXT_SAMPLE_ROWS` rows."""
        batch = self.read(0, min(self.n_rows or TEXT_SAMPLE_ROWS, TEXT_SAMPLE_ROWS))
        return batch.passthrough.nbytes // batch.n_rows if batch.passthrough else 0

    def plan_read_ranges(self, batch_rows: int) -> list[tuple[int, int | None]]:
        """Split the rows into (start, stop) ranges that tasks can read independently and cheaply.

        Each start is a multiple of `batch_rows`, so each batch of `iter_batches` is one complete
        chunk. A format without random access has a single range.
        """
        aligned_starts = {
            -(-start // batch_rows) * batch_rows for start in self._iter_seek_rows(batch_rows)
        }
        starts = sorted({0} | {start for start in aligned_starts if start < (self.n_rows or 0)})
        return list(zip(starts, [*starts[1:], self.n_rows], strict=True))

    def iter_batches(
        self, batch_rows: int, start: int = 0, stop: int | None = None, *, sparse: bool = False
    ) -> Iterator[Batch]:
        """Stream a range of rows.

        Parameters
        ----------
        batch_rows : int
            Rows per batch. Only the last batch can be shorter.
        start, stop : int
            The range; by default all rows, with an error if a file changes meanwhile. For the
            same check on other ranges, read them within `require_unchanged`.
        sparse : bool
            Whether the rows of a sparse file stay CSR.

        Yields
        ------
        Batch
            A dense `X` is C-contiguous, possibly read-only, with NaN for empty cells. It has the
            file's dtype, except float64 for text and uint8 for bool.
        """
        is_full_read = start == 0 and stop is None
        if self.n_rows is not None:
            stop = self.n_rows if stop is None else min(stop, self.n_rows)
        with (
            self.require_unchanged() if is_full_read else nullcontext(),
            translate_io_errors(self.url),
        ):
            batches = _clip_batches(self._iter_raw_batches(batch_rows, start, stop), start, stop)
            for batch in rechunk_batches(batches, batch_rows):
                X = batch.X if sparse else to_dense(batch.X)
                X = select_columns(cast_bool_to_uint8(X), self._feature_order)
                yield batch._replace(X=X)

    @contextmanager
    def require_unchanged(self) -> Iterator[None]:
        """Raise `InputError` on exit if a file has changed since `open_features` opened it."""
        with ExitStack() as contexts:
            for url, version in {self.url: self.version, **self.dependencies}.items():
                contexts.enter_context(require_unchanged(url, version))
            yield

    def read(self, start: int, stop: int) -> Batch:
        """Return the non-empty range `start` to `stop`. `plan_read_ranges` lists cheap ranges."""
        (batch,) = self.iter_batches(stop - start, start, stop)
        return batch

    def align_features(self, n_features: int, names: Sequence[str] | None) -> Self:
        """Return a copy that reads the `n_features` fitted features in the order of `names`.

        Features are matched by name if the model and the file have names, and otherwise by index.
        Raises `InputError` if they differ.
        """
        source = copy.copy(self)
        if names is not None and self.feature_names is not None:
            source._feature_order = match_names(self.feature_names, names, self.url)
            source.feature_names = tuple(names)
        if self.n_features != n_features:
            raise InputError(
                f"{self.url} has {self.n_features:,} features but the run was fitted on "
                f"{n_features:,}; pass data with the same features"
            )
        return source

    def _iter_seek_rows(self, batch_rows: int) -> Iterable[int]:
        """Return the row indices from which reading needs no decoding of earlier rows."""
        return ()

    @abstractmethod
    def _iter_raw_batches(
        self, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[tuple[int, Batch]]:
        """Yield consecutive (first row index, batch) of any size that cover `start` to `stop`."""


def select_columns(X: Any, indices: Sequence[int] | None) -> Any:
    """Return the columns `indices` of the dense or CSR matrix `X`, or all if `indices` is None."""
    if indices is None:
        return X
    return X[:, indices] if is_sparse(X) else X.take(indices, 1)


def validate_n_features(n_features: int, url: str, sparse: bool = False) -> None:
    """Raise unless `n_features` is between 1 and the limit for a dense or `sparse` file."""
    if n_features == 0:
        raise InputError(f"{url} has no feature columns; features are columns of numbers")
    if n_features > (max_features := MAX_SPARSE_FEATURES if sparse else MAX_FEATURES):
        raise LimitError(
            f"{url} has {n_features:,} features and the limit is {max_features:,}; "
            "reduce them, or pass --samples columns if an array's samples are its columns"
        )


def import_extra(module: str, extra: str, url: str) -> ModuleType:
    """Import `module` to read `url`, or raise `InputError` naming the pip `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{url} needs {module}; run: pip install "dasklrr[{extra}]"') from None


def normalize_column_name(name: str) -> str:
    """Return `name` stripped and case-folded."""
    return name.strip().casefold()


def match_names(
    actual: Sequence[str], expected: Sequence[str], url: str, advice: str = "pass --ignore-columns"
) -> list[int] | None:
    """Return the index in `actual` of each name in `expected`, or None if the order is the same.

    Raises `InputError` if the names differ. Its message calls the data `url`, and ends in `advice`
    if a column must be dropped.
    """
    # Exact matching keeps apart names that differ only in case, as gene symbols can.
    is_exact = set(actual) >= set(expected) or set(actual) <= set(expected)
    normalize = str if is_exact else normalize_column_name
    actual_keys, expected_keys = list(map(normalize, actual)), list(map(normalize, expected))
    if actual_keys == expected_keys:
        return None
    indices, fitted_keys = {key: i for i, key in enumerate(actual_keys)}, set(expected_keys)
    if missing := [name for name in expected if normalize(name) not in indices]:
        names = format_truncated_list(missing)
        raise InputError(f"{url} lacks {names}, which the run was fitted on")
    if extra := [name for name in actual if normalize(name) not in fitted_keys]:
        names = format_truncated_list(extra)
        raise InputError(f"the run was not fitted on {names} of {url}; {advice}")
    if len(indices) < max(len(actual), len(expected)):
        raise InputError(f"{url} has repeated column names in a new order; use the run's order")
    return [indices[key] for key in expected_keys]


def _clip_batches(
    batches: Iterable[tuple[int, Batch]], start: int, stop: int | None
) -> Iterator[Batch]:
    """Yield the rows from `start` to `stop` of `batches`, pairs of (first row index, batch)."""
    for first_row, batch in batches:
        local_stop = None if stop is None else stop - first_row
        yield batch.slice_rows(max(start - first_row, 0), local_stop)
        if stop is not None and first_row + batch.n_rows >= stop:
            return


def rechunk_batches(batches: Iterable[Batch], batch_rows: int) -> Iterator[Batch]:
    """Split and concatenate `batches` to `batch_rows` rows each; only the last can be shorter."""
    pending: list[Batch] = []
    n_pending = 0
    for batch in batches:
        while batch.n_rows:
            pending.append(batch.slice_rows(0, batch_rows - n_pending))
            batch = batch.slice_rows(pending[-1].n_rows)
            n_pending += pending[-1].n_rows
            if n_pending == batch_rows:
                n_pending = 0
                yield _drain_batches(pending)
    if pending:
        yield _drain_batches(pending)


def _drain_batches(pending: list[Batch]) -> Batch:
    """Concatenate the batches in `pending`, and clear the list to free them."""
    if len(pending) == 1 and (is_sparse(pending[0].X) or pending[0].X.flags.c_contiguous):
        return pending.pop()
    X, *texts = zip(*pending, strict=True)
    pending.clear()
    text_columns = (None if text[0] is None else pa.concat_arrays(text) for text in texts)
    if is_sparse(X[0]):
        return Batch(stack_blocks(X), *text_columns)
    joined = np.empty((sum(map(len, X)), X[0].shape[1]), np.result_type(*{x.dtype for x in X}))
    return Batch(np.concatenate(X, out=joined), *text_columns)


def compute_source_fingerprint(
    files: list[FileInfo], options: ReadOptions, extra: Iterable[str] = ()
) -> str:
    """Return the SHA-256 digest of what determines the data: `files`, `options` and `extra`."""
    parts = compute_fingerprint(files), ascii(options), *map(ascii, extra)
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def warn_user(message: str) -> None:
    """Issue `message` as a `DasklrrWarning`."""
    warnings.warn(message, DasklrrWarning, stacklevel=3)
