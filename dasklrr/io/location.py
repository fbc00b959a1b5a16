"""One interface to local files, object storage and HTTP.

Each `url` is a string from `resolve_location`, so it can be pickled into a task.
"""

import hashlib
import io
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from dasklrr.errors import DasklrrError, InputError
from dasklrr.io import remote
from dasklrr.io.permissions import create_file
from dasklrr.io.remote import get_bucket as get_bucket
from dasklrr.io.urls import Location as Location
from dasklrr.io.urls import get_suffix as get_suffix
from dasklrr.io.urls import is_http, split_url
from dasklrr.io.urls import is_remote as is_remote
from dasklrr.io.urls import is_within as is_within
from dasklrr.io.urls import resolve_location as resolve_location

if TYPE_CHECKING:
    from zarr.abc.store import Store

# The metadata files that Finder and Explorer create in directories.
_IGNORED_FILE_PREFIXES = (".DS_Store", "._", "Thumbs.db", "desktop.ini")


class FileInfo(NamedTuple):
    """A file's URL, and the metadata that changes when the file is rewritten."""

    url: str
    size: int
    mtime_ns: int
    etag: str


def open_zarr_store(url: str, *, read_only: bool = False) -> Store:
    """Return a zarr store at `url`. It holds credentials: open it in a task, never pickle it."""
    from zarr import storage

    if not is_remote(url):
        return storage.LocalStore(url, read_only=read_only)
    return storage.ObjectStore(remote.get_prefixed_store(url), read_only=read_only)


def describe_failure(error: BaseException) -> str:
    """Describe `error` in one line, without the response body, which can quote credentials."""
    if isinstance(error, FileNotFoundError):
        return "its bucket does not exist" if "NoSuchBucket" in str(error) else "it does not exist"
    lines = (getattr(error, "strerror", None) or str(error)).strip().splitlines()
    summary = lines[0][:200] if lines else type(error).__name__
    return remote.describe_obstore_error(error) or summary


@contextmanager
def translate_io_errors(url: str, operation: str = "read") -> Iterator[None]:
    """Convert library exceptions to `InputError("cannot <operation> <url>: <cause>")`.

    The exception is chained only for a local `url`, since a response can quote credentials.
    """
    try:
        yield
    except DasklrrError, MemoryError, Warning:
        raise
    except Exception as error:
        cause = None if is_remote(url) else error
        raise InputError(f"cannot {operation} {url}: {describe_failure(error)}") from cause


def open_file(url: str) -> IO[bytes]:
    """Open `url` for reading, as a seekable binary file."""
    if is_remote(url):
        return io.BufferedReader(remote.RemoteFile(url), buffer_size=1 << 16)
    return open(url, "rb")


def list_files(url: str) -> list[FileInfo]:
    """List the file at `url`, or recursively all files below it.

    Parameters
    ----------
    url : str
        A resolved file or directory.

    Returns
    -------
    list of FileInfo
        Sorted by URL, without operating-system metadata files; empty if `url` does not exist. On
        every platform, names below `url` are joined to it by "/".

    Raises
    ------
    InputError
        If `url` cannot be listed.
    """
    with translate_io_errors(url):
        files = sorted(_iter_remote_files(url) if is_remote(url) else _iter_local_files(url))
    return [file for file in files if file.url == url or not is_ignored_file(file.url)]


def is_ignored_file(path: str) -> bool:
    """Return whether `path` names an operating-system metadata file, such as `.DS_Store`."""
    return path.rpartition("/")[2].startswith(_IGNORED_FILE_PREFIXES)


def is_overlapping(url: str, source: str) -> bool:
    """Return whether writing `url` would change `source`. Each is a file or a directory.

    Files are compared by path, and by size, mtime and ETag. The latter detects the target of a
    symbolic link in the directory, and an object that is also served over HTTP.
    """
    if is_within(url, source) or is_within(source, url):
        return True
    if is_remote(url) != is_remote(source):
        return False
    if not (signatures := {_get_signature(file) for file in list_files(url) if file.size}):
        return False
    # A reader of a store may lack access to the inputs of its run. The overwrite guard still
    # protects their content, since it fails unless `url` is an unedited output.
    with suppress(InputError):
        return any(_get_signature(file) in signatures for file in list_files(source))
    return False


def compute_fingerprint(files: str | Iterable[FileInfo]) -> str:
    """Hash the URL, size, mtime and ETag of `files`, or of the files at that URL."""
    listing = list_files(files) if isinstance(files, str) else files
    return hashlib.sha256(ascii([tuple(file) for file in listing]).encode()).hexdigest()


@contextmanager
def require_unchanged(url: str, version: str) -> Iterator[None]:
    """Raise `InputError` on exit unless the files at `url` still have the fingerprint `version`.

    All reads in the block, in any process, are then of that version. This error supersedes an
    exception from the block, such as one for an apparently truncated file.
    """
    try:
        yield
    except Exception as error:
        if remote.UNREACHABLE_MESSAGE in str(error) or compute_fingerprint(url) == version:
            raise
    else:
        if compute_fingerprint(url) == version:
            return
    raise InputError(f"cannot read {url}: {remote.CHANGED_MESSAGE}") from None


@contextmanager
def open_atomic_writer(url: str) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `url` if the block succeeds, and is deleted otherwise.

    This does not check for edits to an existing file: write results through `Output`.
    """
    if is_remote(url):
        from dasklrr.blocks.dask_config import get_temporary_directory

        directory = get_temporary_directory()
        advice = "; DASK_TEMPORARY_DIRECTORY sets the directory for temporary files"
        with translate_write_errors(f"a temporary copy of {url} in {directory}", advice):
            os.makedirs(directory, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as spool:
                yield spool
                spool.seek(0)
                with translate_io_errors(url, "write"):
                    remote.put_object(url, spool)
        return
    target = Path(url).resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with translate_write_errors(url):
            target.parent.mkdir(parents=True, exist_ok=True)
            with create_file(str(temporary_path)) as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def translate_write_errors(target: str, advice: str = "") -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `target` and ends with `advice`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}{advice}") from error


def check_writable(url: str, *, allow_directory: bool = False) -> None:
    """Raise `InputError` unless a file can be created at `url`. Nothing is modified."""
    with translate_io_errors(url, "write"):
        if is_remote(url):
            store, probe = get_bucket(f"{url}.{secrets.token_hex(6)}.partial")
            store.put(probe, b"")
            with suppress(Exception):  # write permission does not imply delete permission
                store.delete(probe)
        elif os.path.isdir(url) and not allow_directory:
            raise InputError(f"{url} is a directory; name a file")
        elif os.path.exists(url) and not os.access(url, os.W_OK):
            raise InputError(f"{url} is read-only; name another file")
        else:
            directory = next(parent for parent in Path(url).resolve().parents if parent.exists())
            tempfile.TemporaryFile(dir=directory).close()


def _get_signature(file: FileInfo) -> tuple[int, int, str]:
    return file.size, file.mtime_ns // (10**9 if is_remote(file.url) else 1), file.etag


def _iter_local_files(path: str) -> Iterator[FileInfo]:
    if os.path.isdir(path):
        for name in os.listdir(path):
            yield from _iter_local_files(f"{path}/{name}")
    elif os.path.exists(path):
        stat = os.stat(path)  # inode and ctime detect a rewrite that keeps the size and mtime
        yield FileInfo(path, stat.st_size, stat.st_mtime_ns, f"{stat.st_ino}-{stat.st_ctime_ns}")


def _iter_remote_files(url: str) -> Iterator[FileInfo]:
    (root, _), (store, key) = split_url(url), get_bucket(url)
    objects = {}
    with suppress(FileNotFoundError):
        objects = {url: remote.get_object_metadata(url)} if key else {}
    if not any(metadata["size"] for metadata in objects.values()) and not is_http(url):
        listing = {f"{root}/{m['path']}": m for page in store.list(key or None) for m in page}
        # Web consoles and Hadoop mark a directory with an empty object of the same name.
        directories = {url} | {name.rpartition("/")[0] for name in listing}
        files = {name: m for name, m in listing.items() if m["size"] or name not in directories}
        objects = files or objects
    for name, metadata in objects.items():
        mtime_ns = round(metadata["last_modified"].timestamp() * 1e6) * 1000
        yield FileInfo(name, metadata["size"], mtime_ns, metadata["e_tag"] or "")
