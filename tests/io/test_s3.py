"""S3 settings resolve as in the AWS CLI, and requests fail within the configured timeout."""

import io
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import botocore.session
import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

from dasklrr.blocks import RowBlocks
from dasklrr.errors import InputError, StoreError
from dasklrr.io import location, remote
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.readers import open_features
from dasklrr.io.table import validate_output
from tests.support.servers import (
    BUCKET,
    HOST,
    LocalDeployment,
    find_free_port,
    serve_in_thread,
    start_relay,
)

X = np.arange(120_000.0).reshape(-1, 3)
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
REGION = "eu-north-1"
URL = f"s3://{BUCKET}/x.npy"


def write_array(url=URL):
    with location.open_atomic_writer(url) as file:
        np.save(file, X)


def assert_array_readable(url=URL):
    assert_array_equal(open_features(url).read(0, len(X)).X, X)


def get_read_error(url=URL):
    """Return the error message from reading `url`; assert that it is one line with no secret."""
    with pytest.raises(InputError) as caught:
        assert_array_readable(url)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield a MinIO server that enforces `REGION`, and that this module may suspend."""
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    deployment = LocalDeployment(tmp_path_factory.mktemp("regional"), n_workers=0)
    deployment.variables = {
        k: v for k, v in deployment.get_environment().items() if k.startswith(("AWS", "MINIO"))
    }
    try:
        with mock.patch.dict(os.environ, deployment.variables, MINIO_SITE_REGION=REGION):
            deployment.minio.start()
            deployment.minio.wait()
            write_array()
        yield deployment
    finally:
        deployment.minio.kill()


@pytest.fixture
def env(server):
    with mock.patch.dict(os.environ, server.variables):
        yield os.environ


@pytest.mark.parametrize("region", [None, "us-west-2", REGION])
def test_bucket_region_is_detected(env, region):
    env.update({"AWS_REGION": region} if region else {})
    write_array(f"{URL}.{region}.npy")
    assert_array_readable(f"{URL}.{region}.npy")


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"])
def test_alternative_endpoint_variables_override_the_config_file(env, name, tmp_path):
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = http://{HOST}:9\n")
    env["AWS_CONFIG_FILE"], env[name] = str(tmp_path / "config"), env.pop("AWS_ENDPOINT_URL")
    assert_array_readable()


@pytest.mark.parametrize("profile", ["default", "work", "program"])
def test_profile_in_home_directory_supplies_credentials_and_endpoint(env, tmp_path, profile):
    (key, secret), endpoint = map(env.pop, KEYS), env.pop("AWS_ENDPOINT_URL")
    process_output = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}
    (tmp_path / "reply.json").write_text(json.dumps(process_output))
    (tmp_path / ".aws").mkdir()
    config = f"[{'profile ' * (profile != 'default')}{profile}]\nendpoint_url = {endpoint}\n"
    if profile == "program":
        config += f"credential_process = cat {tmp_path}/reply.json\n"
    else:
        keys = f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
        (tmp_path / ".aws/credentials").write_text(keys)
    (tmp_path / ".aws/config").write_text(config)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        env.pop(name, None)
    env.update(HOME=str(tmp_path), **({} if profile == "default" else {"AWS_PROFILE": profile}))
    assert_array_readable()


@pytest.fixture
def metadata_service(env):
    """Serve the keys as an instance role on loopback; yield the service's state."""
    key, secret = map(env.pop, KEYS)
    role = {"AccessKeyId": key, "SecretAccessKey": secret, "Token": "", "Code": "Success"}
    role["Expiration"] = "2999-01-01T00:00:00Z"
    state = SimpleNamespace(status=200, request_count=0)

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            state.request_count += 1
            self.send_response(state.status)
            self.end_headers()
            self.wfile.write(json.dumps(role).encode() if self.path.endswith("role") else b"role")

        do_PUT = do_GET

    with serve_in_thread(ThreadingHTTPServer((HOST, 0), Metadata)) as address:
        env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = env["AWS_METADATA_ENDPOINT"] = (
            f"http://{address}"
        )
        env["AWS_EC2_METADATA_DISABLED"] = "false"
        try:
            yield state
        finally:
            env["AWS_EC2_METADATA_DISABLED"] = "true"


def test_instance_role_supplies_credentials(metadata_service):
    assert_array_readable()


@pytest.mark.parametrize("request_object", [assert_array_readable, write_array])
def test_denied_request_repeats_failed_role_lookup(metadata_service, monkeypatch, request_object):
    monkeypatch.setattr(remote, "LOOKUP_TIME_FRACTION", 1e-9)
    metadata_service.status = 503
    assert "access was denied" in get_read_error()
    metadata_service.status = 200
    request_object()


def test_failed_role_lookup_expires(metadata_service, monkeypatch):
    monkeypatch.setattr(remote, "LOOKUP_TIME_FRACTION", 1)
    metadata_service.status = 503
    with pytest.raises(StoreError, match="access was denied"):
        StorageDirectory(f"s3://{BUCKET}").read("x.npy")
    metadata_service.status = 200
    assert StorageDirectory(f"s3://{BUCKET}").read("x.npy").endswith(X.tobytes())


def test_anonymous_reads_share_one_role_lookup(
    public_bucket, admin_client, metadata_service, monkeypatch
):
    monkeypatch.setattr(remote, "LOOKUP_TIME_FRACTION", 1e-9)
    np.save(content := io.BytesIO(), X)
    admin_client.put_object(Bucket="open", Key="anonymous.npy", Body=content.getvalue())
    metadata_service.status = 404
    location.get_bucket("s3://open")
    request_count = metadata_service.request_count
    assert_array_readable("s3://open/anonymous.npy")
    assert metadata_service.request_count == request_count > 0


@pytest.mark.parametrize("byte_count", [0, 10_000 * 5 * 2**20 + 1, 60 * 10**9, 5 * 2**40])
def test_part_size_is_within_s3_limits(byte_count):
    part_size = remote.compute_part_size(byte_count)
    assert 5 * 2**20 <= part_size <= 5 * 2**30
    assert part_size * 10_000 >= byte_count


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
@pytest.mark.parametrize(("max_part_count", "expected_count"), [(10_000, 4), (2, 2)])
def test_multipart_upload_respects_part_limit(
    admin_client, monkeypatch, wrap, max_part_count, expected_count
):
    monkeypatch.setattr(remote, "MAX_PART_COUNT", max_part_count)
    content = np.random.default_rng(0).bytes(16 * 2**20 + 1)
    remote.put_object(f"s3://{BUCKET}/multipart", wrap(content))
    response = admin_client.get_object(Bucket=BUCKET, Key="multipart")
    assert response["ETag"].endswith(f'-{expected_count}"')
    assert response["Body"].read() == content


@pytest.mark.parametrize(
    ("config", "expected_seconds"),
    [
        ({"dasklrr.patience": "12h"}, 30),
        ({"dasklrr.patience": 8}, 2),
        ({"dasklrr.storage-timeout": 8}, 2),
        ({"dasklrr.patience": "12h", "dasklrr.storage-timeout": "20m"}, 300),
    ],
)
def test_storage_timeout_bounds_retries_independently_of_cluster_timeout(
    each_executor, config, expected_seconds
):
    def get_retry_seconds(url):
        return location.get_bucket(url)[0].retry_config["retry_timeout"].total_seconds()

    with dask.config.set(config):
        urls = RowBlocks.from_bounds([0, 1]).with_blocks([f"http://{HOST}:9"])
        assert urls.reduce(get_retry_seconds) == expected_seconds


@pytest.fixture
def admin_client(env):
    return botocore.session.Session().create_client("s3", REGION)


@pytest.fixture
def public_bucket(admin_client):
    """Create the bucket "open", which allows anonymous reads."""
    with suppress(admin_client.exceptions.BucketAlreadyOwnedByYou):
        admin_client.create_bucket(
            Bucket="open", CreateBucketConfiguration={"LocationConstraint": REGION}
        )
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [statement | {"Resource": "arn:aws:s3:::open/*"}],
    }
    admin_client.put_bucket_policy(Bucket="open", Policy=json.dumps(policy))


def test_http_url_is_percent_decoded_and_detected_as_the_same_object(env, public_bucket):
    write_array("s3://open/my é.npy")
    assert_array_readable(f"{env['AWS_ENDPOINT_URL']}/open/my%20%C3%A9.npy")
    with pytest.raises(InputError, match="would change the input"):
        validate_output(
            "s3://open/my é.npy", [f"{env['AWS_ENDPOINT_URL']}/open/my é.npy"], [".npy"]
        )


@pytest.mark.parametrize("name", ["parts", "a.zarr"])
def test_directory_marker_objects_are_ignored(admin_client, tmp_path, name):
    if name == "parts":
        pd.DataFrame(X, columns=[*"abc"]).assign(label="x").to_parquet(
            tmp_path / name, partition_cols=["label"]
        )
    else:
        zarr.create_array(tmp_path / name, data=X)
    for path in tmp_path.rglob("*"):
        key = str(path.relative_to(tmp_path)) + "/" * path.is_dir()
        admin_client.put_object(
            Bucket=BUCKET, Key=key, **({} if path.is_dir() else {"Body": path.read_bytes()})
        )
    assert_array_readable(f"s3://{BUCKET}/{name}/")


def test_public_bucket_is_readable_without_credentials(env, public_bucket):
    write_array("s3://open/x.npy")
    env["AWS_SECRET_ACCESS_KEY"], env["AWS_SKIP_SIGNATURE"] = "hunter2", "true"
    assert_array_readable("s3://open/x.npy")
    for name in (*KEYS, "AWS_SKIP_SIGNATURE"):
        del env[name]
    assert_array_readable("s3://open/x.npy")
    assert "(AccessDenied); check that credentials are set" in get_read_error()


def test_private_certificate_authority_requires_ca_bundle(server, env, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""{request} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {request} -subj /CN=s3 -keyout s3.key -out s3.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "s3.pem", tmp_path / "s3.key")
    with start_relay(server.s3_port, tls=tls) as address:
        env["AWS_ENDPOINT_URL"] = f"https://{address}"
        assert "certificate verify failed" in (message := get_read_error())
        assert "AWS_CA_BUNDLE" in message
        env["AWS_CA_BUNDLE"] = str(tmp_path / "ca.pem")
        assert_array_readable()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "access was denied (SignatureDoesNotMatch)"),
        ("AWS_ACCESS_KEY_ID", "hunter2", "access was denied (InvalidAccessKeyId)"),
        ("AWS_ACCESS_KEY_ID", "hunter2\n", "access key id has a line break"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2\r\n", "secret access key has a line break"),
        ("AWS_SESSION_TOKEN", "hunter2\n", "session token has a line break"),
        ("AWS_REGION", "eu-north-1\n", "region"),
        ("AWS_PROFILE", "absent", "profile (absent) could not be found"),
        ("AWS_CA_BUNDLE", "/absent.pem", "cannot read the CA bundle /absent.pem"),
        ("AWS_TIMEOUT", "soon", "AWS_TIMEOUT must be a time"),
        ("AWS_ENDPOINT_URL", f"{HOST}:9", "must be a URL such as https://"),
        ("AWS_ENDPOINT_URL", "localhost:9", "must be a URL such as https://"),
        ("AWS_ENDPOINT_URL", f"me:hunter2@{HOST}:9", "must be a URL such as https://"),
        ("AWS_ENDPOINT_URL", f"http://{HOST}:9\n", "endpoint"),
        pytest.param(
            "AWS_ENDPOINT_URL",
            f"http://{HOST}:{find_free_port()}",
            "(Connection refused)",
            id="closed port",
        ),
    ],
)
def test_invalid_aws_setting_error_names_the_cause(env, name, value, cause):
    env[name] = value
    with dask.config.set({"dasklrr.patience": 2}):
        assert cause in get_read_error()


def test_invalid_key_bucket_or_secret_error_names_the_cause(env):
    assert "does not exist" in get_read_error(f"{URL}.missing.npy")
    assert "NoSuchBucket" in get_read_error("s3://no-such-bucket/a.csv")
    assert "line break" in get_read_error(f"{URL}\n")
    env["AWS_SECRET_ACCESS_KEY"] = "hunter2"
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        validate_output(f"{URL}.csv")


def test_slow_transfer_is_limited_only_by_aws_timeout(server, env):
    """The 960 kB take two seconds at 4 Mbit/s."""
    with start_relay(server.s3_port, rate=500_000) as address:
        env["AWS_ENDPOINT_URL"], env["AWS_REGION"] = f"http://{address}", REGION
        with dask.config.set({"dasklrr.patience": 1.6}):
            StorageDirectory(f"s3://{BUCKET}/slow").write("x.npy", X.tobytes())
            assert_array_readable()
            env["AWS_TIMEOUT"] = "400ms"
            assert "timed out" in get_read_error()


def test_throttled_request_is_retried_for_a_quarter_of_the_timeout(server, env):
    busy_until = float("inf")
    with start_relay(server.s3_port, is_busy=lambda: time.monotonic() < busy_until) as address:
        env["AWS_ENDPOINT_URL"], env["AWS_REGION"] = f"http://{address}", REGION
        with dask.config.set({"dasklrr.patience": 1}), pytest.raises(InputError, match="SlowDown"):
            validate_output(f"{URL}.csv")
        busy_until = time.monotonic() + 2
        with dask.config.set({"dasklrr.patience": 12}):
            assert_array_readable()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
@pytest.mark.parametrize("action", ["read", "write"])
def test_s3_request_raises_input_error_within_timeout_when_server_hangs(server, env, action):
    with dask.config.set({"dasklrr.patience": 3}):
        source = open_features(URL)
        server.minio.process.send_signal(signal.SIGSTOP)
        try:
            start = time.monotonic()
            with pytest.raises(InputError, match="timed out"):
                list(source.iter_batches(1000)) if action == "read" else write_array(f"{URL}.hung")
            assert time.monotonic() - start < 3.5
        finally:
            server.minio.process.send_signal(signal.SIGCONT)
        assert_array_readable()
