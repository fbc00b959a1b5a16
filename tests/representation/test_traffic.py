"""The scheduler traffic of an iteration does not grow with the iteration number."""

import numpy as np
import pytest
from distributed.comm import tcp
from sklearn.exceptions import ConvergenceWarning

from dasklrr.blocks import IterationCallback, as_row_blocks, use_callback
from dasklrr.config import ModelConfig
from dasklrr.representation.fitting import fit_representation
from tests.support.synthetic import make_subspaces


def test_tasks_and_bytes_per_iteration_do_not_grow(client, local_cluster, monkeypatch):
    scheduler, to_frames, message_bytes, totals = local_cluster.scheduler, tcp.to_frames, [], []

    async def count_frame_bytes(
        *args, **options
    ):  # the client and the scheduler live in this process
        frames = await to_frames(*args, **options)
        message_bytes.append(sum(memoryview(frame).nbytes for frame in frames))
        return frames

    class TrafficRecorder(IterationCallback):
        def progress(self, key, fraction, note):
            totals.append((scheduler.n_tasks, sum(message_bytes)))

    monkeypatch.setattr(tcp, "to_frames", count_frame_bytes)
    config = ModelConfig(representation="lrr", lam=0.05, tol=1e-14, max_iter=31)
    with use_callback(TrafficRecorder()), pytest.warns(ConvergenceWarning):
        fit_representation(as_row_blocks(make_subspaces(2000, 24)[0], 250), config)
    tasks, sizes = np.diff(totals, axis=0).T
    assert len(tasks) == 29
    assert 0 < np.median(tasks[-10:]) <= np.median(tasks[:10])
    assert 0 < np.median(sizes[-10:]) <= 1.2 * np.median(sizes[:10])
