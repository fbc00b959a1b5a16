"""Resolution, identity, fingerprints and atomic writes of local and remote files."""

import ntpath
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

from dasklrr import pipeline
from dasklrr.errors import InputError
from dasklrr.io import location, urls
from dasklrr.io.readers import find_format, open_features
from dasklrr.io.table import validate_output, write_table
from dasklrr.pipeline import ingestion


def test_resolve_location_normalizes_paths_and_urls():
    assert location.resolve_location("a b.csv") == os.path.join(os.getcwd(), "a b.csv")
    assert location.resolve_location("file:///data/a%20b.csv") == "/data/a b.csv"
    assert location.resolve_location(Path("s3://bucket/run.zarr/")) == "s3://bucket/run.zarr"
    assert location.resolve_location("abfs://box@account.test/a") == "abfs://box@account.test/a"
    with pytest.raises(InputError, match="not supported"):
        location.resolve_location("ftp://host.test/a.csv")


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/a.csv",
        "s3://key:12/hunter2@bucket/a.csv",
        "https://hunter2@host.test/a.csv",
        "https://key:12/hunter2@host.test/a.csv",
        "https://host.test/a.csv?X-Amz-Signature=hunter2",
        "ftp://key:hunter2@host.test/a.csv",
    ],
)
def test_url_with_secret_raises_without_quoting_it(url):
    with pytest.raises(InputError) as caught:
        location.resolve_location(url)
    assert "hunter2" not in str(caught.value)


def test_fingerprint_detects_rewrite_with_same_size_and_mtime(tmp_path):
    fingerprints = set()
    for name in "ab":
        (tmp_path / name).write_text(name)
        os.utime(tmp_path / name, ns=(0, 0))
    for name in "ab":
        os.replace(tmp_path / name, tmp_path / "data")
        fingerprints.add(location.compute_fingerprint(str(tmp_path / "data")))
    assert len(fingerprints) == 2


def test_remote_file_is_seekable_and_fingerprint_tracks_rewrites(s3):
    url, fingerprints = f"{s3}/a+b 100%#.bin", set()
    for seed in range(2):
        data = np.random.default_rng(seed).bytes(200_000)
        with location.open_atomic_writer(url) as file:
            file.write(data)
        with location.open_file(url) as file:
            assert file.read(10) == data[:10]
            assert file.seek(-100_000, os.SEEK_END) == 100_000
            assert file.read() == data[100_000:]
        fingerprints.add(location.compute_fingerprint(url))
    assert len(fingerprints) == 2
    assert [file.url for file in location.list_files(s3)] == [url]


def test_pickled_source_contains_no_credentials(s3):
    with location.open_atomic_writer(f"{s3}/a.npy") as file:
        np.save(file, np.eye(3))
    source = open_features(f"{s3}/a.npy")
    source.read(0, 3)
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickle.dumps(source)


def write_file(url, content):
    with location.open_atomic_writer(str(url)) as file:
        file.write(content)


@pytest.mark.parametrize("spelling", ["s3://{}//l.csv", "s3a://{}/l.csv", "S3://{}/x/.././l.csv/"])
def test_labels_on_s3_are_never_overwritten(s3, tmp_path, spelling):
    np.save(tmp_path / "x.npy", np.eye(4))
    write_file(f"{s3}/l.csv", b"id,label\n0,a\n1,b\n")
    spellings = f"{s3}/l.csv", spelling.format(s3.removeprefix("s3://"))
    for labels, out in (spellings, spellings[::-1]):
        with pytest.raises(InputError, match="would change the input"):
            pipeline.label(tmp_path / "x.npy", labels, out, tmp_path / "run.zarr")


def test_is_within_is_invariant_to_links_case_and_url_scheme(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "real/l.csv").write_text("a")
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "real/l.csv")
    for inner, outer in [
        (tmp_path / "link/l.csv", tmp_path / "real/l.csv"),
        (tmp_path / "hard.csv", f"file://{tmp_path}/real/l.csv"),
        (tmp_path / "link/new.zarr/a.csv", tmp_path / "real/new.zarr"),
        (tmp_path / "NE\u0301W.zarr/a.csv", tmp_path / "néw.zarr"),
        ("abfss://box@account.test/a/b", "az://box/a"),
        ("s3://b/a", "s3a://b"),
        ("https://HOST.test/a%20b.csv", "http://host.test/a b.csv"),
    ]:
        assert location.is_within(inner, outer)
    for inner, outer in [
        (tmp_path / "real", tmp_path / "real/l.csv"),
        (tmp_path / "new.zarr2", tmp_path / "new.zarr"),
        ("s3://b/a.csv", "s3://b/A.csv"),
        ("s3://b/ab", "s3://b/a"),
        ("gs://b/a", "s3://b/a"),
    ]:
        assert not location.is_within(inner, outer)


def test_symlink_target_of_input_directory_is_rejected_as_output(tmp_path):
    (tmp_path / "parts").mkdir()
    for name in ("a.parquet", "b.parquet"):
        write_table(validate_output(tmp_path / name), [pa.table({"id": [0]})])
    (tmp_path / "parts/0.parquet").symlink_to(tmp_path / "a.parquet")
    validate_output(tmp_path / "b.parquet", [tmp_path / "parts"])
    with pytest.raises(InputError, match="would change the input"):
        validate_output(tmp_path / "a.parquet", [tmp_path / "parts"])


@pytest.mark.parametrize("n_rows", [400, 300], ids=["same size", "shorter"])
@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x.csv"])
@pytest.mark.parametrize("storage", ["tmp_path", "s3"])
def test_input_replaced_during_ingest_raises_input_error(
    request, tmp_path, monkeypatch, storage, name, n_rows
):
    url, write_chunk = f"{request.getfixturevalue(storage)}/{name}", ingestion.write_chunk

    def write_input(value, n_rows):
        frame = pd.DataFrame(np.full((n_rows, 2), value), columns=["a", "b"])
        with location.open_atomic_writer(url) as file:
            if name == "x.npy":
                np.save(file, frame.to_numpy())
            else:
                frame.to_csv(file) if name == "x.csv" else frame.to_parquet(file, row_group_size=50)

    def replace_input_and_write_chunk(block, index, *args):
        if index == 0:
            write_input(2.5, n_rows)
        return write_chunk(block, index, *args)

    write_input(1.5, 400)
    monkeypatch.setattr(ingestion, "compute_block_rows", lambda *_: 50)
    monkeypatch.setattr(ingestion, "LOOK_AHEAD_VALUES", 1)
    monkeypatch.setattr(ingestion, "write_chunk", replace_input_and_write_chunk)
    with pytest.raises(InputError, match="changed while it was being read"):
        pipeline.ingest(url, tmp_path / "run.zarr")


def test_atomic_writer_keeps_old_content_on_failure_and_old_mode_on_success(tmp_path):
    (path := tmp_path / "a").write_text("old")
    path.chmod(0o600)
    with pytest.raises(TypeError):
        write_file(path, "not bytes")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    write_file(path, b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_reading_replaced_object_raises_input_error(s3):
    write_file(f"{s3}/a", b"1" * 200_000)
    with location.open_file(f"{s3}/a") as file:
        file.read(10)
        write_file(f"{s3}/a", b"2" * 200_000)
        with pytest.raises(InputError, match="changed while"), location.translate_io_errors(s3):
            file.read()


def test_windows_paths_are_resolved_and_listed(tmp_path, monkeypatch):
    """Emulate Windows' `os` module, with drive C: mapped to `tmp_path`."""

    def wrap_with_drive(function):
        return lambda path: function(path.replace("\\", "/").replace("C:", str(tmp_path), 1))

    path = SimpleNamespace(**vars(ntpath))
    path.isdir, path.exists = wrap_with_drive(os.path.isdir), wrap_with_drive(os.path.exists)
    windows = SimpleNamespace(**vars(os))
    windows.listdir, windows.stat = wrap_with_drive(os.listdir), wrap_with_drive(os.stat)
    windows.sep, windows.path = "\\", path
    zarr.create_array(tmp_path / "data/x", data=np.eye(2))
    for module in (location, urls):
        monkeypatch.setattr(module, "os", windows)
    assert location.resolve_location("C:/data/x/") == r"C:\data\x"
    assert location.resolve_location(r"s3:\bucket\a\b.csv") == "s3://bucket/a/b.csv"
    assert find_format(r"C:\data\x")[1] == ".zarr"


def test_fingerprint_ignores_operating_system_metadata_files(tmp_path):
    (tmp_path / "part.parquet").write_text("a")
    before = location.compute_fingerprint(str(tmp_path))
    for name in (".DS_Store", "._part.parquet", "Thumbs.db"):
        (tmp_path / name).write_text("b")
    assert location.compute_fingerprint(str(tmp_path)) == before


def test_crc32c_uses_c_implementation():
    """Some releases of google-crc32c fall back on Python, which is far too slow."""
    assert google_crc32c.implementation == "c"
