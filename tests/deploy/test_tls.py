"""The certificates, on a real scheduler and workers."""

import socket
import sys

import pytest

from tests.support.commands import DASKLRR
from tests.support.servers import HOST, find_free_port


@pytest.fixture(scope="module")
def tls_directory(require_programs, run_command, deploy_directory, tmp_path_factory):
    require_programs("openssl")
    directory = tmp_path_factory.mktemp("tls") / "the cluster's keys"
    assert run_command(deploy_directory / "make-certificates.sh", directory).returncode == 0
    return directory


@pytest.fixture(scope="module")
def address(tls_directory, start_server):
    port = find_free_port()
    dask = ["env", f"DASK_CONFIG={tls_directory}/dask.yaml", sys.executable, "-m", "dask"]
    loopback_flags = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
    worker = [
        *dask,
        "worker",
        f"tls://{HOST}:{port}",
        *loopback_flags,
        "--nthreads",
        1,
        "--no-nanny",
    ]
    for _ in range(2):
        start_server([*worker, "--local-directory", tls_directory.parent])
    start_server(
        [*dask, "scheduler", *loopback_flags, "--protocol", "tls", "--port", port],
        lambda: socket.create_connection((HOST, port)).close() is None,
    )
    return f"{HOST}:{port}"


def test_certificates_are_private_valid_and_never_overwritten(
    tls_directory, run_command, deploy_directory
):
    files = {path: path.read_bytes() for path in tls_directory.iterdir()}
    assert not any(path.stat().st_mode & 0o077 for path in [tls_directory, *files])
    assert [path.name for path, text in files.items() if b"PRIVATE KEY" in text] == ["key.pem"]
    strict = run_command(
        "openssl", "verify", "-x509_strict", "-CAfile", "ca.pem", "cert.pem", cwd=tls_directory
    )
    assert strict.returncode == 0, strict.stderr
    assert (
        "already holds"
        in run_command(deploy_directory / "make-certificates.sh", tls_directory).stderr
    )
    assert files == {path: path.read_bytes() for path in tls_directory.iterdir()}


def test_job_runs_over_tls(address, tls_directory, run_command, small_job):
    config = f"DASK_CONFIG={tls_directory}/dask.yaml"
    result = run_command(
        "env", config, *DASKLRR, *small_job.argv, "--scheduler", f"tls://{address}"
    )
    assert result.returncode == 0, result.stderr
    assert small_job.compute_accuracy() == 100


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_client_without_cluster_key_gets_one_line_error(
    scheme, address, tls_directory, run_command, deploy_directory, small_job, tmp_path
):
    settings = ["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=1s"]
    if scheme == "tls":  # it trusts the cluster, but holds another cluster's key
        run_command(
            deploy_directory / "make-certificates.sh", other := tmp_path / "other", check=True
        )
        (other / "ca.pem").write_bytes((tls_directory / "ca.pem").read_bytes())
        settings.append(f"DASK_CONFIG={other}/dask.yaml")
    result = run_command(
        "env", *settings, *DASKLRR, *small_job.argv, "--scheduler", f"{scheme}://{address}"
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot connect")
    assert result.stderr.count("\n") == 1
