"""Features from CSV and TSV files."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.errors import InputError
from dasklrr.io.arrow import (
    as_text,
    from_numpy,
    is_empty,
    to_numpy,
    to_string_array,
    unescape_formulas,
)
from dasklrr.io.options import ReadOptions
from dasklrr.io.passthrough import pack_passthrough
from dasklrr.io.readers.base import Batch, Source, validate_n_features, warn_user
from dasklrr.io.readers.columns import (
    as_matrix,
    assign_roles,
    check_not_row_numbers,
    find_passthrough_columns,
    make_non_numeric_error,
    warn_of_unused_columns,
)
from dasklrr.io.readers.delimited import read_columns, read_layout
from dasklrr.io.readers.inferred_labels import (
    drop_inferred_labels,
    find_status_column,
    warn_of_inferred_labels,
)
from dasklrr.io.readers.layout import detect_decimal_mark, is_number
from dasklrr.io.readers.vectors import VectorColumn, is_vector_text

_TOTAL_ROW_ID = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class TextSource(Source):
    """A text table with a column per feature, or one vector column. It is read sequentially."""

    def __init__(self, url: str, options: ReadOptions) -> None:
        self.url = url
        self._layout, head_rows = read_layout(url, options)
        names = list(self._layout.names)
        heads = list(zip(*head_rows, strict=True)) or [() for _ in names]
        # A delimiter at the end of each row leaves an empty, unnamed column.
        has_header = self._layout.has_header
        while len(names) > 1 and not any(heads[len(names) - 1]) and not (has_header and names[-1]):
            names.pop()
        vector_names = [name for i, name in enumerate(names) if _has_vectors(heads[i])]
        roles = assign_roles(names, options, url, vector_names=vector_names)
        self._id, self._label = roles.id, roles.label
        self.n_features = len(roles.features)
        validate_n_features(self.n_features, url)
        self.has_ids, self.has_labels = roles.id is not None, roles.label is not None
        if self.has_ids and roles.id == roles.label:
            raise InputError(f"one column of {url} cannot be both the ids and the labels")
        self._types = {
            i: pa.string() if roles.is_vector else self._infer_dtype(names[i], heads[i])
            for i in roles.features
        }
        self._passthrough = find_passthrough_columns(names, options, url)
        self.passthrough_columns = tuple(names[i] for i in self._passthrough)
        status = None if roles.label is None else find_status_column(names, names[roles.label])
        self._status = None if status in roles.features else status
        self.interpreted_columns = () if self._status is None else (names[self._status],)
        optional = roles.id, roles.label, self._status
        self._text_indices = [i for i in (*optional, *self._passthrough) if i is not None]
        self._types |= dict.fromkeys(self._text_indices, pa.string())
        self._types |= dict.fromkeys(range(len(names), len(heads)), pa.null())
        self._vector, self._decimal = None, "."
        if roles.is_vector:
            (i,) = roles.features
            self._vector = VectorColumn(names[i], url, to_string_array(filter(None, heads[i])))
            self.n_features = self._vector.n_features
            validate_n_features(self.n_features, url)
            unused = [j for j in roles.beside if any(map(is_number, heads[j]))]
            head_readers = {names[j]: list(heads[j]).copy for j in unused}
            warn_of_unused_columns(names[i], self.n_features, head_readers, self.has_ids, url)
            return
        if has_header:
            self.feature_names = tuple(names[i] for i in roles.features)
        cells = [cell for i in roles.features for cell in heads[i]]
        self._decimal = options.decimal or detect_decimal_mark(cells, url)
        if len(head_rows) >= 10 and self.n_features > 1:
            self._check_integer_columns({i: heads[i] for i in roles.features})

    def _infer_dtype(self, name: str, head: Sequence[str]) -> pa.DataType:
        """Return float64 or bool for the feature `name`, whose first cells are `head`."""
        cells = [cell for cell in head if cell]
        if not cells or any(map(is_number, cells)):
            return pa.float64()
        if all(cell.lower() in ("true", "false") for cell in cells):
            return pa.bool_()
        if re.fullmatch(r"[\d\s.,+-]+", cells[0]) and len(cells) < 3:
            return pa.float64()  # a malformed number, which the parser reports with its line
        if is_vector_text(f"{cells[0]},"):
            raise InputError(f"the vectors in {self.url} are split at commas; put each in quotes")
        raise make_non_numeric_error(name, f"text such as {cells[0][:40]!r}", self.url)

    def _check_integer_columns(self, heads: dict[int, Sequence[str]]) -> None:
        """Detect ids or labels among the features from `heads`, the first cells of each."""
        indices = [i for i in heads if all(cell.lstrip("-").isdecimal() for cell in heads[i])]
        first, *_, last = heads
        if first in indices and not self.has_ids:
            check_not_row_numbers(self._layout.names[first], [*map(int, heads[first])], self.url)
        if indices in ([first], [last]) and not self._layout.has_header:
            warn_user(
                f"only column {indices[0] + 1} of {self.url} holds integers, and it is used as a "
                f"feature; if it is not one, pass --id-column or --label-column {indices[0] + 1}"
            )

    def _iter_raw_batches(
        self, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[tuple[int, Batch]]:
        n_rows, n_inferred, last_id = 0, 0, ""
        for block in read_columns(self.url, self._layout, self._types, self._decimal):
            if not len(block := _drop_empty_rows(block)):
                continue
            text = {i: unescape_formulas(as_text(block[str(i)])) for i in self._text_indices}
            ids, labels = (None if i is None else text[i] for i in (self._id, self._label))
            if self._status is not None:
                labels, n_dropped = drop_inferred_labels(labels, text[self._status])
                n_inferred += n_dropped
            if self._vector:
                X = self._vector.to_matrix(block.column(0), n_rows)
            else:
                X = as_matrix(block.select(range(self.n_features)))
            passthrough = pack_passthrough([text[i] for i in self._passthrough])
            yield n_rows, Batch(X, ids, labels, passthrough)
            n_rows += len(block)
            last_id = "" if ids is None else ids[-1].as_py()
        if not n_rows:
            raise InputError(f"{self.url} has no rows of data")
        warn_of_inferred_labels(n_inferred, self.url)
        if _TOTAL_ROW_ID.fullmatch(last_id):
            raise InputError(f"the last row of {self.url} is {last_id!r}, not a sample; remove it")


def _has_vectors(head: Sequence[str]) -> bool:
    """Return whether the first and at least half of the non-empty cells in `head` are vectors."""
    is_vector = [is_vector_text(cell) for cell in head if cell]
    return 2 * sum(is_vector) >= len(is_vector) > 0 and is_vector[0]


def _drop_empty_rows(block: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the rows of `block` that have only delimiters, as spreadsheets save an empty row."""
    first = block.column(0)
    if not (pc.any(is_empty(first)).as_py() if first.type == pa.string() else first.null_count):
        return block
    is_empty_row = np.ones(len(block), bool)
    for column in block.columns:
        is_text = column.type == pa.string()
        is_empty_row &= to_numpy(is_empty(as_text(column)) if is_text else pc.is_null(column))
    return block.filter(from_numpy(~is_empty_row))
