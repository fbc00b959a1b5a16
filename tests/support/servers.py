"""Real MinIO, `dask scheduler` and `dask worker` processes on loopback, to kill or freeze."""

import os
import secrets
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest import mock

HOST = "127.0.0.1"
BUCKET = "runs"
START_MARKER = "-- starting --"


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], Any], description: str, timeout: float = 90) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError(f"timed out after {timeout} s waiting for {description}")


@contextmanager
def serve_in_thread(server):
    """Run a socket server in a thread; yield its host and port."""
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"{HOST}:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


def start_relay(port, rate=float("inf"), is_busy=lambda: False, tls=None):
    """Proxy `port` at `rate` bytes per second, with optional `tls`; answer 503 if `is_busy()`."""
    body = b"<Error><Code>SlowDown</Code></Error>"
    busy_response = (
        b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    )

    def forward_responses(upstream, client):
        with suppress(OSError):
            while data := upstream.recv(8192):
                time.sleep(len(data) / rate)
                client.sendall(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection((HOST, port)) as upstream:
                for connection in (self.request, upstream):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client = tls.wrap_socket(self.request, server_side=True) if tls else self.request
                threading.Thread(
                    target=forward_responses, args=[upstream, client], daemon=True
                ).start()
                while data := client.recv(1 << 16):
                    if is_busy():
                        return client.sendall(busy_response + body * (not data.startswith(b"HEAD")))
                    time.sleep(len(data) / rate)
                    upstream.sendall(data)

    return serve_in_thread(socketserver.ThreadingTCPServer((HOST, 0), Handler))


class Server:
    """A process that appends its output to `log`. It has started once `is_ready()` is true."""

    def __init__(self, argv: Sequence[Any], log: Path, is_ready: Callable[[], Any]) -> None:
        self.argv, self.log, self.is_ready = list(map(str, argv)), log, is_ready
        self.process: subprocess.Popen | None = None

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        if not self.is_running:
            with self.log.open("a") as log:
                print(START_MARKER, file=log, flush=True)
                self.process = subprocess.Popen(self.argv, stdout=log, stderr=log)

    def wait(self) -> None:
        wait_until(self.is_ready, self.log.stem)

    @contextmanager
    def freeze_process(self) -> Iterator[None]:
        """Stop the process with its connections open, as a hung machine would."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()


class LocalDeployment:
    """An S3 server with the bucket "runs", a scheduler, and workers of one thread each."""

    def __init__(self, directory: Path, n_workers: int) -> None:
        self.directory, self.s3_port, self.port = directory, find_free_port(), find_free_port()
        self.address, self.bucket = f"tcp://{HOST}:{self.port}", f"s3://{BUCKET}"
        (directory / "s3" / BUCKET).mkdir(parents=True, exist_ok=True)
        minio = [
            "minio",
            "server",
            directory / "s3",
            "--quiet",
            "--address",
            f"{HOST}:{self.s3_port}",
        ]
        self.minio = Server(minio, directory / "minio.log", self._is_s3_ready)
        dask = [sys.executable, "-m", "dask"]
        loopback_flags = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        self.scheduler = Server(
            [*dask, "scheduler", *loopback_flags, "--port", self.port],
            directory / "scheduler.log",
            lambda: socket.create_connection((HOST, self.port)).close() is None,
        )
        worker = [*dask, "worker", self.address, *loopback_flags, "--nthreads", 1, "--no-nanny"]
        worker += ["--local-directory", directory]
        self.workers = [
            Server(
                worker,
                log,
                lambda log=log: "Registered to" in log.read_text().rpartition(START_MARKER)[2],
            )
            for log in (directory / f"worker-{i}.log" for i in range(n_workers))
        ]
        #: While this is set, the S3 relay answers 503 SlowDown.
        self.throttled = threading.Event()
        self.servers = [self.minio, self.scheduler, *self.workers]

    def start(self) -> None:
        """Start whatever is not running, and wait for it."""
        stopped = [server for server in self.servers if not server.is_running]
        for server in stopped:
            server.start()
        for server in stopped:
            server.wait()

    def get_environment(self) -> dict[str, str]:
        user, password = secrets.token_hex(8), secrets.token_hex(16)
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
            **dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off"),
            **dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), user),
            **dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), password),
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.s3_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _is_s3_ready(self) -> bool:
        connection = HTTPConnection(HOST, self.s3_port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        finally:
            connection.close()


@contextmanager
def start_deployment(
    directory: Path, n_workers: int = 2, *, relayed: bool = False
) -> Iterator[LocalDeployment]:
    """Run a deployment, with this process and its children pointed at its S3 server only."""
    deployment = LocalDeployment(directory, n_workers)
    with (
        mock.patch.dict(os.environ, deployment.get_environment(), clear=True),
        ExitStack() as stack,
    ):
        if relayed:
            relay_address = stack.enter_context(
                start_relay(deployment.s3_port, is_busy=deployment.throttled.is_set)
            )
            os.environ["AWS_ENDPOINT_URL"] = f"http://{relay_address}"
        try:
            deployment.start()
            yield deployment
        finally:
            for server in deployment.servers:
                server.kill()
