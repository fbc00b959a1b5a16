"""Executors inside Dask tasks, on adaptive clusters, and under memory limits."""

from types import SimpleNamespace

import dask
import dask.array as da
import joblib
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, wait
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs

from dasklrr import GraphClassifier
from dasklrr.blocks import as_row_blocks, executors, require_memory, system_memory
from dasklrr.blocks.executors import get_executor, reserve_memory
from dasklrr.blocks.spill import spill_pool
from dasklrr.errors import InputError, LimitError

X, Y = make_blobs(300, 4, centers=3, random_state=0)
PARTIAL_LABELS = np.where(np.arange(300) < 30, Y, -1)
MODEL = GraphClassifier("neighbors", scaling="none")


def test_fit_does_not_deadlock_in_tasks_that_occupy_every_thread(client):
    def fit(model, X, y):
        from distributed import get_client

        get_client()  # as joblib and many user tasks do
        return model.fit(X, y)

    fits = [client.submit(fit, MODEL, X, PARTIAL_LABELS, pure=False) for _ in range(3)]
    wait(fits, timeout=120)
    assert all(np.mean(model.transduction_ == Y) > 0.95 for model in client.gather(fits))


@pytest.mark.parametrize("is_persisted", [False, True], ids=["numpy", "persisted"])
def test_fit_runs_under_joblib_dask_backend(client, is_persisted):
    data = da.from_array(X, chunks=(100, 4)).persist() if is_persisted else X
    with joblib.parallel_config("dask"):
        models = joblib.Parallel(timeout=120)(
            joblib.delayed(MODEL.fit)(data, PARTIAL_LABELS) for _ in "abc"
        )
    assert all(np.mean(model.predict(X) == Y) > 0.95 for model in models)


def test_adaptive_cluster_scales_up_from_zero_workers():
    ports = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", **ports) as cluster,
        Client(cluster),
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert np.mean(MODEL.fit(X, PARTIAL_LABELS).transduction_ == Y) > 0.95


def test_zarr_array_at_relative_path_is_read(each_executor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers keep their working directory
    zarr.open_group("data.zarr").create_array("X", data=X)
    assert_array_equal(as_row_blocks(zarr.open_group("data.zarr")["X"], 100).gather(), X)


def test_zarr_array_missing_on_workers_raises_input_error(each_executor, tmp_path):
    rows = as_row_blocks(zarr.create_array(tmp_path / "X.zarr", data=X), 100)
    (tmp_path / "X.zarr").rename(tmp_path / "moved.zarr")
    with pytest.raises(InputError, match="zarr array is not at"):
        rows.gather()


def test_in_memory_zarr_array_is_sent_to_workers(client):
    assert_array_equal(as_row_blocks(zarr.create_array({}, data=X), 100).gather(), X)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 5, "slurm/job/step/memory.max": "max"}),
        ("3:cpu:/x\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": 5}),
    ],
    ids=["v2", "v1"],
)
def test_nested_cgroup_limit_is_detected(tmp_path, membership, files):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    contents |= {"proc/self/cgroup": membership, "sys/fs/cgroup/other/memory.max": 1}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert list(system_memory.iter_cgroup_limits(tmp_path)) == [5]


def test_system_memory_is_minimum_of_dask_and_cgroup_limits(monkeypatch):
    from distributed.system import MEMORY_LIMIT

    for cgroup_limits, expected in (([], MEMORY_LIMIT), ([2**70, 5], 5)):
        monkeypatch.setattr(system_memory, "iter_cgroup_limits", cgroup_limits.copy)
        assert system_memory.get_system_memory.__wrapped__() == expected


@pytest.mark.parametrize(
    ("limit", "free_disk_gib", "budget_gib"), [(None, 100, 2), (None, 1, 32), ("16GiB", 100, 8)]
)
def test_pool_budget_is_capped_per_core_unless_limit_is_set_or_disk_is_low(
    monkeypatch, limit, free_disk_gib, budget_gib
):
    monkeypatch.setattr(executors, "get_system_memory", lambda: 64 * 2**30)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_disk_gib * 2**30))
    with dask.config.set({"dasklrr.memory": limit, "num_workers": 2}):
        as_row_blocks(X).persist()
        assert spill_pool.budget == budget_gib * 2**30
        require_memory(8 * 2**30, "this", "it fits")


def test_memory_reservation_reduces_limits_and_concurrency():
    with dask.config.set({"dasklrr.memory": executors.BASE_BYTES + 1000, "num_workers": 8}):
        with reserve_memory(400, 100, "this"):
            assert get_executor().count_cores() == 3
            assert get_executor().get_memory_limits() == (200, 600)
        with pytest.raises(LimitError, match="this needs about"), reserve_memory(950, 100, "this"):
            pass
        assert get_executor().count_cores() == 8
