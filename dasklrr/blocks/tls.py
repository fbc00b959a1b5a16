"""A Dask preload that stops one failed TLS connection from closing the others.

Python leaves a failed connection's error in OpenSSL's queue, which all connections of a thread
share, and then reports it for healthy ones (https://github.com/python/cpython/issues/148594).
"""

import ssl
from contextlib import suppress
from typing import Any

from tornado.iostream import SSLIOStream

_close_fd = SSLIOStream.close_fd


def _close_and_clear_errors(stream: SSLIOStream) -> None:
    _close_fd(stream)
    with suppress(ssl.SSLError):  # Python clears the queue when it rejects a cipher
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


def dask_setup(server: Any) -> None:
    """Make every TLS stream clear OpenSSL's error queue on closing. Dask calls this hook."""
    SSLIOStream.close_fd = _close_and_clear_errors  # pyright: ignore[reportAttributeAccessIssue]
