"""Zarr arrays chunked by row, with a CRC-32C after each chunk. One task writes one chunk."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.blocks import RowBlocks, make_even_bounds
from dasklrr.io.directory import StorageDirectory
from dasklrr.store.groups import write_node
from dasklrr.store.run_store import classify_missing_file
from dasklrr.types import Array

TEXT = "string"
_UINT32 = struct.Struct("<I")


def write_with_checksum(directory: StorageDirectory, name: str, *buffers: Any) -> int:
    """Write `buffers` and their CRC-32C to the file `name`, and return the checksum."""
    checksum = 0
    for buffer in buffers:
        checksum = google_crc32c.extend(checksum, np.frombuffer(buffer, np.uint8))
    directory.write(name, *buffers, _UINT32.pack(checksum))
    return checksum


def read_with_checksum(directory: StorageDirectory, name: str) -> Array:
    """Return the verified content of the file `name`, or raise `CorruptDataError`."""
    content = np.frombuffer(directory.read(name) or b"", np.uint8)
    if len(content) <= 4 or _UINT32.pack(google_crc32c.value(content[:-4])) != bytes(content[-4:]):
        raise classify_missing_file(f"{directory.url}/{name}")
    return content[:-4]


class Chunk(NamedTuple):
    """The metadata of a written chunk. `shape` excludes the padding."""

    shape: tuple[int, ...]
    dtype: str
    checksum: int


def write_chunk(block: Any, index: int, directory: StorageDirectory, chunk_rows: int) -> Chunk:
    """Write an array or Arrow strings as chunk `index`, padded to `chunk_rows` as zarr requires."""
    n_padding_rows = chunk_rows - len(block)
    if isinstance(block, pa.Array):
        content = _encode_text(block, n_padding_rows)
        checksum = write_with_checksum(directory, _format_chunk_key(index, 1), content)
        return Chunk((len(block),), TEXT, checksum)
    if not isinstance(block, np.ndarray) or block.dtype.kind not in "biuf":
        raise TypeError(f"{directory.name} is not an array of numbers, so it cannot be stored")
    flat = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    checksum = 0
    if block.size:
        padding = bytes(n_padding_rows * (block.nbytes // len(block)))
        key = _format_chunk_key(index, block.ndim)
        checksum = write_with_checksum(directory, key, flat.data, padding)
    return Chunk(block.shape, block.dtype.name, checksum)


@dataclass(frozen=True)
class StoredChunks[T]:
    """An array in `directory`, in chunks of `chunk_rows` rows that are read as type `T`."""

    directory: StorageDirectory
    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int

    @property
    def ranges(self) -> RowBlocks[range]:
        """The row indices of each chunk."""
        return RowBlocks.from_bounds(make_even_bounds(self.shape[0], self.chunk_rows))

    def rows(self) -> RowBlocks[T]:
        """Return the chunks lazily: each is read and verified by the task that uses it."""
        return self.ranges.map(self.read)

    def read(self, span: range) -> T:
        """Return the chunk whose rows are `span`."""
        raise NotImplementedError


class StoredArray(StoredChunks[Array]):
    """A zarr array of numbers, or a vector of strings."""

    @classmethod
    def from_chunks(
        cls, directory: StorageDirectory, chunks: list[Chunk], chunk_rows: int
    ) -> StoredArray:
        """Write the zarr metadata of the written `chunks`, which share a dtype and row shape."""
        ((row_shape, dtype),) = {(chunk.shape[1:], chunk.dtype) for chunk in chunks}
        shape = (sum(chunk.shape[0] for chunk in chunks), *row_shape)
        codec = {"name": "bytes", "configuration": {"endian": "little"}}
        if dtype == TEXT:
            codec = {"name": "vlen-utf8", "configuration": {}}
        grid = {"chunk_shape": [max(length, 1) for length in (chunk_rows, *row_shape)]}
        metadata = {
            "shape": shape,
            "data_type": dtype,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {TEXT: "", "bool": False}.get(dtype, "NaN" if "float" in dtype else 0),
            "codecs": [codec, {"name": "crc32c"}],
        }
        write_node(directory, "array", metadata)
        return cls(directory, shape, dtype, chunk_rows)

    def read(self, span: range) -> Any:
        """Return the chunk whose rows are `span`, as a NumPy array or as Arrow strings."""
        shape = (len(span), *self.shape[1:])
        if 0 in shape:
            return np.empty(shape, self.dtype)
        key = _format_chunk_key(span.start // self.chunk_rows, len(shape))
        content = read_with_checksum(self.directory, key)
        if self.dtype == TEXT:
            return _decode_text(content, len(span))
        values = content.view(np.dtype(self.dtype).newbyteorder("<"))
        return values.reshape(self.chunk_rows, *shape[1:])[: len(span)]


def write_array(array: Array, directory: StorageDirectory) -> StoredArray:
    """Store the in-memory `array` in `directory` as one chunk."""
    chunk_rows = max(len(array), 1)
    chunk = write_chunk(array, 0, directory, chunk_rows)
    return StoredArray.from_chunks(directory, [chunk], chunk_rows)


def write_rows(rows: RowBlocks[Array], directory: StorageDirectory) -> StoredArray:
    """Store `rows` in one pass, with one chunk per block. Uneven blocks are rechunked first."""
    chunk_rows = max(1, *map(len, rows.spans))
    rows = rows.rechunk(make_even_bounds(len(rows), chunk_rows))
    chunks = rows.reduce(_write_block_as_chunk, rows.get_row_ranges(), directory, chunk_rows)
    if len(dtypes := {chunk.dtype for chunk in chunks}) > 1:
        return write_rows(rows.map(np.asarray, np.result_type(*dtypes)), directory)
    return StoredArray.from_chunks(directory, chunks, chunk_rows)


def _write_block_as_chunk(
    block: Array, span: range, directory: StorageDirectory, chunk_rows: int
) -> list[Chunk]:
    if len(block) != len(span):
        raise TypeError(f"{directory.name} has {len(block)} rows in a block of {len(span)}")
    return [write_chunk(block, span.start // chunk_rows, directory, chunk_rows)]


def _format_chunk_key(index: int, ndim: int) -> str:
    return f"c.{index}" + ".0" * (ndim - 1)


def _encode_text(text: pa.Array, n_padding_rows: int) -> Any:
    """Return `text` and `n_padding_rows` empty strings in zarr's vlen-utf8 format."""
    from numcodecs import VLenBytes  # the format of VLenUTF8, without transcoding

    values = text.cast(pa.string()).cast(pa.binary()).to_pylist() + [b""] * n_padding_rows
    return VLenBytes().encode(np.array(values, object))


def _decode_text(content: Array, n_rows: int) -> pa.Array:
    """Return the first `n_rows` strings of the vlen-utf8 chunk `content`."""
    from numcodecs import VLenBytes

    # Reusing `content` takes a third of the CPU time of rebuilding it from VLenUTF8's strings.
    lengths = np.fromiter(map(len, VLenBytes().decode(content)), np.int32, n_rows)
    starts = np.r_[0, lengths].cumsum() + 4 * np.arange(1, n_rows + 2)
    buffers = [None, pa.py_buffer(starts.astype(np.int32)), pa.py_buffer(content)]
    prefixed = pa.Array.from_buffers(pa.binary(), n_rows, buffers)
    return pc.binary_replace_slice(prefixed, 0, 4, b"").cast(pa.string())
