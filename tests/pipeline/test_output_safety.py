"""Outputs lose no edits, are as private as the inputs, and leave no temporary files."""

import gzip
import http.client
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import anndata
import dask
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse as sp

from dasklrr import pipeline
from dasklrr.cli.report import write_report
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io import location, staging
from dasklrr.io.overwriting import OverwriteGuard
from dasklrr.io.permissions import Permissions
from dasklrr.io.table import validate_output, write_table
from tests.support.synthetic import make_subspaces, write_labels

SETTINGS = {"representation": "neighbors", "scaling": "unit", "n_neighbors": 10, "refine": False}
PARTS = "parts.parquet"
NAMES = ["t.csv", "t.parquet", PARTS, "t.h5ad", "t.xlsx"]
TABLE = pa.table({"id": ["0"], "label": ["a"]})


def write_inputs(directory):
    X, y = make_subspaces(300, 12, n_classes=3, dimension=3, noise=0.2)
    job = SimpleNamespace(
        data=directory / "X.h5ad", labels=directory / "y.csv", store=directory / "run.zarr"
    )
    anndata.AnnData(X).write_h5ad(job.data)
    write_labels(job.labels, y, np.arange(30))
    write_labels(directory / "audit.csv", y, np.arange(100, 200))
    return job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = write_inputs(directory := tmp_path_factory.mktemp("job"))
    pipeline.label(job.data, job.labels, directory / "run.csv", **SETTINGS)
    return job


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path)


def write_output(job, url, progress=None):
    if str(url).endswith(".xlsx"):
        return pipeline.suggest(job.store, 5, url)
    with dask.config.set({"dasklrr.one-file-rows": 1 if str(url).endswith(PARTS) else "inf"}):
        return pipeline.predict(job.data, job.store, url, progress=progress)


def read_files(url):
    contents = {}
    for file in location.list_files(str(url)):
        with location.open_file(file.url) as content:
            contents[file.url] = content.read()
    return contents


def list_names(directory):
    if not location.is_remote(str(directory)):
        return set(os.listdir(directory))
    return {file.url[len(directory) + 1 :].split("/")[0] for file in location.list_files(directory)}


def write_file(url, content):
    with location.open_atomic_writer(url) as file:
        file.write(content)


def invert_one_bit(url):
    name, content = read_files(url).popitem()
    write_file(name, content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])


@pytest.mark.parametrize("name", NAMES)
def test_unedited_output_is_replaced_and_edited_output_is_preserved(job, directory, name):
    for _ in range(2):
        write_output(job, url := f"{directory}/{name}")
    assert list_names(directory) == {name, f".{name}.dasklrr"}
    invert_one_bit(url)
    edited = read_files(directory)
    with pytest.raises(InputError, match=r"was modified.*another --out.*, or remove it"):
        write_output(job, url)
    assert read_files(directory) == edited


@pytest.mark.parametrize("name", NAMES[:4])
def test_edit_during_the_job_is_preserved(job, directory, name):
    write_output(job, url := f"{directory}/{name}")
    edited = {}

    def update_output(event):
        if not edited:
            invert_one_bit(url)
            edited.update(read_files(url))

    with pytest.raises(InputError, match="was modified"):
        write_output(job, url, update_output)
    assert read_files(url) == edited
    assert list_names(directory) == {name, f".{name}.dasklrr"}


def test_every_command_replaces_an_unedited_result_and_keeps_corrections(job, tmp_path):
    out, store = tmp_path / "result.csv", tmp_path / "run.zarr"
    commands = [
        lambda: pipeline.cluster(job.data, 3, out, store, **SETTINGS),
        lambda: (
            shutil.rmtree(store) or pipeline.label(job.data, job.labels, out, store, **SETTINGS)
        ),
        lambda: pipeline.propagate(store, out=out),
        lambda: pipeline.evaluate(job.store, job.data.with_name("audit.csv"), out=out),
        lambda: pipeline.predict(job.data, job.store, out),
    ]
    for run_command in commands:
        assert run_command()["out"] == str(out)
    table = pd.read_csv(out).assign(notes="checked")
    table.loc[:49, "label"] = table.label[50]
    table.to_csv(out, index=False)
    commands[1] = lambda: pipeline.label(job.data, job.labels, out, store, **SETTINGS)
    commands.append(lambda: pipeline.suggest(store, 5, out))
    for run_command in commands:
        with pytest.raises(InputError, match="pass it as --labels with another --out"):
            run_command()
    assert pd.read_csv(out).equals(table)


def test_guard_error_states_how_to_use_corrected_rows_as_labels(job, tmp_path):
    write_output(job, out := tmp_path / "result.csv")
    table = pd.read_csv(out, dtype=str)
    table.loc[:9, "status"] = "given"
    table.loc[:9, "label"] = ["a", "b"] * 5
    table.to_csv(out, index=False)
    with pytest.raises(InputError, match="set the status of each corrected row to 'given'"):
        write_output(job, out)
    with pytest.warns(DasklrrWarning, match="290 inferred labels"):
        pipeline.label(job.data, out, tmp_path / "new.csv", **SETTINGS)
    assert pd.read_csv(tmp_path / "new.csv").label[:10].tolist() == ["a", "b"] * 5


def test_column_added_to_anndata_output_is_preserved(job, tmp_path):
    write_output(job, out := tmp_path / "t.h5ad")
    with h5py.File(out, "r+") as root:
        anndata.io.write_elem(root["obs"], "notes", np.arange(300))
    with pytest.raises(InputError, match="was modified"):
        write_output(job, out)


@pytest.mark.parametrize("name", ["t.csv", PARTS])
def test_crash_after_recording_checksum_does_not_block_rerun(job, directory, name, monkeypatch):
    def prepare_and_crash(guard, checksums):
        prepare_replacement(guard, checksums)
        raise KeyboardInterrupt

    prepare_replacement, url = OverwriteGuard.prepare_replacement, f"{directory}/{name}"
    write_table(validate_output(url), [TABLE])
    with monkeypatch.context() as patch:
        patch.setattr(OverwriteGuard, "prepare_replacement", prepare_and_crash)
        with pytest.raises(KeyboardInterrupt):
            write_output(job, url)
    assert write_output(job, url)["n_rows"] == 300


@pytest.mark.parametrize("name", NAMES)
def test_output_without_checksum_is_moved_to_backup(job, directory, name):
    write_output(job, url := f"{directory}/{name}")
    write_file(f"{directory}/.{name}.dasklrr", b"")
    old_contents = list(read_files(url).values())
    with pytest.warns(DasklrrWarning, match="no recorded checksum") as caught:
        write_output(job, url)
    backup_url = str(caught[0].message).rpartition(" ")[2]
    assert list(read_files(backup_url).values()) == old_contents
    write_output(job, url)
    assert len(list_names(directory)) == 3


def test_result_of_release_0_2_0_is_moved_to_backup(job, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "store/archives/0.2.0.tar.xz") as archive:
        archive.extract("default.csv", tmp_path)
    old_content = (out := tmp_path / "default.csv").read_bytes()
    with pytest.warns(DasklrrWarning, match="no recorded checksum"):
        write_output(job, out)
    assert [path.read_bytes() for path in tmp_path.glob("default.backup-*.csv")] == [old_content]


def test_report_replaces_only_a_report(job, tmp_path):
    write_report(job.store, out := tmp_path / "report.html")
    (tmp_path / ".report.html.dasklrr").unlink()
    with pytest.warns(DasklrrWarning, match="no recorded checksum"):
        write_report(job.store, out)
    (other := tmp_path / "index.html").write_text("<p>mine</p>")
    with pytest.raises(InputError, match="is not an output"):
        write_report(job.store, other)


@contextmanager
def use_fault_proxy(request_pattern, status):
    """Answer S3 requests that match `request_pattern` with `status`, and forward the others."""
    endpoint = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if re.match(request_pattern, f"{self.command} {self.path}"):
                return self.send_error(status)
            with closing(http.client.HTTPConnection(endpoint)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(response.read())

        do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.MonkeyPatch.context() as patch, dask.config.set({"dasklrr.patience": 2}):
                patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
                yield
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize(
    ("name", "request_pattern"),
    [
        ("t.csv", r"(HEAD|GET) \S*/t\.csv$"),
        ("t.csv", r"GET \S*/t\.csv$"),
        ("t.csv", r"GET \S*\.dasklrr$"),
        ("t.h5ad", r"GET \S*/t\.h5ad$"),
        (PARTS, r"GET \S*list-type"),
        (PARTS, r"GET \S*-0+\.parquet$"),
    ],
)
def test_unverifiable_s3_output_is_preserved(job, s3, name, request_pattern, status):
    write_output(job, url := f"{s3}/{name}")
    invert_one_bit(url)
    edited = read_files(s3)
    with (
        use_fault_proxy(request_pattern, status),
        pytest.raises(InputError, match=r"cannot read .*(denied|answered 503)"),
    ):
        write_output(job, url)
    assert read_files(s3) == edited


@pytest.mark.parametrize("name", NAMES)
def test_unreadable_local_output_is_preserved(job, tmp_path, name, monkeypatch):
    """File modes do not restrict root, so the error is injected."""

    def open_or_deny(url):
        if url.startswith(str(out)):
            raise PermissionError(13, "Permission denied")
        return open_file(url)

    write_output(job, out := tmp_path / name)
    before, open_file = location.compute_fingerprint(str(tmp_path)), location.open_file
    monkeypatch.setattr(location, "open_file", open_or_deny)
    with pytest.raises(InputError, match=r"cannot read .*Permission denied"):
        write_output(job, out)
    assert location.compute_fingerprint(str(tmp_path)) == before


@pytest.fixture
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def collect_modes(directory):
    """Return the group's and others' bits, without the execute bits, of all below `directory`."""
    return {path.stat().st_mode & 0o066 for path in directory.rglob("*") if path.name != "lock"}


@pytest.mark.usefixtures("default_umask")
@pytest.mark.parametrize(
    ("input_name", "mode", "has_workers"),
    [("data", 0o600, True), ("labels", 0o640, False), ("data", 0o644, False)],
)
def test_store_and_outputs_are_as_private_as_the_inputs(
    tmp_path, request, input_name, mode, has_workers
):
    if has_workers:
        request.getfixturevalue("client")
    job, directory, modes = write_inputs(tmp_path), tmp_path / "results", set()
    getattr(job, input_name).chmod(mode)
    directory.mkdir()
    job.store = directory / "run.zarr"
    pipeline.label(job.data, job.labels, directory / "run.csv", **SETTINGS)
    job.labels.unlink()  # readers take the bound from the store
    for name in NAMES:
        write_output(job, directory / name, lambda _: modes.update(collect_modes(directory)))
    write_report(job.store, directory / "report.html")
    assert modes | collect_modes(directory) == {mode & 0o066}


@pytest.mark.usefixtures("default_umask")
def test_more_private_input_restricts_existing_store_and_table(tmp_path):
    job, out = write_inputs(tmp_path), tmp_path / "results/run.csv"
    for mode in (0o644, 0o640, 0o600):
        job.labels.chmod(mode)
        pipeline.label(job.data, job.labels, out, **SETTINGS)
        assert collect_modes(out.parent) == {mode & 0o066}


@pytest.mark.usefixtures("default_umask")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign any group")
def test_group_access_is_limited_to_the_group_of_the_inputs(tmp_path):
    job, out = write_inputs(tmp_path), tmp_path / "results/run.csv"
    job.data.chmod(0o640)
    os.chown(job.data, -1, 1234)
    pipeline.label(job.data, job.labels, out, **SETTINGS)
    assert {path.stat().st_gid for path in out.parent.rglob("*")} == {1234}
    assert collect_modes(out.parent) == {stat.S_IRGRP}
    job.labels.chmod(0o640)  # of another group
    pipeline.label(job.data, job.labels, out, **SETTINGS)
    assert collect_modes(out.parent) == {0}


@contextmanager
def run_stalled_writer(url):
    """Yield a process that has staged data for `url`, and waits before it commits."""
    code = f"""
import sys, pyarrow as pa
from dasklrr.io.table import validate_output, write_part
from dasklrr.io.table_parts import open_part_staging
output = validate_output({url!r})
def wait_for_kill():
    print("staged", flush=True)
    sys.stdin.read()
if output.url.endswith(".csv"):
    with output.open_writer() as file:
        file.write(b"id")
        wait_for_kill()
with open_part_staging(output.url, output.permissions) as staging:
    write_part(staging.get_part_url(0), pa.table({{"id": [0]}}))
    wait_for_kill()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        try:
            assert process.stdout.readline() == b"staged\n"
            yield process
        finally:
            process.send_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("storage", "name"), [("tmp_path", "t.csv"), ("tmp_path", PARTS), ("s3", PARTS)]
)
def test_staging_is_removed_only_after_its_owner_is_killed(job, request, storage, name):
    directory = str(request.getfixturevalue(storage))
    user_files = {".0123456789ab.partial", "notes.partial"}
    for user_file in user_files:
        write_file(f"{directory}/{user_file}", b"mine")
    expected = {name, f".{name}.dasklrr", *user_files}
    with run_stalled_writer(url := f"{directory}/{name}"):
        (staging_name,) = list_names(directory) - user_files
        staged = read_files(f"{directory}/{staging_name}")
        write_output(job, url)
        assert read_files(f"{directory}/{staging_name}") == staged
    assert list_names(directory) == expected | {staging_name}
    write_output(job, url)
    assert list_names(directory) == expected


def test_staging_of_another_host_is_removed_after_expiry(s3, monkeypatch):
    with staging.create_staging_directory(url := f"{s3}/t.parquet", Permissions()) as directory:
        write_file(f"{directory}/part", b"data")
        monkeypatch.setattr(staging, "_get_host_id", lambda: "0" * 12)
        validate_output(url)
        assert len(read_files(s3)) == 1
        monkeypatch.setattr(staging, "REMOTE_EXPIRY_SECONDS", 0)
        validate_output(url)
        assert not read_files(s3)


# Runs each command with increasing free space in a tmpfs, which also holds temporary files.
FULL_DISK_SCRIPT = """
import os, shutil, sys
from dasklrr.cli import main
directory, *commands = sys.argv[1:]
for command in commands:
    for free_bytes in (0, *(4096 << shift for shift in range(8))):
        with open(filler := f"{directory}/filler", "wb") as file:
            file.write(bytes(shutil.disk_usage(directory).free - free_bytes))
        code = main([*command.split(), "--quiet"])
        os.remove(filler)
        print("status", code, code and len(os.listdir(directory)))
        for name in os.listdir(directory):
            (shutil.rmtree if os.path.isdir(path := f"{directory}/{name}") else os.remove)(path)
        if not code:
            break
"""


def run_on_full_disk(directory, commands, variable):
    """Return the errors of `commands`, with `variable` set to the tmpfs `directory`."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("mounting a tmpfs needs user namespaces")
    mount = ["sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', directory]
    script = [sys.executable, "-c", FULL_DISK_SCRIPT, directory, *commands]
    environment = os.environ | {variable: str(directory)}
    process = subprocess.run([*unshare, *mount, *script], capture_output=True, env=environment)
    assert process.returncode == 0, process.stderr
    statuses = re.findall(r"^status (\d+) (\d+)$", process.stdout.decode(), re.M)
    assert set(statuses) == {("1", "0"), ("0", "0")}  # a failure leaves no file
    assert statuses.count(("0", "0")) == len(commands)
    errors = process.stderr.decode().splitlines()
    assert len(errors) == statuses.count(("1", "0")), errors
    return errors


@pytest.mark.filterwarnings("ignore:.*zarr")
def test_full_disk_gives_one_line_error_and_leaves_no_file(job, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    anndata.read_h5ad(job.data).write_zarr(tmp_path / "X.zarr")
    commands = [
        f"suggest --store {job.store} --count 200 --out {disk}/t.xlsx",
        f"propagate --store {job.store} --out {disk}/t.h5ad",
        f"predict {tmp_path}/X.zarr --store {job.store} --out {disk}/t.h5ad",
        *(f"predict {job.data} --store {job.store} --out {disk}/{name}" for name in NAMES[:2]),
    ]
    for error in run_on_full_disk(disk, commands, "TMPDIR"):
        assert re.fullmatch(rf"error: cannot write {disk}/\S+: No space left on device", error)


def test_s3_output_is_spooled_in_dask_temporary_directory(job, tmp_path, s3):
    commands = [f"predict {job.data} --store {job.store} --out {s3}/{n}" for n in NAMES[::3]]
    for error in run_on_full_disk(tmp_path, commands, "DASK_TEMPORARY_DIRECTORY"):
        assert f" in {tmp_path}: No space left on device; DASK_TEMPORARY_DIRECTORY" in error


@pytest.mark.parametrize("private", ["directory", "linked file"])
def test_indirectly_private_input_gives_a_private_store_and_output(files, tmp_path, private):
    (directory := tmp_path / "inputs").mkdir()
    with (
        h5py.File(directory / "source.h5", "w") as source,
        h5py.File(directory / "X.h5", "w") as file,
    ):
        source["X"], file["X"] = files.X, h5py.ExternalLink(source.filename, "X")
    directory.chmod(0o700) if private == "directory" else (directory / "source.h5").chmod(0o600)
    pipeline.label(directory / "X.h5", files.labels, files.out, representation="neighbors")
    assert [path.stat().st_mode & 0o077 for path in (files.out, files.store)] == [0, 0]


@pytest.mark.usefixtures("default_umask")
@pytest.mark.parametrize("mode", [0o600, 0o644], ids=oct)
def test_10x_barcode_file_mode_restricts_store_and_output(files, tmp_path, mode):
    n_rows, n_features = files.X.shape
    (directory := tmp_path / "inputs").mkdir()
    with gzip.open(matrix := directory / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(files.X.T))
    with gzip.open(barcodes := directory / "barcodes.tsv.gz", "wt") as file:
        file.writelines(f"{index}\n" for index in range(n_rows))
    with gzip.open(directory / "features.tsv.gz", "wt") as file:
        file.writelines(f"gene{index}\n" for index in range(n_features))
    barcodes.chmod(mode)
    files.labels.chmod(0o644)
    pipeline.label(matrix, files.labels, files.out, **SETTINGS)
    assert [path.stat().st_mode & 0o066 for path in (files.out, files.store)] == [mode & 0o066] * 2
