"""obstore clients for object storage and HTTP: caching, timeouts, retries and error messages.

Each process creates its clients from its own credentials. Clients are never pickled.
"""

import io
import os
import re
import threading
import time
from collections.abc import Buffer, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from math import ceil, inf
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from dasklrr.errors import InputError
from dasklrr.io.urls import is_http, split_url

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

    from dasklrr.io.downloads import Download

CHANGED_MESSAGE = "it changed while it was being read; run again once it has been written"
UNREACHABLE_MESSAGE = "the server could not be reached"
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "HOME")
_SMALL_UPLOAD_BYTES = 1 << 18
_LOCK = threading.Lock()
# S3's limits on a multipart upload.
MAX_PART_COUNT, MIN_PART_BYTES = 10_000, 5 * 2**20
# What obstore buffers by default: 12 concurrent parts of the minimum size.
_UPLOAD_BUFFER_BYTES = 12 * MIN_PART_BYTES
# Repeating a credential lookup that finds nothing takes at most this fraction of the time.
LOOKUP_TIME_FRACTION = 0.05
# obstore's errors for a response that is not the requested byte range; 416 is an empty file.
_RANGE_ERRORS = re.compile(r"RangeNotSupported|ContentRange|source: Header|status code: 416")


class _Connection(NamedTuple):
    """The clients for one bucket or host, and the obstore `arguments` that created them."""

    store: ObjectStore
    #: A client with a long read timeout, since obstore counts upload time towards it.
    uploader: ObjectStore
    arguments: dict[str, Any]
    timeout: float
    #: False if the server did not respond to the region lookup.
    is_region_known: bool
    #: The `time.monotonic()` at which to look up credentials again; infinite if none are missing.
    expires_at: float


_connections: dict[tuple[str, float, int], _Connection] = {}


def get_bucket(url: str) -> tuple[ObjectStore, str]:
    """Return this process's client for the bucket of `url`, and the object key."""
    root, key = split_url(url)
    return _get_connection(root).store, key


def get_prefixed_store(url: str) -> ObjectStore:
    """Return a client whose keys are relative to `url`."""
    root, key = split_url(url)
    return _create_store(f"{root}/{quote(key)}", _get_connection(root).arguments)


def _create_store(url: str, arguments: dict[str, Any]) -> ObjectStore:
    """Return the client for the scheme of `url`, with obstore's keyword `arguments`."""
    from obstore.store import HTTPStore, from_url

    # `from_url` gives the https URLs of cloud hosts to clients that send credentials.
    return HTTPStore.from_url(url, **arguments) if is_http(url) else from_url(url, **arguments)


def _get_connection(root: str, rejected: _Connection | None = None) -> _Connection:
    """Return the cached clients for `root`, or new ones if those are expired or `rejected`."""
    from dasklrr.blocks.dask_config import get_storage_timeout

    timeout = get_storage_timeout()
    settings = [item for item in os.environ.items() if item[0].startswith(_CLOUD_VARIABLES)]
    cache_key = root, timeout, hash(frozenset(settings))
    connection = _connections.get(cache_key)
    if connection and connection is not rejected and time.monotonic() < connection.expires_at:
        return connection
    with _LOCK:  # a credential lookup can be slow or prompt for an MFA code, so do it once
        if (latest := _connections.get(cache_key)) and latest is not connection:
            return latest
        connection = _create_connection(root, timeout)
        if connection.is_region_known:
            _connections[cache_key] = connection
        return connection


def _create_connection(root: str, timeout: float) -> _Connection:
    """Create the clients for the bucket or host `root`, with `timeout` in seconds."""
    options, retries = _build_timeout_options(timeout)
    arguments = {"client_options": options, "retry_config": retries}
    is_region_known, expires_at = True, inf
    if root.startswith("s3"):
        from dasklrr.io.s3 import resolve_bucket_config

        start = time.monotonic()
        bucket = resolve_bucket_config(root.partition("://")[2], timeout=timeout / 24)
        options |= bucket.client_options
        arguments, is_region_known = arguments | bucket.arguments, bucket.has_responded
        if bucket.lacks_credentials:
            expires_at = start + (time.monotonic() - start) / LOOKUP_TIME_FRACTION
    elif root.startswith("http://"):
        options["allow_http"] = True
    upload_options = options | {"read_timeout": options["timeout"]}
    store = _create_store(root, arguments)
    uploader = _create_store(root, arguments | {"client_options": upload_options})
    return _Connection(store, uploader, arguments, timeout, is_region_known, expires_at)


def _send_request[T](url: str, request: Callable[[_Connection, str], T]) -> T:
    """Return `request(connection, key)` for `url`.

    If it is denied and the last lookup found no credentials, repeat the lookup and the request.
    """
    from obstore.exceptions import PermissionDeniedError

    root, key = split_url(url)
    connection = _get_connection(root)
    try:
        return request(connection, key)
    except PermissionDeniedError:
        if connection.expires_at == inf:
            raise
    return request(_get_connection(root, rejected=connection), key)


def _build_timeout_options(timeout: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return obstore's `client_options` and `retry_config` for failure within `timeout` seconds.

    Retries last a quarter of `timeout`, and the read timeout is two thirds of it. A request that
    keeps transferring data has one hour. AWS_TIMEOUT overrides the last two limits.
    """
    from dask.utils import parse_timedelta

    read_seconds, total_seconds = 2 * timeout / 3, 3600.0
    if override := os.getenv("AWS_TIMEOUT"):
        try:
            read_seconds = total_seconds = parse_timedelta(override)
        except ValueError, KeyError, IndexError:
            total_seconds = 0
        if total_seconds <= 0:
            raise InputError(f"AWS_TIMEOUT must be a time such as 300s or 5m, not {override!r}")
    options = {
        "timeout": timedelta(seconds=total_seconds),
        "read_timeout": timedelta(seconds=read_seconds),
    }
    backoff = {
        "init_backoff": timedelta(seconds=timeout / 1200),
        "max_backoff": timedelta(seconds=timeout / 40),
        "base": 2,
    }
    retries = {"max_retries": 1000, "retry_timeout": timedelta(seconds=timeout / 4)}
    return options, retries | {"backoff": backoff}


def describe_obstore_error(error: BaseException) -> str | None:
    """Return the cause of `error`, or None if it is not a request error of obstore.

    Only the error code of a response is included, since the body can quote credentials.
    """
    error_name, text = type(error).__name__, str(error)
    if error_name == "PreconditionError":
        return CHANGED_MESSAGE
    if error_name not in ("PermissionDeniedError", "UnauthenticatedError", "GenericError"):
        return None
    code = re.search(r"<Code>(\w+)</Code>", text) or re.search(r"status code: ([\w ]+)", text)
    if error_name != "GenericError" or "403 Forbidden" in text:
        cause = f" ({code[1]})" if code else ""
        return f"access was denied{cause}; check that credentials are set, and have that right"
    if code:
        return f"the server answered {code[1]}"
    if re.search("TimedOut|timed out|Timeout", text):
        return f"{UNREACHABLE_MESSAGE} (timed out); on a slow connection, raise AWS_TIMEOUT"
    # The innermost error of the chain is the operating system's, such as "Connection refused".
    causes = re.findall(r'(?:message|error): "([^"\n]+)"|(InvalidCertificate\(\s*\w+)', text)
    cause = " ".join("".join(causes[-1]).replace("(", " ").split()) if causes else "no reply"
    return f"{UNREACHABLE_MESSAGE} ({cause[:100]}); check the endpoint"


def compute_part_size(byte_count: int) -> int:
    """Return the smallest part size in bytes at which S3 accepts an upload of `byte_count`."""
    return max(MIN_PART_BYTES, ceil(byte_count / MAX_PART_COUNT))


def put_object(url: str, content: bytes | IO[bytes], *, use_multipart: bool | None = None) -> None:
    """Upload `content` to `url`. A slow upload continues while the server responds to HEAD."""
    _send_request(url, partial(_upload_object, content=content, use_multipart=use_multipart))


def _upload_object(
    connection: _Connection, key: str, content: bytes | IO[bytes], use_multipart: bool | None
) -> None:
    """Write all of `content` to `key`; `use_multipart` is obstore's parameter."""
    from obstore.exceptions import PermissionDeniedError

    if isinstance(content, bytes):
        if (byte_count := len(content)) <= _SMALL_UPLOAD_BYTES:
            connection.store.put(key, content)
            return
    else:
        byte_count = content.seek(0, os.SEEK_END)
        content.seek(0)
    part_size = compute_part_size(byte_count)
    options: Any = {
        "use_multipart": use_multipart,
        "chunk_size": part_size,
        "max_concurrency": ceil(_UPLOAD_BUFFER_BYTES / part_size),
    }
    upload: Future[object] = Future()

    def run_upload() -> None:
        try:
            upload.set_result(connection.uploader.put(key, content, **options))
        except BaseException as error:
            upload.set_exception(error)

    threading.Thread(target=run_upload, daemon=True).start()  # a hung upload is abandoned
    while not wait([upload], connection.timeout / 12).done:
        with suppress(FileNotFoundError, PermissionDeniedError):
            connection.store.head(f"{key}.alive")  # servers lock the key that is being written
    upload.result()


def download_object(url: str) -> bytearray:
    """Return the whole content of the object at `url`."""
    return bytearray(_send_request(url, lambda connection, key: connection.store.get(key).bytes()))


def get_object_metadata(url: str) -> ObjectMeta:
    """Return the current size, modification time and ETag of the object at `url`."""
    from obstore.exceptions import PermissionDeniedError

    if is_http(url):
        return _probe_http_file(url)[0]
    try:
        return _send_request(url, lambda connection, key: connection.store.head(key))
    except PermissionDeniedError:  # only the response to a GET has an error code
        store, key = get_bucket(url)
        return store.get(key).meta


def _probe_http_file(url: str) -> tuple[ObjectMeta, Download | None]:
    """Return the metadata of `url`, and a copy unless it has range requests and a validator."""
    from obstore.exceptions import BaseError

    from dasklrr.io import downloads

    root, key = split_url(url)
    connection = _get_connection(root)
    try:
        metadata = connection.store.get(key, options={"range": (0, 1)}).meta
    except BaseError as error:
        if not _RANGE_ERRORS.search(str(error)):
            raise
    else:
        if metadata["e_tag"] or metadata["last_modified"] != downloads.UNKNOWN_TIME:
            downloads.set_download(url, None)
            return metadata, None
    read_timeout = connection.arguments["client_options"]["read_timeout"].total_seconds()
    download = downloads.refresh_download(url, read_timeout, connection.arguments["retry_config"])
    return download.metadata, download


class RemoteFile(io.RawIOBase):
    """One version of the object at `url`, read by range requests or from a `Download`."""

    def __init__(self, url: str) -> None:
        from dasklrr.io.downloads import get_download

        self._download = get_download(url) if is_http(url) else None
        if self._download:
            metadata = self._download.metadata
        elif is_http(url):
            metadata, self._download = _probe_http_file(url)
        else:
            metadata = get_object_metadata(url)
        self._store, self._key = get_bucket(url)
        self._size, self._position = metadata["size"], 0
        # A web server's ETag may be weak, and a weak ETag never satisfies If-Match.
        etag = None if is_http(url) else metadata["e_tag"]
        self._preconditions: Any = {"if_match": etag} if etag else {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        # Limiting the request size bounds the extra memory.
        n_bytes = max(0, min(len(view), self._size - self._position, 1 << 24))
        if n_bytes:
            view[:n_bytes] = memoryview(self._read_range(self._position, self._position + n_bytes))
            self._position += n_bytes
        return n_bytes

    def _read_range(self, start: int, stop: int) -> Buffer:
        if self._download:
            return self._download.read_range(start, stop)
        options = self._preconditions | {"range": (start, stop)}
        return self._store.get(self._key, options=options).bytes()
