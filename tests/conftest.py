import os
import shutil
import uuid
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings

from tests.support.servers import BUCKET, LocalDeployment
from tests.support.synthetic import make_subspaces, write_labels

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

NO_AWS = {
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}


def pytest_configure():
    """Keep the tests and their child processes from the user's AWS settings, and from AWS."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(NO_AWS)


@pytest.fixture(scope="session")
def local_cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(local_cluster):
    """Run the test's passes on two worker processes."""
    from distributed import Client

    with Client(local_cluster) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def each_executor(request):
    """Run the test once in this process and once on a cluster."""
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Start an S3 server on loopback; yield its clients' environment."""
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    site = LocalDeployment(tmp_path_factory.mktemp("minio"), n_workers=0)
    environment = site.get_environment()
    try:
        with mock.patch.dict(os.environ, environment, clear=True):
            site.minio.start()
        site.minio.wait()
        yield {name: value for name, value in environment.items() if name.startswith("AWS_")}
    finally:
        site.minio.kill()


@pytest.fixture
def s3(minio, monkeypatch):
    """Point this process at the test server alone; return the URL of an empty prefix there."""
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def s3_upload(s3):
    """Return a function that copies a file or directory to a URL and returns the URL."""
    from dasklrr.io import location

    def upload_files(path, url):
        for file in location.list_files(str(path)):
            target = url + file.url.removeprefix(str(path))
            with open(file.url, "rb") as source, location.open_atomic_writer(target) as copy:
                shutil.copyfileobj(source, copy)
        return url

    return upload_files


@pytest.fixture
def files(tmp_path):
    """300 rows near three subspaces with 30 labels, and the paths of a job's results."""
    X, y = make_subspaces(300, 12, n_classes=3, dimension=3, noise=0.2)
    np.save(tmp_path / "X.npy", X)
    write_labels(tmp_path / "y.csv", y, np.arange(30))
    names = {"data": "X.npy", "labels": "y.csv", "out": "out.csv", "store": "out.zarr"}
    return SimpleNamespace(X=X, y=y, **{key: tmp_path / name for key, name in names.items()})
