"""Detection of the delimiter, header and decimal mark of a text table from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

from dasklrr.errors import InputError
from dasklrr.io.arrow import NUMBER_PATTERN
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.base import validate_n_features
from dasklrr.io.readers.columns import is_role_name
from dasklrr.io.readers.vectors import is_vector_text

HEAD_LINES = 64
_NUMERIC = re.compile(
    NUMBER_PATTERN.replace(r"\.", "[.,]") + "|[+-]?(nan|inf|infinity)", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Layout:
    """The delimiter, column names and data offset of a text file."""

    delimiter: str
    #: Column names; "1", "2"... if the file has no header.
    names: tuple[str, ...]
    has_header: bool
    #: Bytes before the first row of data.
    offset: int


class _Row(NamedTuple):
    """A parsed row, with the number of lines above it and its last line number."""

    cells: list[str]
    lines_above: int
    last_line: int


def detect_layout(head: bytes, options: ReadOptions, url: str) -> tuple[Layout, list[list[str]]]:
    """Return the layout of `url` from its first bytes `head`, and the data rows in `head`."""
    # A vector as text is one cell, which may span many lines.
    csv.field_size_limit(max(csv.field_size_limit(), len(head)))
    lines = list(io.StringIO(head.decode(), newline=""))
    delimiter, width, rows = _detect_delimiter(lines)
    if not rows:
        raise InputError(f"{url} is empty")
    validate_n_features(max(width - 2, 1), url)
    first_index = find_first_row([row.cells for row in rows], width, options)
    first_row = rows[first_index]
    data_rows = [row.cells for row in rows[first_index + 1 :] if len(row.cells) == width]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first_row.cells, data_rows, options, url)
    if has_header:
        names, lines_above = _get_column_names(first_row.cells, data_rows), first_row.last_line
    else:
        names = [str(i + 1) for i in range(len(first_row.cells))]
        data_rows, lines_above = [first_row.cells, *data_rows], first_row.lines_above
    offset = len("".join(lines[:lines_above]).encode())
    layout = Layout(delimiter, tuple(names), has_header, offset)
    return layout, [row for row in data_rows if len(row) == len(names)]


def find_first_row(rows: Sequence[Sequence[str]], width: int, options: ReadOptions) -> int:
    """Return the index in `rows` where a table of `width` columns starts, below any title."""
    first_index = None
    for index, row in enumerate(rows):
        cells = [cell for cell in row if cell]
        n_numbers = sum(map(is_number, cells))
        has_role_name = any(is_role_name(cell, options) for cell in cells if not is_number(cell))
        if len(row) >= width - 1 and has_role_name:
            return index
        has_table_width = len(row) == width or len(row) > max(width - 2, 1)
        is_data = n_numbers == len(cells) and (len(row) > 1 or width == 1)
        if first_index is None and (is_data or (has_table_width and 2 * len(cells) > width)):
            first_index = index
        is_mostly_numeric = 2 * n_numbers > len(cells)
        if first_index is not None and (is_mostly_numeric or any(map(is_vector_text, cells))):
            break  # no header follows a data row
    return first_index or 0


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal mark."""
    return _NUMERIC.fullmatch(cell) is not None


def detect_decimal_mark(cells: Sequence[str], url: str) -> str:
    """Return the decimal mark of `cells`; raise `InputError` if all are ambiguous, like 1,234."""
    with_comma = [cell for cell in cells if "," in cell and is_number(cell)]
    if not all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        return ","
    if with_comma and not any("." in cell for cell in cells):
        raise InputError(
            f"the comma of {with_comma[0]!r} in {url} may mark decimals or thousands; "
            "pass --decimal , or save the file without thousands separators"
        )
    return "."


def _detect_delimiter(lines: list[str]) -> tuple[str, int, list[_Row]]:
    """Return the delimiter that gives most `lines` one width, that width, and non-empty rows."""
    lines = [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else []
    if lines and re.fullmatch(r"sep=.\s*", lines[0]):  # Excel's hint
        lines[0] = "\n"
    best = (0, ",", 1, _parse_rows(lines, ","))
    for delimiter in "\t;,| ":
        if delimiter == " " and 2 * best[0] > len(best[3]):
            break  # space is the fallback delimiter, because cells often contain it
        rows = _parse_rows(lines, delimiter) if any(delimiter in line for line in lines) else []
        widths = Counter(len(row.cells) for row in rows)
        count, width = max(((n, w) for w, n in widths.items() if w > 1), default=(0, 1))
        if delimiter == " " and not (rows and 2 * sum(map(is_number, rows[-1].cells)) > width):
            break
        if count > best[0] and not (widths[1] and len(rows[-1].cells) == 1 and count <= widths[1]):
            best = (count, delimiter, width, rows)
    return best[1:]


def _parse_rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Return the non-empty rows among the first `HEAD_LINES`, or [] if `delimiter` fails."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, lines_above = [], 0
    try:
        for cells in islice(reader, HEAD_LINES):
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(_Row(cells, lines_above, reader.line_num))
            lines_above = reader.line_num
    except csv.Error:  # this is not the delimiter
        return []
    return rows


def _is_header(row: list[str], data_rows: list[list[str]], options: ReadOptions, url: str) -> bool:
    """Return whether `row` holds names. A data row may have a text id or a malformed number."""
    texts = [cell for cell in row if cell and not is_number(cell)]
    numbers = [cell for cell in row if is_number(cell)]
    if any(map(is_vector_text, texts)) and any(map(is_vector_text, chain(*data_rows[:1]))):
        return False
    if not numbers or any(is_role_name(cell, options) for cell in texts):
        return True
    if not all(cell.isdecimal() for cell in numbers):
        return False
    values = [int(cell) for cell in numbers]
    has_fractions = any(is_number(c) and not c.lstrip("-").isdecimal() for c in chain(*data_rows))
    if values == list(range(len(values))) and (len(values) > 3 or has_fractions or not row[0]):
        return True  # how pandas names the columns of an array
    if has_fractions and len(values) > 3 and all(a < b for a, b in pairwise(values)):
        raise InputError(
            f"the first row of {url} may be column names or data; pass --header or --no-header"
        )
    return len(texts) > len(numbers)


def _get_column_names(header: list[str], data_rows: list[list[str]]) -> list[str]:
    """Return the names in `header`, padded or trimmed to the width of `data_rows`."""
    names = [header[0].removeprefix("# "), *header[1:]]  # numpy.savetxt comments its header out
    width = len(data_rows[0]) if data_rows else len(names)
    if len(names) == width - 1:  # a trailing delimiter, or R's unnamed column of row names
        return ["", *names] if any(row[-1] for row in data_rows) else [*names, ""]
    return names if any(names[width:]) else names[:width]
