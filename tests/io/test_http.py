"""Files are read from any web server that supports GET, and never from a stale copy."""

import io
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from obstore.store import HTTPStore

from dasklrr import pipeline
from dasklrr.blocks import RowBlocks
from dasklrr.errors import InputError, LimitError
from dasklrr.io import location, remote
from tests.support.servers import HOST, serve_in_thread

DATE = "Mon, 04 Jan 2027 00:00:00 GMT"


@pytest.fixture
def server():
    """Yield the mutable state of a web server that does not implement HEAD."""
    state = SimpleNamespace(files={}, headers={}, has_ranges=False, has_length=True, faults=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            byte_range, headers, status = self.headers["Range"], dict(state.headers), 200
            fault = state.faults.pop() if state.faults and not byte_range else None
            if (content := state.files.get(self.path[1:])) is None or fault == "503":
                return self.send_error(503 if fault else 404)
            if byte_range and state.has_ranges:
                if not content:
                    return self.send_error(416)
                first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
                status, content = 206, content[first : last + 1]
            if state.has_length:
                headers["Content-Length"] = len(content)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content[:-1] if fault == "truncated" else content)

    with serve_in_thread(ThreadingHTTPServer((HOST, 0), Handler)) as address:
        state.url = f"http://{address}"
        yield state


def read_file(url):
    location.list_files(url)
    with location.open_file(url) as file:
        return file.read()


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("has_length", [False, True])
@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"1"'}, {"Last-Modified": DATE}])
@pytest.mark.parametrize("content", [b"", b"0123456789" * 20_000], ids=["empty", "200kB"])
def test_file_is_read_from_any_server(server, has_ranges, has_length, headers, content):
    vars(server).update(has_ranges=has_ranges, has_length=has_length, headers=headers)
    server.files["a%20%C3%A9.csv"] = content
    assert read_file(f"{server.url}/a%20é.csv") == content
    assert location.list_files(f"{server.url}/missing.csv") == []


@pytest.mark.parametrize(
    ("has_ranges", "headers"),
    [(True, {}), (False, {}), (False, {"Last-Modified": DATE, "Date": DATE})],
)
def test_fingerprint_follows_content_without_validators(server, has_ranges, headers):
    server.has_ranges, server.headers, url = has_ranges, headers, f"{server.url}/a"
    server.files["a"] = b"old"
    fingerprint = location.compute_fingerprint(url)
    assert location.compute_fingerprint(url) == fingerprint
    with (
        pytest.raises(InputError, match="changed while"),
        location.require_unchanged(url, fingerprint),
    ):
        server.files["a"] = b"new"
    assert read_file(url) == b"new"


def test_download_is_reused_until_its_validator_changes(server):
    url = f"{server.url}/a"
    for etag, content, expected in [("1", b"a", b"a"), ("1", b"b", b"a"), ("2", b"b", b"b")]:
        server.headers["ETag"], server.files["a"] = f'"{etag}"', content
        assert read_file(url) == expected


def test_workers_do_not_read_an_earlier_download(server, client):
    def read_in_task(url):
        with location.open_file(url) as file:
            return [file.read()]

    url = f"{server.url}/a"
    for content in (b"old", b"new"):
        server.files["a"] = content
        location.compute_fingerprint(url)
        urls = RowBlocks.from_bounds([0, 1, 2]).with_blocks([url, url])
        assert urls.reduce(read_in_task) == [content] * 2


def test_rerun_reads_changed_data_and_labels(server, tmp_path):
    classes = np.arange(200) % 2
    server.files["labels.csv"] = b"row,label\n0,a\n1,b\n"
    for order in (np.arange(200), np.r_[0, 1, np.arange(199, 1, -1)]):
        features = np.random.default_rng(0).normal(size=(200, 2)) + 20 * np.eye(2)[classes[order]]
        np.save(content := io.BytesIO(), features)
        server.files["X.npy"] = content.getvalue()
        pipeline.label(
            f"{server.url}/X.npy",
            labels=f"{server.url}/labels.csv",
            out=tmp_path / "result.csv",
            representation="neighbors",
        )
        assert_array_equal(pd.read_csv(tmp_path / "result.csv")["label"] == "b", classes[order])


@pytest.mark.parametrize(("fault", "cause"), [("503", "503"), ("truncated", "before the end")])
def test_failed_download_is_retried_until_the_timeout(server, fault, cause):
    server.files["a"], server.faults = b"content", [fault]
    with dask.config.set({"dasklrr.storage-timeout": 4}):
        assert read_file(f"{server.url}/a") == b"content"
        server.faults = [fault] * 1000
        with pytest.raises(InputError, match=cause):
            read_file(f"{server.url}/a")


def test_error_names_unwritable_download_directory(server, tmp_path):
    server.files["a"], directory = b"content", str(tmp_path / "missing")
    with (
        dask.config.set({"temporary-directory": directory}),
        pytest.raises(LimitError, match=directory),
    ):
        read_file(f"{server.url}/a")


@pytest.mark.parametrize(
    "host",
    [
        "bucket.s3.amazonaws.com",
        "s3.eu-west-1.amazonaws.com",
        "account.blob.core.windows.net",
        "account.r2.cloudflarestorage.com",
    ],
)
def test_https_url_of_cloud_host_gets_plain_http_client(host):
    """Creating a client sends no request."""
    url = f"https://{host}/data/X.npy"
    assert type(location.get_bucket(url)[0]) is type(remote.get_prefixed_store(url)) is HTTPStore
