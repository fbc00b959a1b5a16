"""A write error during a spill or shuffle prints a one-line error and leaves no file."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("resource")

# The command line, with its job replaced by one pass. Files are limited to 1 MiB in every process,
# and the process that owns block 0 must spill every block.
PROGRAM = """
import resource, sys
import dask, numpy as np
from dasklrr import cli, pipeline
from dasklrr.blocks import RowBlocks, executors, shuffle_records

def run_job(**_):
    if cluster := executors.get_cluster_executor():
        statement = "from dasklrr.blocks import passes; passes.WORKER_POOL_FRACTION = 0"
        first_worker = min(cluster.connection.wait_for_workers())
        cluster.client.run(exec, statement, {}, workers=[first_worker])
    else:
        dask.config.set({"dasklrr.memory": 1})
    step, rows = sys.argv[1], RowBlocks.from_bounds([0, 1, 2])
    sizes = [2**18, 1] if step in ("spill", "send") else [1, 2**18]
    blocks = rows.with_blocks(sizes).map(np.zeros, int)
    if step == "spill":
        blocks.persist().reduce(len)
    elif step == "transfer":
        RowBlocks(rows.spans, blocks.persist().handles[::-1]).reduce(len)
    else:
        shuffle_records(blocks.zip(blocks), rows.spans).reduce(len)

resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
pipeline.cluster = run_job
sys.exit(cli.main(["cluster", "X.npy", "--out", "out.csv", "--quiet", *sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    ("step", "options"),
    [
        *((step, []) for step in ("spill", "send")),
        *((step, ["--workers", "2"]) for step in ("spill", "send", "receive", "transfer")),
    ],
)
def test_write_error_is_one_line_that_names_the_directory(tmp_path, step, options):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, step, *options],
        env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: cannot move blocks from memory to {tmp_path}")
    assert result.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == []
