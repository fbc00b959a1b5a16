"""The spill pool: a process's computed blocks, in memory up to a budget and otherwise on disk.

Earlier blocks stay in memory and later ones are spilled. Passes scan sequentially, so Dask's
least-recently-used (LRU) eviction would miss on every access and rewrite unchanged blocks.
"""

import heapq
import pickle
import tempfile
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from dasklrr.blocks.dask_config import get_temporary_directory
from dasklrr.errors import LimitError

PAGE_BYTES = 2**18
# A smaller block always stays in memory, and a smaller array is copied into its block's pickle.
SMALL_BLOCK_BYTES = 2**12
# A `LowPriorityBlock` stays in memory only while the pool uses less than this fraction of `budget`.
LOW_PRIORITY_FRACTION = 0.3

#: The page indices and the length in bytes of a buffer in a `PageFile`.
type Extent = tuple[list[int], int]


class PinnedBlock:
    """A value that stays in this process's memory, outside the pool's budget."""

    def __init__(self, value: Any) -> None:
        self.value = value


class LowPriorityBlock:
    """Marks a new block that few passes will read, so that the pool prefers to spill it."""

    def __init__(self, value: Any) -> None:
        self.value = value


class PageFile:
    """An unnamed temporary file in `directory`, which not even a killed process leaves behind.

    Freed pages are reused: overwriting a file is many times faster than extending it.
    """

    def __init__(self, directory: str) -> None:
        self.file = tempfile.TemporaryFile(prefix="dasklrr-", dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.lock, self.n_pages = threading.Lock(), 0
        self.free_pages: list[int] = []
        #: A finaliser may run while its thread holds the lock, so it only appends to this.
        self.released_extents: deque[Extent] = deque()

    def write(self, content: memoryview) -> Extent:
        """Write `content` to free pages, and return its extent."""
        pages = []
        with self.lock:
            while self.released_extents:
                for page in self.released_extents.pop()[0]:
                    heapq.heappush(self.free_pages, page)
            for start in range(0, len(content), PAGE_BYTES):
                pages.append(heapq.heappop(self.free_pages) if self.free_pages else self.n_pages)
                self.n_pages = max(self.n_pages, pages[-1] + 1)
                self.file.seek(pages[-1] * PAGE_BYTES)
                unwritten = content[start : start + PAGE_BYTES]
                while unwritten:  # unbuffered, so that closing cannot also fail on a full disk
                    unwritten = unwritten[self.file.write(unwritten) :]
        return pages, len(content)

    def read(self, extent: Extent) -> memoryview:
        """Return the content of `extent`."""
        pages, size = extent
        content = np.empty(size, np.uint8).data
        with self.lock:
            for start, page in zip(range(0, size, PAGE_BYTES), pages, strict=True):
                self.file.seek(page * PAGE_BYTES)
                self.file.readinto(content[start : start + PAGE_BYTES])
        return content


class SpillableBlock:
    """A block in memory, or in `file`. Unpickling adds it to that process's spill pool."""

    def __init__(self, block: Any, size: int, file: PageFile | None) -> None:
        self.size, self.file, self.block = size, file, None if file else block
        if file:
            self.extents = [file.write(part) for part in serialize_block(block)]
            weakref.finalize(self, file.released_extents.extend, self.extents)

    @property
    def value(self) -> Any:
        if not self.file:
            return self.block
        header, *buffers = map(self.file.read, self.extents)
        return pickle.loads(header, buffers=buffers)

    def __sizeof__(self) -> int:
        """Return the bytes that Dask counts against a worker's memory."""
        return 1000 if self.file else self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return receive_block, (self.value,)


def serialize_block(block: Any) -> list[memoryview]:
    """Return the pickle of `block`, followed by its large arrays as out-of-band buffers."""
    buffers = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < SMALL_BLOCK_BYTES):
            buffers.append(buffer.raw())
        return is_small

    return [memoryview(pickle.dumps(block, 5, buffer_callback=is_in_band)), *buffers]


class FailedBlock(SpillableBlock):
    """A received block that could not be spilled. Reading it raises `LimitError(message)`."""

    def __init__(self, message: str) -> None:
        super().__init__(None, 0, None)
        self.message = message

    @property
    def value(self) -> Any:
        raise LimitError(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return FailedBlock, (self.message,)


def receive_block(block: Any) -> SpillableBlock:
    """Add a `block` from another process to the pool, deferring an error to the task that reads it.

    Dask treats an error during a transfer as a network failure, and retries it.
    """
    try:
        return spill_pool.put(block)
    except LimitError as error:
        return FailedBlock(str(error))


class SpillPool:
    """Holds blocks in memory up to `budget` bytes, and the others in a file in `directory`.

    If `directory` is None, the file is in `get_temporary_directory()`.
    """

    def __init__(self) -> None:
        self.budget = float("inf")
        self.directory: str | None = None
        self.lock = threading.Lock()
        self.files: weakref.WeakValueDictionary[str, PageFile] = weakref.WeakValueDictionary()
        self.used_bytes = 0
        #: Finalisers append to this, since they must not take the lock.
        self.freed_sizes: deque[int] = deque()

    def put(self, block: Any) -> SpillableBlock:
        """Add `block` and return its handle. Raises `LimitError` if it cannot be spilled."""
        budget = self.budget
        if isinstance(block, LowPriorityBlock):
            block, budget = block.value, LOW_PRIORITY_FRACTION * budget
        size = sizeof(block)
        if size < SMALL_BLOCK_BYTES:
            return SpillableBlock(block, size, None)
        with self.lock:
            while self.freed_sizes:
                self.used_bytes -= self.freed_sizes.pop()
            if self.used_bytes + size < budget:
                self.used_bytes += size
                handle = SpillableBlock(block, size, None)
                weakref.finalize(handle, self.freed_sizes.append, size)
                return handle
        directory = self.directory or get_temporary_directory()
        try:
            with self.lock:
                file = self.files[directory] = self.files.get(directory) or PageFile(directory)
            return SpillableBlock(block, size, file)
        except OSError as error:
            raise LimitError(
                f"cannot move blocks from memory to {directory}: {error.strerror}; "
                "set DASK_TEMPORARY_DIRECTORY to a directory with more free space"
            ) from None


spill_pool = SpillPool()
