"""Readers of ids and labels, as text, from a CSV, TSV, Parquet, Arrow, xlsx or .npy file."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.annotations import PICKED_AS, UNCERTAIN
from dasklrr.io.arrow import (
    as_text,
    format_truncated_list,
    from_numpy,
    is_empty,
    to_string_array,
    unescape_formulas,
)
from dasklrr.io.classes import make_multilabel_error, validate_single_label
from dasklrr.io.location import FileInfo, Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.arrays import NpyArray, as_vector
from dasklrr.io.readers.base import (
    compute_source_fingerprint,
    import_extra,
    normalize_column_name,
    warn_user,
)
from dasklrr.io.readers.columns import (
    ID_NAMES,
    LABEL_NAMES,
    find_column,
    is_id_like,
    is_label_like,
    is_role_name,
)
from dasklrr.io.readers.delimited import read_columns, read_layout
from dasklrr.io.readers.formats import COLUMNAR_FORMATS, open_input
from dasklrr.io.readers.inferred_labels import (
    STATUS_ADVICE,
    drop_inferred_labels,
    find_status_column,
    warn_of_inferred_labels,
)
from dasklrr.io.readers.layout import HEAD_LINES, find_first_row
from dasklrr.io.readers.matrix import is_minus_one_unlabelled, remove_minus_one

_NUMBERED_LABEL = re.compile(r"(label|class|tag)[ _.]?\d+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class LabelFile:
    """The contents of a label file. If `ids` is None, `labels` has one entry or "" per sample."""

    url: str
    ids: pa.Array | None
    labels: pa.Array
    options: ReadOptions
    fingerprint: str
    #: In a table of suggestions, the sampling strategy that selected each row.
    picked: pa.Array | None = None


class Table(NamedTuple):
    """A table's column `names`, and a function `read` from column indices to text columns."""

    names: Sequence[str]
    read: Callable[[list[int]], list[pa.Array]]
    index_names: Sequence[str] = ()
    #: A pandas `RangeIndex`, which gives the ids of a table without an id column.
    range_index: Sequence[int] | None = None


def read_labels(labels: Location, options: ReadOptions | None = None) -> LabelFile:
    """Read a label file. It does not depend on the data, so call it before any long computation.

    Parameters
    ----------
    labels : str or path-like
        A local path or URL.
    options : ReadOptions, optional
        The names of the id and label columns, and the marker of unlabelled rows.

    Returns
    -------
    LabelFile
        Labels that a status column marks as inferred are "".

    Raises
    ------
    InputError
        If the file is unreadable, its columns are ambiguous, or a row has several labels.
    """
    url, options = location.resolve_location(labels), options or ReadOptions()
    with open_input(url) as (files, file_format):
        fingerprint = compute_source_fingerprint(files, options)
        if file_format == ".npy":
            return LabelFile(url, None, _read_npy(url, options), options, fingerprint)
        return _read_table(open_table(url, options, files, file_format), options, url, fingerprint)


def open_table(url: str, options: ReadOptions, files: list[FileInfo], file_format: str) -> Table:
    """Read the header of the table `url`. `files` and `file_format` are from `find_format`."""
    if file_format == ".csv":
        return _open_text(url, options)
    if file_format in COLUMNAR_FORMATS:
        return _open_columnar(url, files, file_format)
    if file_format == ".xlsx":
        return _open_xlsx(url, options)
    raise InputError(
        f"{url} is not in a format for labels; save it as .csv, .parquet, .arrow, .xlsx or .npy"
    )


def _select_columns(table: Table, options: ReadOptions, url: str) -> tuple[int | None, int]:
    """Return the index of the id column of `table`, or None, and that of its label column."""
    names = table.names
    label = find_column(names, options.label_column, LABEL_NAMES, url)
    id_ = find_column(names, options.id_column, ID_NAMES, url)
    named = [i for i, name in enumerate(names) if i == 0 or name.strip()]
    if label is None:
        others = [i for i in named if i != id_]
        label_like = [i for i in others if is_label_like(names[i])]
        label = _get_only_index(others if id_ is not None and len(others) == 1 else label_like)
    if id_ is None and label is not None:
        others = [i for i in named if i != label]
        id_like = [i for i in others if is_id_like(names[i])]
        id_ = _get_only_index(id_like or others)
    numbered = [name for name in names if _NUMBERED_LABEL.fullmatch(name)]
    if label is None and len(numbered) > 1:
        raise make_multilabel_error(url, f"in the columns {format_truncated_list(numbered)}")
    if label is None or label == id_ or (id_ is None and len(named) > 1):
        raise InputError(
            f"{url} starts with {format_truncated_list(names)}, not the columns id and label; "
            f"add the header {'id,' * (len(names) > 1)}label or pass --id-column and --label-column"
        )
    for requested, index in ((options.id_column, id_), (options.label_column, label)):
        actual = None if index is None else names[index]
        if requested and actual is not None and find_column([actual], requested, (), url) is None:
            warn_user(f"{url} has no column {requested!r}, so {actual!r} is used")
    return id_, label


def _get_only_index(indices: list[int]) -> int | None:
    return indices[0] if len(indices) == 1 else None


def _read_table(table: Table, options: ReadOptions, url: str, fingerprint: str) -> LabelFile:
    """Read the ids, labels and sampling strategies of `table`, without inferred labels."""
    id_, label = _select_columns(table, options, url)
    keys = list(map(normalize_column_name, table.names))
    status = find_status_column(table.names, table.names[label])
    strategy = keys.index(PICKED_AS) if PICKED_AS in keys else None
    indices = list(dict.fromkeys(i for i in (id_, label, status, strategy) if i is not None))
    columns: dict[int | None, pa.Array] = dict(zip(indices, table.read(indices), strict=True))
    ids, labels, strategies = columns.get(id_), columns[label], columns.get(strategy)
    if status is not None:
        labels, n_inferred = drop_inferred_labels(labels, columns[status])
        if n_inferred and pc.all(is_empty(labels)).as_py():
            problem = f"{url} is a result table, and all its labels are inferred"
            raise InputError(f"{problem}; {STATUS_ADVICE}")
        warn_of_inferred_labels(n_inferred, url)
    if strategy is None and {"guess", "confidence", "runner_up"} <= set(keys):  # release 0.1.0
        strategies = to_string_array([UNCERTAIN] * len(labels))
    if id_ is None and table.range_index:
        ids = from_numpy(np.array(table.range_index)).cast(pa.string())
    return LabelFile(url, ids, labels, options, fingerprint, strategies)


def _open_text(url: str, options: ReadOptions) -> Table:
    layout, _ = read_layout(url, replace(options, header=True))

    def read_text(indices: list[int]) -> list[pa.Array]:
        blocks = list(read_columns(url, layout, dict.fromkeys(indices, pa.string())))
        return [unescape_formulas(_concatenate_text(b[str(i)] for b in blocks)) for i in indices]

    return Table(layout.names, read_text)


def _open_columnar(url: str, files: list[FileInfo], file_format: str) -> Table:
    from dasklrr.io.readers.dataset import Dataset

    table = Dataset(url, files, file_format)

    def read_text(indices: list[int]) -> list[pa.Array]:
        names = [table.names[i] for i in indices]
        for name in names:
            validate_single_label(table.types[name], name, url)
        blocks = [records for _, records in table.iter_record_batches(names)]
        return [_concatenate_text(block[name] for block in blocks) for name in names]

    return Table(table.names, read_text, table.index_names, table.range_index)


def _concatenate_text(blocks: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays([to_string_array([]), *map(as_text, blocks)])


def _open_xlsx(url: str, options: ReadOptions) -> Table:
    """Load the first sheet of `url` that has an id or label column, or else its first sheet."""
    openpyxl = import_extra("openpyxl", "excel", url)
    with location.open_file(url) as file, warnings.catch_warnings(action="ignore"):
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers record incorrect dimensions
        candidates = (
            sheet
            for sheet in sheets
            for row in sheet.iter_rows(max_row=HEAD_LINES, values_only=True)
            if any(is_role_name(str(value), options) for value in row)
        )
        rows = [list(map(_format_cell, row)) for row in next(candidates, sheets[0]).iter_rows()]
    nonempty = [i for i, row in enumerate(rows) if any(row)][:HEAD_LINES]
    if not nonempty:
        raise InputError(f"{url} is empty")
    margin = min(next(j for j, cell in enumerate(rows[i]) if cell) for i in nonempty)
    rows = [row[margin:] for row in rows]
    width = max(sum(map(bool, rows[i])) for i in nonempty)
    header_index = nonempty[find_first_row([rows[i] for i in nonempty], width, options)]
    header, *data_rows = rows[header_index:]

    def read_text(indices: list[int]) -> list[pa.Array]:
        columns = ([row[j] if j < len(row) else "" for row in data_rows] for j in indices)
        return [as_text(to_string_array(column)) for column in columns]

    return Table(header, read_text)


def _format_cell(cell: Any) -> str:
    """Return the text of `cell`, with the zero padding of its format: 7 in 000 is 007."""
    if isinstance(cell.value, bool) or not isinstance(cell.value, int | float) or cell.value % 1:
        return "" if cell.value is None else str(cell.value).strip()
    number_format = cell.number_format
    return str(int(cell.value)).zfill(0 if number_format.strip("0") else len(number_format))


def _read_npy(url: str, options: ReadOptions) -> pa.Array:
    with location.open_file(url) as file:
        array = NpyArray.from_file(file)
        if (vector := as_vector(array)) is None:
            if len(array.shape) == 2:
                raise make_multilabel_error(url, f"it has the shape {array.shape}")
            raise InputError(
                f"{url} has the shape {array.shape}; it needs one label for each sample, "
                "with -1, NaN or an empty string for the unlabelled"
            )
        values = vector[:].ravel()
    has_marker = options.unlabelled is None and is_minus_one_unlabelled(values)
    return remove_minus_one(as_text(values)) if has_marker else as_text(values)
