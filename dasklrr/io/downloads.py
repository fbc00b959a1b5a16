"""Temporary copies of HTTP files that cannot be read in ranges, or that have no validator.

A copy is identified by the digest of its content. Its file is unlinked, so it is private and is
deleted when the process exits.
"""

import hashlib
import tempfile
import threading
import time
import weakref
from datetime import UTC, datetime
from http.client import HTTPResponse, IncompleteRead
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

import dask.config

from dasklrr.blocks.dask_config import DOWNLOADS_KEY, get_temporary_directory
from dasklrr.errors import LimitError
from dasklrr.io.urls import split_url

if TYPE_CHECKING:
    from obstore import ObjectMeta

#: The modification time that obstore reports for a response without Last-Modified.
UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)
# A job reads at most its data, its labels and a graph. An evicted copy is downloaded again.
MAX_CACHED_DOWNLOADS = 3
_BUFFER_BYTES = 2**20

_downloads: dict[str, Download] = {}
_lock = threading.Lock()


class Download:
    """The body of `response` in a temporary file, with its size and digest in `metadata`."""

    def __init__(self, response: HTTPResponse) -> None:
        self.validators = _get_validators(response)
        self._directory = get_temporary_directory()
        self._lock, digest = threading.Lock(), hashlib.sha256()
        try:
            self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._translate_write_error(error) from None
        weakref.finalize(self, self._file.close)
        while content := response.read(_BUFFER_BYTES):
            digest.update(content)
            self._append_bytes(content)
        if response.length:  # `read(size)` does not raise on a truncated body
            raise IncompleteRead(b"", response.length)
        self.metadata: ObjectMeta = {
            "path": response.url,
            "version": None,
            "size": self._file.tell(),
            "last_modified": UNKNOWN_TIME,
            "e_tag": f"sha256:{digest.hexdigest()}",
        }

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from offset `start` up to offset `stop`."""
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)

    def _append_bytes(self, content: bytes) -> None:
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise self._translate_write_error(error) from None

    def _translate_write_error(self, error: OSError) -> LimitError:
        return LimitError(
            f"cannot write a download to {self._directory}: {error.strerror}; "
            "set DASK_TEMPORARY_DIRECTORY to a directory with more free space"
        )


def get_download(url: str) -> Download | None:
    """Return this process's copy of `url`, if it has the digest that the current job last saw."""
    download, digest = _downloads.get(url), dict(dask.config.get(DOWNLOADS_KEY, ())).get(url)
    return download if download and download.metadata["e_tag"] == digest else None


def set_download(url: str, download: Download | None) -> None:
    """Make `download` the current copy of `url`. Files open on an older copy stay readable."""
    with _lock:
        digests = dict(dask.config.get(DOWNLOADS_KEY, ()))
        _downloads.pop(url, None)
        digests.pop(url, None)
        if download:
            _downloads[url], digests[url] = download, download.metadata["e_tag"]
        if len(_downloads) > MAX_CACHED_DOWNLOADS:
            del _downloads[next(iter(_downloads))]
        dask.config.set({DOWNLOADS_KEY: tuple(digests.items())[-MAX_CACHED_DOWNLOADS:]})


def refresh_download(url: str, read_timeout: float, retry_config: dict[str, Any]) -> Download:
    """Return a current copy of `url`; the cached one if the server's validators are unchanged.

    `read_timeout` is in seconds. `retry_config` is obstore's, and applies to failed connections,
    truncated bodies and status codes 429 and 5xx.
    """
    deadline = time.monotonic() + retry_config["retry_timeout"].total_seconds()
    while True:
        try:
            return _fetch_download(url, read_timeout)
        except (OSError, IncompleteRead) as error:
            is_permanent = isinstance(error, HTTPError) and error.code < 500 and error.code != 429
            if is_permanent or time.monotonic() > deadline:
                if isinstance(error, IncompleteRead):
                    raise OSError("the server closed the connection before the end") from None
                raise
        time.sleep(retry_config["backoff"]["max_backoff"].total_seconds())


def _fetch_download(url: str, read_timeout: float) -> Download:
    root, key = split_url(url)
    with urlopen(f"{root}/{quote(key)}", timeout=read_timeout) as response:
        download, validators = _downloads.get(url), _get_validators(response)
        if not (download and validators and download.validators == validators):
            download = Download(response)
    set_download(url, download)
    return download


def _get_validators(response: HTTPResponse) -> tuple[str | None, ...] | None:
    """Return the headers of `response` that change with its body, or None if none is reliable."""
    etag, modified, date, length = map(
        response.headers.get, ("ETag", "Last-Modified", "Date", "Content-Length")
    )
    # A file modified in the current second can change again without a new Last-Modified.
    return (etag, modified, length) if etag or (modified and modified != date) else None
