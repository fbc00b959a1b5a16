"""The overhead of `dasklrr.blocks` on a cluster, and the gain of each feature over stock Dask.

    python -m benchmarks.engine rounds spill placement allocator stranded
    python -m benchmarks.engine tasks --workers 4 16 32

`tasks` runs one default labelling job on each number of worker processes. The others run a
workload on two fresh workers, with a feature and then without it. CPU time is the workers'.
"""

import argparse
import gc
import logging
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import psutil
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

from benchmarks.measure import get_peak_memory, print_table
from dasklrr import GraphClassifier, pipeline
from dasklrr.blocks import (
    FetchPlan,
    RowBlocks,
    as_row_blocks,
    make_even_bounds,
    passes,
    task_graph,
)
from dasklrr.blocks.cluster import ClusterExecutor
from dasklrr.blocks.connection import Connection
from tests.support.synthetic import make_subspaces, write_labels

LOOPBACK = "127.0.0.1"


@contextmanager
def start_cluster(n_workers, memory_limit="2GB"):
    ports = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), f"{LOOPBACK}:0")
    options = {"memory_limit": memory_limit, "silence_logs": logging.CRITICAL, **ports}
    with (
        LocalCluster(
            n_workers=n_workers, threads_per_worker=1, host=LOOPBACK, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _get_worker_usage(dask_worker):
    written, sent = psutil.Process().io_counters(), dask_worker.transfer_outgoing_bytes_total
    return np.array([time.process_time(), written.write_chars / 1e6, sent / 1e6])


def _set_attribute(module, name, value):
    setattr({"passes": passes, "task_graph": task_graph}[module], name, value)


def measure_workload(name, workload, worker_patch=(), driver_patch=None, memory_limit="2GB"):
    """Run a workload with `worker_patch` (module, name, value) or `driver_patch` applied."""
    with start_cluster(2, memory_limit) as client, driver_patch or nullcontext():
        if worker_patch:
            client.run(_set_attribute, *worker_patch)
        before = sum(client.run(_get_worker_usage).values())
        workload()
        seconds, written, fetched = sum(client.run(_get_worker_usage).values()) - before
        return {
            "case": name,
            "CPU, s": seconds,
            "a worker's peak, MB": max(client.run(get_peak_memory).values()) / 1e6,
            "to disk, MB": written,
            "blocks fetched, MB": fetched,
            "tasks": client.cluster.scheduler.n_tasks,
        }


def _make_noise_block(span):
    return np.random.default_rng(span.start).random((len(span), 256), np.float32)


def _update_state(state, data):
    return state + data[:, : state.shape[1]], data.sum()


def run_scans():
    """Ten passes that read 1.2 GB of blocks and update a state of an eighth of that size."""
    data = (
        RowBlocks.from_bounds(make_even_bounds(1_200_000, 16_000)).map(_make_noise_block).persist()
    )
    state = data.map(lambda block: block[:, :32].copy())
    for _ in range(10):
        state, _ = state.map_reduce(_update_state, data)


def fit_classifier():
    """LRR, its graph and propagation on 60,000 x 128."""
    X, y = make_subspaces(60_000, 128, noise=0.5)
    model = GraphClassifier("lrr", rank=50, scaling="unit", n_neighbors=10, propagation="lgc")
    model.fit(X, np.where(np.arange(len(y)) < 200, y, -1))


def compare_spilling():
    stock_patch = "passes", "WORKER_POOL_FRACTION", np.inf
    return [
        measure_workload("spill file", run_scans, memory_limit="700MB"),
        measure_workload("Dask's spilling", run_scans, stock_patch, memory_limit="700MB"),
    ]


def compare_placement():
    class GraphWithoutOwners(task_graph.PassGraph):
        def __init__(self, *args):
            super().__init__(*args)
            self.owners.clear()

    stock_patch = mock.patch("dasklrr.blocks.cluster.PassGraph", GraphWithoutOwners)
    return [
        measure_workload("owners", fit_classifier),
        measure_workload("Dask's placement", fit_classifier, driver_patch=stock_patch),
    ]


def compare_allocator():
    stock_patch = "task_graph", "configure_allocator", int
    return [
        measure_workload("mallopt", fit_classifier),
        measure_workload("Dask's setting", fit_classifier, stock_patch),
    ]


def compare_unrunnable_tasks():
    """Report whether a task in the `no-worker` state runs when another worker joins."""
    rows = []
    for name in ("rescheduled", "Dask alone"):
        with start_cluster(0) as client:
            task = client.submit(int, workers=[f"tcp://{LOOPBACK}:1"], allow_other_workers=True)
            while not client.cluster.scheduler.unrunnable:
                time.sleep(0.1)
            client.cluster.scale(1)
            client.wait_for_workers(1)
            with suppress(TimeoutError):
                if name == "rescheduled":
                    Connection(client).gather_results([task])
                else:
                    task.result(timeout=10)
            rows.append({"case": name, "the task is": task.status})
    return rows


def measure_passes():
    """Measure the overhead of trivial passes, with one block on each of two workers."""
    rows = []
    with start_cluster(2) as client:
        x, scheduler = as_row_blocks(np.ones((8000, 4)), 4000).persist(), client.cluster.scheduler
        halo = FetchPlan(x.with_blocks([np.arange(0, 8000, 50)] * 2), x.bounds)
        for name, call in {
            "a sum": lambda: x.reduce(len),
            "new blocks and a sum": lambda: x.map_reduce(_update_state, x),
            "an exchange and a sum": lambda: halo(x).reduce(len),
        }.items():
            call()
            before, times = scheduler.n_tasks, [time.perf_counter()]
            for _ in range(50):
                call()
                times.append(time.perf_counter())
            count = (scheduler.n_tasks - before) / 50
            rows.append({"pass": name, "tasks": count, "ms": 1e3 * np.median(np.diff(times))})
    return rows


def _measure_job(directory, y, n_workers):
    """Time the driver's thread in and between passes. Its other threads hold the scheduler."""
    run, passes = ClusterExecutor.run, []

    def run_timed(cluster, work):
        start = time.thread_time()
        result = run(cluster, work)
        passes.append(time.thread_time() - start)
        print(f"pass {len(passes)}: {work.name:30}", end="\r", file=sys.stderr, flush=True)
        return result

    with start_cluster(n_workers) as client, mock.patch.object(ClusterExecutor, "run", run_timed):
        gc.collect()
        out, process_seconds, thread_seconds = (
            directory / f"{n_workers}.csv",
            time.process_time(),
            time.thread_time(),
        )
        pipeline.label(directory / "X.npy", directory / "labels.csv", out)
        process_seconds, thread_seconds = (
            time.process_time() - process_seconds,
            time.thread_time() - thread_seconds,
        )
        n_tasks = client.cluster.scheduler.n_tasks
    predicted = np.loadtxt(out, delimiter=",", skiprows=1, usecols=1)
    return {
        "workers": n_workers,
        "error, %": 100 * np.mean(predicted != y),
        "passes": len(passes),
        "tasks": n_tasks,
        "sending, ms a task": 1e3 * sum(passes) / n_tasks,
        "scheduling, ms a task": 1e3 * (process_seconds - thread_seconds) / n_tasks,
        "driver between passes, s": thread_seconds - sum(passes),
    }


def measure_tasks(worker_counts):
    """Workers are forked from a process that has the libraries, so that 32 fit a small machine."""
    X, y = make_subspaces(2100 * max(worker_counts), 16, n_classes=4, dimension=4, noise=0.4)
    idle_config = {
        "distributed.worker.multiprocessing-method": "forkserver",
        # The default monitoring of idle workers would occupy a core.
        "distributed.worker.profile.enabled": False,
        "distributed.worker.memory.monitor-interval": "5s",
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "5s",
    }
    with tempfile.TemporaryDirectory() as name, dask.config.set(idle_config):
        libraries = ["dasklrr.blocks.cluster", "dasklrr.estimators", "dasklrr.pipeline.jobs"]
        get_mp_context().set_forkserver_preload(libraries)
        np.save((directory := Path(name)) / "X.npy", X)
        write_labels(directory / "labels.csv", y, np.arange(100))
        return [_measure_job(directory, y, count) for count in worker_counts]


def main():
    cases = {
        "rounds": measure_passes,
        "spill": compare_spilling,
        "placement": compare_placement,
        "allocator": compare_allocator,
        "stranded": compare_unrunnable_tasks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*cases, "tasks"])
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 16, 32])
    args = parser.parse_args()
    for name in args.cases:
        print_table(measure_tasks(args.workers) if name == "tasks" else cases[name]())
        print()


if __name__ == "__main__":
    main()
