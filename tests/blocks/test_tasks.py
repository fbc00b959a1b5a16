"""The number of tasks grows linearly with the number of workers, not quadratically."""

import threading
from contextlib import contextmanager
from unittest import mock

import dask
import numpy as np

from dasklrr import pipeline
from dasklrr.blocks import as_row_blocks, executors, shuffle_records
from dasklrr.blocks.task_graph import PassGraph
from tests.support.synthetic import make_subspaces, write_labels


@contextmanager
def record_task_counts(n_workers):
    """Run passes on threads, and list the number of tasks that each would need on `n_workers`."""
    run, counts = executors.LocalExecutor.run, []

    def run_and_count(executor, block_pass):
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and not executors._force_local.get():
            workers = {f"worker {i}": 1 for i in range(n_workers)}
            counts.append(len(PassGraph(block_pass, workers, config={}).tasks))
        return run(executor, block_pass)

    with (
        mock.patch.object(executors.LocalExecutor, "run", run_and_count),
        dask.config.set(num_workers=n_workers),
    ):
        yield counts


def test_planned_task_count_equals_scheduler_task_count(request, local_cluster):
    def run_job(rows):
        shuffled = shuffle_records(rows.map(lambda x: (x % 12, x)), rows.spans)
        return shuffled.map_reduce(lambda x: (x, 1))

    with record_task_counts(2) as counts:
        run_job(as_row_blocks(np.arange(144), 12))
    request.getfixturevalue("client").wait_for_workers(2)
    (rows := as_row_blocks(np.arange(144), 12)).reduce(len)
    before = local_cluster.scheduler.n_tasks
    run_job(rows)
    assert local_cluster.scheduler.n_tasks - before == sum(counts) < 6 * 12


def test_task_count_grows_linearly_with_worker_count(tmp_path):
    X, y = make_subspaces(16 * 2100, 12, n_classes=3, dimension=4, noise=0.4)
    np.save(data := tmp_path / "X.npy", X)
    write_labels(labels := tmp_path / "labels.csv", y, np.arange(60))
    with record_task_counts(4) as counts_4:
        pipeline.label(data, labels, tmp_path / "few.parquet")
    with record_task_counts(16) as counts_16:
        pipeline.label(data, labels, tmp_path / "many.parquet")
    assert 2 * sum(counts_4) < sum(counts_16) <= 4.4 * sum(counts_4)
    assert max(counts_16) <= 5 * 16  # no pass has a task for each pair
