"""Whole-file reads and atomic writes in a local directory or an object-store prefix."""

import os
import secrets
import shutil
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dasklrr.errors import DasklrrError, StorageUnreachableError, StoreError
from dasklrr.io import location
from dasklrr.io.permissions import create_file, get_inherited_mode
from dasklrr.io.remote import UNREACHABLE_MESSAGE, download_object, put_object

_MULTIPART_BYTES = 64 << 20


@dataclass(frozen=True)
class StorageDirectory:
    """A local directory or object-store prefix. It holds only `url`, so tasks can pickle it.

    Methods raise `StorageUnreachableError` if the server does not respond, and `StoreError` for
    other I/O failures.
    """

    url: str

    def __truediv__(self, name: str) -> StorageDirectory:
        return StorageDirectory(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def read(self, name: str) -> bytearray | None:
        """Return the content of the file `name`, or None if it does not exist."""
        url = f"{self.url}/{name}"
        with self._translate_errors("read"), suppress(FileNotFoundError):
            if location.is_remote(url):
                return download_object(url)
            with open(url, "rb") as file:
                content = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(content)
                return content
        return None

    def write(self, name: str, *buffers: Buffer) -> None:
        """Atomically replace the file `name` with the concatenation of `buffers`.

        A missing local directory is created, but not its parents: a task that cannot access the
        store must fail rather than write a separate copy. There is no fsync, since readers verify
        checksums. New entries inherit the mode of their directory, which keeps a store private.
        """
        url = f"{self.url}/{name}"
        with self._translate_errors("write to"):
            if location.is_remote(url):
                content = b"".join(buffers)
                put_object(url, content, use_multipart=len(content) > _MULTIPART_BYTES)
                return
            if not os.path.isdir(self.url):
                with suppress(FileExistsError):
                    os.mkdir(self.url, get_inherited_mode(os.path.dirname(self.url)))
            temporary_path = f"{self.url}/.{secrets.token_hex(6)}.partial"
            try:
                with create_file(temporary_path) as file:
                    file.writelines(buffers)
                os.replace(temporary_path, url)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary_path)
                raise

    def list_names(self) -> list[str]:
        """Return the names of the direct children, except incomplete (`.partial`) files."""
        paths: list[str] = []
        with self._translate_errors("read"):
            if location.is_remote(self.url):
                bucket, key = location.get_bucket(self.url)
                listing = bucket.list_with_delimiter(key or None)
                files = [entry["path"] for entry in listing["objects"]]
                paths = [path for path in (*listing["common_prefixes"], *files) if path != key]
            elif os.path.isdir(self.url):
                paths = os.listdir(self.url)
        return [path.rpartition("/")[2] for path in paths if not path.endswith(".partial")]

    def remove(self) -> None:
        """Delete this directory recursively. Only an unreachable server raises an error."""
        if not location.is_remote(self.url):
            shutil.rmtree(self.url, ignore_errors=True)
            return
        try:
            with self._translate_errors("write to"):
                bucket, key = location.get_bucket(self.url)
                for page in bucket.list(key, chunk_size=1000):
                    bucket.delete([entry["path"] for entry in page])
        except StoreError as error:
            if isinstance(error, StorageUnreachableError):
                raise

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except DasklrrError, MemoryError:
            raise
        except Exception as error:
            cause = location.describe_failure(error)
            is_unreachable = cause.startswith(UNREACHABLE_MESSAGE)
            raise (StorageUnreachableError if is_unreachable else StoreError)(
                f"cannot {operation} {self.url}: {cause}; "
                "finished stages are kept, so fix the error and run the same command again"
            ) from None
