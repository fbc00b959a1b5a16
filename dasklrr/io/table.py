"""Streaming, atomic writers of CSV, Parquet and .xlsx tables."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import escape_formulas, to_string_array
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.output_file import Output
from dasklrr.io.overwriting import compute_checksum
from dasklrr.io.passthrough import CONTROL_PATTERN
from dasklrr.io.readers.base import import_extra

_INVALID_XML = re.compile(rf"{CONTROL_PATTERN}|[\ufffe\uffff]")
# In an .xlsx file, in characters.
_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 16, 80


class CsvLines(NamedTuple):
    """Rows that are already formatted as CSV, without the header."""

    schema: pa.Schema
    text: pa.Buffer


type TableChunk = pa.RecordBatch | pa.Table | CsvLines


def validate_output(
    out: Location,
    inputs: Iterable[Location | None] = (),
    suffixes: Sequence[str] = (".csv", ".parquet"),
    options: ReadOptions | None = None,
) -> Output:
    """Validate a job's output location. Call it before any long computation.

    Parameters
    ----------
    out : str or path-like
        The path or URL to write.
    inputs : iterable of str, path-like or None
        The job's inputs. The output must not overlap them, and is at least as private.
    suffixes : sequence of str
        The permitted suffixes of `out`, in lower case.
    options : ReadOptions, optional
        The options with which the job reads label files.

    Returns
    -------
    Output
        The resolved location, with its overwrite guard.

    Raises
    ------
    InputError
        If `out` has another suffix, is not writable, overlaps an input, or may contain edits.
    """
    url = location.resolve_location(out)
    if location.get_suffix(url) not in suffixes:
        raise InputError(f"the output {url} must end in {' or '.join(suffixes)}")
    return Output(url, inputs, options or ReadOptions())


def write_table(output: Output, chunks: Iterable[TableChunk]) -> None:
    """Write a table atomically: a failure leaves the existing file unchanged.

    In CSV a null is an empty cell, and text that a spreadsheet would evaluate as a formula gets a
    leading apostrophe, which the readers remove. An .xlsx table is built in memory.

    Parameters
    ----------
    output : Output
        From `validate_output`. Its suffix, .csv, .parquet or .xlsx, selects the format.
    chunks : iterable of RecordBatch, Table or CsvLines
        At least one chunk, all with the same schema. `CsvLines` is valid only for .csv.

    Raises
    ------
    InputError
        If the write fails, or the existing file may contain edits.
    """
    chunks = iter(chunks)
    first = next(chunks)
    with output.open_writer() as file:
        _WRITERS[location.get_suffix(output.url)](file, first.schema, chain([first], chunks))


def write_part(url: str, part: pa.Table) -> str:
    """Write `part` to `url` as Parquet, and return the file's checksum."""
    with location.open_atomic_writer(url) as file:
        _write_parquet(file, part.schema, [part])
        return compute_checksum(file)


def to_csv_lines(chunk: TableChunk) -> CsvLines:
    """Format `chunk` as CSV without a header. Tasks can do this in parallel before the write."""
    from pyarrow import csv

    if isinstance(chunk, CsvLines):
        return chunk
    columns, quoting, sink = [], "none", pa.BufferOutputStream()
    for column in chunk.columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.type in (pa.string(), pa.large_string()):
            column = escape_formulas(column)
            if pc.any(pc.match_substring_regex(column, '[,;"\t\r\n]')).as_py():
                quoting = "needed"  # Arrow then quotes every string, so only when one needs it
        columns.append(column)
    options = csv.WriteOptions(include_header=False, quoting_style=quoting, batch_size=1 << 14)
    csv.write_csv(pa.Table.from_arrays(columns, chunk.schema.names), sink, options)
    return CsvLines(chunk.schema, sink.getvalue())


def _write_csv(file: IO[bytes], schema: pa.Schema, chunks: Iterable[TableChunk]) -> None:
    header = pa.record_batch([to_string_array([name]) for name in schema.names], schema.names)
    for chunk in chain([header], chunks):
        file.write(to_csv_lines(chunk).text)


def _write_parquet(file: IO[bytes], schema: pa.Schema, chunks: Iterable[TableChunk]) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(file, schema) as writer:
        for chunk in chunks:
            writer.write(chunk)


def _write_xlsx(file: IO[bytes], schema: pa.Schema, chunks: Iterable[pa.RecordBatch]) -> None:
    """Write `chunks` with string and empty cells formatted as text, so that 007 stays 007."""
    workbook = import_extra("openpyxl", "excel", "an .xlsx file").Workbook()
    sheet = workbook.active
    rows = (row.values() for chunk in chunks for row in chunk.to_pylist())
    with location.translate_io_errors("the .xlsx file", "write"):
        for i, row in enumerate(chain([schema.names], rows), 1):
            for j, value in enumerate(row, 1):
                sanitized = _INVALID_XML.sub(" ", value) if isinstance(value, str) else value
                cell = sheet.cell(i, j, sanitized)
                if not isinstance(value, int | float):
                    cell.data_type, cell.number_format = "s", "@"
    for column in sheet.columns:
        width = max(_MIN_COLUMN_WIDTH, *(len(str(cell.value)) + 2 for cell in column))
        sheet.column_dimensions[column[0].column_letter].width = min(width, _MAX_COLUMN_WIDTH)
    sheet.freeze_panes = "A2"
    file.write(_serialize_workbook(workbook))


def _serialize_workbook(workbook: Any) -> bytes:
    """Return `workbook` as .xlsx, without the per-sheet temporary files of `Workbook.save`.

    On a full disk, openpyxl would leave those files behind and print errors from its finalizers.
    """
    from zipfile import ZIP_DEFLATED, ZipFile

    from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
    from openpyxl.worksheet._writer import WorksheetWriter
    from openpyxl.writer.excel import ExcelWriter

    class InMemoryWriter(ExcelWriter):
        def write_worksheet(self, ws: Any) -> None:
            writer: Any = WorksheetWriter(ws, io.BytesIO())
            writer.write()
            ws._drawing, ws._rels = SpreadsheetDrawing(), writer._rels
            archive.writestr(ws.path[1:], writer.read())
            self.manifest.append(ws)

    archive = ZipFile(content := io.BytesIO(), "w", ZIP_DEFLATED)
    InMemoryWriter(workbook, archive).save()
    return content.getvalue()


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".xlsx": _write_xlsx}
