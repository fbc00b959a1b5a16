"""Streaming of a delimited text file through Arrow's parser, in blocks of complete lines.

Splitting the blocks here bounds memory and line length, allows parallel parsing, and lets an error
name its line.
"""

import csv
import io
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from dasklrr.errors import InputError, LimitError
from dasklrr.io import location
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.layout import HEAD_LINES, Layout, detect_layout, is_number

MAX_LINE_BYTES = 4 << 20
BLOCK_BYTES = 2 << 20
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def read_layout(url: str, options: ReadOptions) -> tuple[Layout, list[list[str]]]:
    """Return the layout of the text file `url` and its first data rows."""
    head = b""
    with closing(_iter_blocks(url, 0, 1 << 18)) as blocks:
        for block in blocks:
            head += block
            n_lines = head.count(_detect_line_ending(head))
            if n_lines >= HEAD_LINES or len(head) > 2 * MAX_LINE_BYTES:
                break
    try:
        return detect_layout(head, options, url)
    except UnicodeDecodeError as error:
        raise _make_encoding_error(url, error, 0) from None


def read_columns(
    url: str, layout: Layout, types: dict[int, pa.DataType], decimal: str = "."
) -> Iterator[pa.RecordBatch]:
    """Yield record batches of `url`. `types` maps column indices to dtypes, in the output order.

    `decimal` is the decimal mark, and an empty number is null. Empty lines are dropped, except in a
    file of one text column, where they are empty cells.
    """
    parser = _BlockParser(url, layout, types, decimal)
    # Each block has a fixed cost per column, so wide files use larger blocks.
    block_bytes = min(max(BLOCK_BYTES, len(layout.names) << 12), 16 * BLOCK_BYTES)
    n_threads = min(pa.cpu_count(), 4)
    pending: deque[Future[list[pa.RecordBatch]]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        offset = layout.offset
        for block in _iter_blocks(url, offset, block_bytes):
            pending.append(pool.submit(parser.parse_block, block, offset))
            offset += len(block)
            if len(pending) > n_threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _detect_line_ending(block: bytes) -> bytes:
    return b"\n" if b"\n" in block else b"\r"


def _iter_blocks(url: str, offset: int, block_bytes: int) -> Generator[bytes]:
    """Yield the decompressed `url` from `offset`, as complete rows of about `block_bytes`."""
    compression = COMPRESSIONS.get(location.get_suffix(url))
    with location.open_file(url) as file:
        stream = pa.input_stream(file, compression=compression) if compression else file
        stream.read(offset)
        remainder = b""
        while chunk := stream.read(block_bytes):
            block = remainder + chunk
            _validate_line_lengths(block, url)
            if end := _find_last_row_end(block):
                yield block[:end]
            remainder = block[end:]
        if remainder:
            yield remainder


def _validate_line_lengths(block: bytes, url: str) -> None:
    line_ending, start = _detect_line_ending(block), 0
    while len(block) - start > MAX_LINE_BYTES:
        start = block.rfind(line_ending, start, start + MAX_LINE_BYTES + 1) + 1
        if not start:
            raise LimitError(
                f"{url} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB; "
                "write one sample per line, or use .npy or Parquet"
            )


def _find_last_row_end(block: bytes) -> int:
    """Return the offset in `block` after the last unquoted line ending, or else the last one."""
    line_ending = _detect_line_ending(block)
    last_line_end = end = block.rfind(line_ending) + 1
    n_quotes = block.count(b'"', 0, end) if b'"' in block else 0
    for _ in range(1000):  # an unpaired quote, as in 5" disk, keeps the count odd
        if n_quotes % 2 == 0:
            return end or last_line_end
        previous = block.rfind(line_ending, 0, end - 1) + 1
        n_quotes, end = n_quotes - block.count(b'"', previous, end), previous
    return last_line_end


def _make_encoding_error(url: str, error: UnicodeDecodeError, lines_above: int) -> InputError:
    line = lines_above + error.object.count(b"\n", 0, error.start) + 1
    return InputError(f'line {line:,} of {url} is not UTF-8 text; save the file as "CSV UTF-8"')


class _BlockParser:
    """A parser of the blocks of one file, which locates the line that Arrow fails on."""

    def __init__(self, url: str, layout: Layout, types: dict[int, pa.DataType], decimal: str):
        self.url, self.layout, self.types, self.decimal = url, layout, types, decimal
        self.column_keys = [str(i) for i in range(len(layout.names))]
        self.text_keys = [str(i) for i, dtype in types.items() if dtype == pa.string()]
        self.parse_options = arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=self.text_keys != self.column_keys or len(self.text_keys) > 1,
            invalid_row_handler=self._skip_blank_row,
        )
        self.convert_options = arrow_csv.ConvertOptions(
            column_types={str(i): dtype for i, dtype in types.items()},
            include_columns=[str(i) for i in types],
            null_values=["", " "],
            decimal_point=decimal,
        )

    def parse_block(self, block: bytes, offset: int) -> list[pa.RecordBatch]:
        """Parse `block`, which starts at byte `offset` of the decompressed file."""
        read_options = arrow_csv.ReadOptions(
            column_names=self.column_keys, use_threads=False, block_size=len(block) + 1
        )
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(block), read_options, self.parse_options, self.convert_options
            )
        except pa.ArrowInvalid:
            self._raise_line_error(block, offset)
            raise
        has_newline = (pc.any(pc.match_substring(table[k], "\n")).as_py() for k in self.text_keys)
        if b'"' in block and any(has_newline):
            self._raise_line_error(block, offset)  # an unclosed quote absorbs the following rows
        return table.to_batches()

    def _skip_blank_row(self, row: arrow_csv.InvalidRow) -> str:
        return "error" if row.text.strip(self.layout.delimiter + " \t") else "skip"

    def _raise_line_error(self, block: bytes, offset: int) -> None:
        """Raise `InputError` for the first invalid line of `block`, if there is one."""
        try:
            lines = io.StringIO(block.decode(), newline="")
        except UnicodeDecodeError as error:
            raise _make_encoding_error(self.url, error, self._count_lines_before(offset)) from None
        reader = csv.reader(lines, delimiter=self.layout.delimiter, strict=True)
        problem, lines_above = None, 0
        try:
            for row in reader:
                if problem := self._describe_row_error([cell.strip() for cell in row]):
                    break
                lines_above = reader.line_num
        except csv.Error:
            problem = "has a quote that is not closed; close or remove it"
        if problem:
            line = self._count_lines_before(offset) + lines_above + 1
            raise InputError(f"line {line:,} of {self.url} {problem}")

    def _describe_row_error(self, row: list[str]) -> str | None:
        """Return the cause and remedy if `row` is invalid, and otherwise None."""
        names = self.layout.names
        if not any(row):
            return None
        if len(row) != len(names):
            return f"should have {len(names):,} cells but has {len(row):,}; fix or remove it"
        other_mark = "," if self.decimal == "." else "."
        for i, dtype in self.types.items():
            cell = row[i]
            if dtype == pa.null() and cell:
                return f"has {cell[:40]!r} in a column that began empty; fill it in or remove it"
            if dtype == pa.float64() and cell:
                if other_mark in cell and any(map(str.isdigit, cell)):
                    advice = f"drop any thousands separators, or pass --decimal {other_mark}"
                elif not (cell.isascii() and is_number(cell)):
                    advice = "write a plain number there or remove the line"
                    advice += "" if self.layout.has_header else ", or pass --header for names"
                else:
                    continue
                return f"has {cell[:40]!r} in column {names[i]!r}, which is not a number; {advice}"
        return None

    def _count_lines_before(self, offset: int) -> int:
        """Count the lines before byte `offset` by rereading the file, which only errors need."""
        n_lines = 0
        with closing(_iter_blocks(self.url, 0, BLOCK_BYTES)) as blocks:
            for block in blocks:
                n_lines += len(block[:offset].splitlines())
                if (offset := offset - len(block)) <= 0:
                    break
        return n_lines
