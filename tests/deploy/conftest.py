import csv
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.servers import HOST, Server
from tests.support.synthetic import compute_clustering_accuracy


@pytest.fixture(scope="session")
def deploy_directory():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def require_programs():
    def require_programs(*programs):
        if missing := [name for name in programs if not shutil.which(name)]:
            pytest.skip(f"not installed: {', '.join(missing)}")

    return require_programs


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """Return a function that starts a server and waits for it. All end with the module."""
    logs, servers = tmp_path_factory.mktemp("logs"), []

    def start_server(argv, ready=lambda: True):
        servers.append(server := Server(argv, logs / f"{len(servers)}.log", ready))
        server.start()
        try:
            server.wait()
        except TimeoutError:
            pytest.fail(f"{argv[0]} did not start:\n{server.log.read_text()[-2000:]}")
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} <= {HOST}

    yield start_server
    for server in reversed(servers):
        server.kill()


@pytest.fixture
def small_job(tmp_path):
    """The arguments of a short job, and a function that returns its accuracy in percent."""
    y = np.arange(300) % 3
    np.save(tmp_path / "X.npy", np.random.default_rng(0).normal(size=(300, 3)) + 20 * np.eye(3)[y])
    argv = ["cluster", tmp_path / "X.npy", "--n-clusters", "3", "--quiet"]
    argv += ["--out", tmp_path / "out.csv", "--representation", "neighbors"]

    def compute_accuracy():
        with open(tmp_path / "out.csv") as file:
            return compute_clustering_accuracy(
                np.array([int(row["label"]) for row in csv.DictReader(file)]), y
            )

    return SimpleNamespace(argv=argv, compute_accuracy=compute_accuracy)


@pytest.fixture(scope="session")
def run_command():
    def run_command(*argv, **options):
        return subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)

    return run_command


@pytest.fixture(scope="session")
def parse_command():
    """Return a function that parses a container's command with that program's parser."""
    from distributed.cli import dask_scheduler, dask_worker

    from dasklrr.cli.arguments import parse_arguments

    def parse_command(argv):
        if argv[0] == "dasklrr":
            return parse_arguments(argv[1:])
        assert argv[0] == "dask"
        command = {"scheduler": dask_scheduler, "worker": dask_worker}[argv[1]].main
        options = command.make_context(argv[1], argv[2:]).params
        assert options["dashboard_address"].startswith("127.0.0.1:")
        return options

    return parse_command
