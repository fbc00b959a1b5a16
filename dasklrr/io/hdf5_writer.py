"""Writing HDF5 to a Python file object, with write errors such as ENOSPC deferred."""

import io
import os
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any


class DeferredErrorFile(io.RawIOBase):
    """An unbuffered view of `file` that stores a write error and discards later writes.

    HDF5 cannot close a file whose writes fail, and crashes the process, so it must not see errors.
    """

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._raw = io.FileIO(file.fileno(), "r+", closefd=False)
        self._error: OSError | None = None

    def raise_deferred_error(self) -> None:
        """Raise the first write error, if there was one. Call it outside HDF5's own calls."""
        if self._error:
            raise self._error from None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        n_read = self._raw.readinto(view) or 0
        view[n_read:] = bytes(len(view) - n_read)  # HDF5 expects zeros past the end
        return len(view)

    def write(self, buffer: Buffer) -> int:
        remainder = view = memoryview(buffer).cast("B")
        with self._record_errors():
            while remainder and not self._error:
                remainder = remainder[self._raw.write(remainder) :]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        with self._record_errors():
            self._raw.truncate(size)
        return size or 0

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or OSError(error.errno, error.strerror)


@contextmanager
def open_hdf5_writer(file: IO[bytes], mode: str) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield `file` as an `h5py.File` in `mode`, and a function that raises any write error.

    That error is also raised at the end of the block, and supersedes any exception that it caused.
    """
    import h5py

    view = DeferredErrorFile(file)
    try:
        with h5py.File(view, mode) as root:
            yield root, view.raise_deferred_error
    finally:
        view.raise_deferred_error()
