"""Mutual authentication for a local cluster, by TLS 1.3 with a pre-shared key (PSK)."""

import secrets
import ssl
from typing import Any

from distributed import Security

from dasklrr.blocks import tls


class PreSharedKeySecurity(Security):
    """Accepts only peers that hold this object's random key.

    Workers receive the key through the pipe that spawns them, so it is in no file, environment
    variable or command line. `Security.temporary` needs `cryptography` and writes its key to disk.
    """

    def __init__(self) -> None:
        super().__init__(require_encryption=True)
        self._key = secrets.token_bytes(32)

    def get_connection_args(self, role: str) -> dict[str, Any]:
        """Return the arguments of Dask's `connect`, which are the same for every `role`."""
        context = _create_context(ssl.PROTOCOL_TLS_CLIENT)
        context.set_psk_client_callback(lambda _hint: ("dasklrr", self._key))
        return {"ssl_context": context, "require_encryption": True}

    def get_listen_args(self, role: str) -> dict[str, Any]:
        """Return the arguments of Dask's `listen`, which are the same for every `role`."""
        context = _create_context(ssl.PROTOCOL_TLS_SERVER)
        context.set_psk_server_callback(lambda _identity: self._key)
        return {"ssl_context": context, "require_encryption": True}


def _create_context(protocol: Any) -> ssl.SSLContext:
    """Return a context for `protocol` that has no certificate and no CA, so requires a PSK."""
    tls.dask_setup(None)  # a rejected handshake must not close the job's own connections
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    return context
