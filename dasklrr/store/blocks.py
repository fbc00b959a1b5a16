"""Storage of blocks that are not zarr chunks: several arrays in one file, with a checksum."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from dasklrr.io.directory import StorageDirectory
from dasklrr.store.arrays import Chunk, StoredChunks, read_with_checksum, write_with_checksum
from dasklrr.store.groups import write_node

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def write_block(block: Any, index: int, directory: StorageDirectory) -> int:
    """Write `block`, an array or a tuple of arrays, as file `index`; return the checksum.

    The file holds the tuple's length (-1 for a single array), then each array, all in .npy format.
    """
    members = block if isinstance(block, tuple) else (block,)
    buffers: list[Any] = []
    for member in (len(block) if isinstance(block, tuple) else -1, *members):
        array, header = np.asarray(member, order="C"), io.BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
        buffers += [header.getvalue(), array.reshape(-1).view(np.uint8).data]
    return write_with_checksum(directory, f"block.{index}", *buffers)


def read_block(index: int, directory: StorageDirectory) -> Any:
    """Return the block that `write_block` wrote as file `index`."""
    buffer = io.BytesIO(read_with_checksum(directory, f"block.{index}").data)
    n_members = int(np.load(buffer))
    return np.load(buffer) if n_members < 0 else tuple(np.load(buffer) for _ in range(n_members))


def write_sparse_chunk(block: Any, index: int, directory: StorageDirectory) -> Chunk:
    """Write the CSR matrix `block` as chunk `index`."""
    index_arrays = (array.astype(np.int32, copy=False) for array in (block.indices, block.indptr))
    checksum = write_block((block.data, *index_arrays), index, directory)
    return Chunk(block.shape, block.dtype.name, checksum)


class StoredSparse(StoredChunks["csr_array"]):
    """A CSR matrix, with one file per chunk."""

    @classmethod
    def from_chunks(
        cls, directory: StorageDirectory, chunks: list[Chunk], chunk_rows: int
    ) -> StoredSparse:
        write_node(directory, "group", {})
        shape = sum(chunk.shape[0] for chunk in chunks), chunks[0].shape[1]
        return cls(directory, shape, chunks[0].dtype, chunk_rows)

    def read(self, span: range) -> csr_array:
        """Return the chunk whose rows are `span`."""
        from scipy.sparse import csr_array

        arrays = read_block(span.start // self.chunk_rows, self.directory)
        return csr_array(arrays, shape=(len(span), self.shape[1]))
