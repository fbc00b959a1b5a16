"""A cluster started by `--workers` is closed to every process outside the job."""

import asyncio
import socket
import ssl
import stat
from http.client import HTTPConnection
from pathlib import Path

import dask
import pytest
from distributed import Security, default_client
from distributed.comm import connect, get_address_host_port

from dasklrr.blocks.scratch import use_private_scratch_directory
from dasklrr.blocks.security import PreSharedKeySecurity
from dasklrr.cli.workers import start_executor


@pytest.fixture(scope="module")
def job_client(tmp_path_factory):
    parent = tmp_path_factory.mktemp("scratch")
    with dask.config.set({"temporary-directory": str(parent)}), start_executor(1, "500MB", None):
        yield default_client()
    assert list(parent.iterdir()) == []


async def request_identity(address, security):
    comm = await connect(address, **security.get_connection_args("client"))
    try:
        await comm.write({"op": "identity"})
        return await comm.read()
    finally:
        comm.abort()


@pytest.mark.parametrize("role", ["scheduler", "worker", "nanny"])
def test_client_without_the_key_is_rejected(job_client, role):
    ((worker, details),) = job_client.scheduler_info()["workers"].items()
    addresses = {"scheduler": job_client.scheduler.address, "nanny": details["nanny"]}
    address = addresses.get(role, worker)
    other_key = PreSharedKeySecurity().get_connection_args("client")["ssl_context"]
    no_key = ssl.create_default_context()
    no_key.check_hostname, no_key.verify_mode = False, ssl.CERT_NONE
    for context in (other_key, no_key):
        with (
            socket.create_connection(get_address_host_port(address)) as connection,
            pytest.raises((ssl.SSLError, ConnectionResetError)),
        ):
            context.wrap_socket(connection)
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), pytest.raises(OSError):  # noqa: PT011
        asyncio.run(request_identity(address.replace("tls://", "tcp://"), Security()))
    identity = asyncio.run(request_identity(address, job_client.security))
    assert identity["type"].lower() == role
    assert job_client.submit(abs, -1, pure=False).result() == 1


@pytest.mark.parametrize("path", ["/info/main/logs.html", "/json/identity.json", "/metrics", "/"])
def test_http_ports_serve_nothing(job_client, path):
    scheduler = job_client.scheduler_info()
    for server in (scheduler, *scheduler["workers"].values()):
        connection = HTTPConnection("127.0.0.1", server["services"]["dashboard"])
        connection.request("GET", path)
        assert connection.getresponse().status == 404
        connection.close()


def test_worker_directory_is_private(job_client):
    (worker,) = job_client.scheduler_info()["workers"].values()
    directory = Path(dask.config.get("temporary-directory"))
    assert Path(worker["local_directory"]).is_relative_to(directory)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_only_unlocked_scratch_directories_are_removed(tmp_path):
    config = {"temporary-directory": str(tmp_path)}
    with dask.config.set(config), use_private_scratch_directory():
        active = Path(dask.config.get("temporary-directory"), "dask-scratch-space")
        stale = tmp_path / "dasklrr-workers-killed/dask-scratch-space"
        active.mkdir()
        stale.mkdir(parents=True)
        with dask.config.set(config), use_private_scratch_directory():
            assert active.exists()
            assert not stale.parent.exists()
