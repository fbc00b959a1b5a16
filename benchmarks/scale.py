"""`dasklrr label` with its defaults at the shape of real embeddings, as whole processes.

python -m benchmarks.scale SET.npz SCRATCH peer million predict wide classes workers

The rows are generated from the labelled embeddings in SET.npz, and each class has ten labels.
`workers` keeps data, labels, store and table on a MinIO server that it starts on loopback.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from pyarrow import parquet

from benchmarks.grown import generate_embeddings
from benchmarks.measure import print_table, run_command
from dasklrr.io import location
from tests.support.commands import DASKLRR
from tests.support.servers import start_deployment
from tests.support.synthetic import compute_error_percent, sample_labelled_indices, write_labels

GRAPHLEARNING_SCRIPT = """
import graphlearning as gl, numpy as np
rows, classes = np.loadtxt("labels.csv", int, delimiter=",", skiprows=1).T
W = gl.weightmatrix.knn(np.load("rows.npy").astype(np.float32), 10)
np.save("peer.npy", gl.ssl.poisson(W).fit_predict(rows, classes))
"""


class Job:
    """Generated rows and their labels in a directory, and timed commands on them."""

    def __init__(self, args, directory, n_rows, **shape):
        self.directory, self.before = Path(tempfile.mkdtemp(dir=directory)), args.before
        self.y = generate_embeddings(args.source, self.directory / "rows.npy", n_rows, **shape)
        self.labelled, self.base_url = (
            sample_labelled_indices(self.y, 10, seed=0),
            str(self.directory),
        )
        write_labels(self.directory / "labels.csv", self.y, self.labelled)
        n_features = np.load(self.directory / "rows.npy", mmap_mode="r").shape[1]
        self.name = f"{n_rows:,} x {n_features}, {self.y.max() + 1:,} classes"

    def run_subcommand(self, title, command, *flags, before=False):
        base_url, name = self.base_url, "before" if before else "now"
        files = [f"{base_url}/rows.npy", "--store", f"{base_url}/{name}.zarr"]
        out = f"{base_url}/{name}-{command}.parquet"
        checkout = self.before if before else Path(__file__).parents[1]
        options = {"cwd": self.directory, "env": os.environ | {"PYTHONPATH": str(checkout)}}
        usage = run_command([*DASKLRR, command, *files, "--out", out, *flags, "--json"], **options)
        stages = json.loads(usage.stdout).get("stages", {})
        stage_seconds = {
            k: v["seconds"] for k, v in stages.items() if k != "labels" and not v["reused"]
        }
        row = self.summarize_usage(title + ", before" * before, usage, _read_labels(out))
        stored = sum(file.stat().st_size for file in self.directory.glob(f"{name}.zarr/**/*"))
        return (
            row | stage_seconds | {"store, GB": stored / 1e9 if stage_seconds and stored else None}
        )

    def run_label(self, title="label", *flags, before=False):
        labels = f"{self.base_url}/labels.csv"
        return self.run_subcommand(title, "label", "--labels", labels, *flags, before=before)

    def summarize_usage(self, title, usage, predicted):
        return {
            "data": self.name,
            "job": title,
            "seconds": usage.seconds,
            "error, %": compute_error_percent(predicted, self.y, self.labelled),
            "peak, GB": usage.peak / 1e9,
            "a worker, GB": usage.child_peak / 1e9 or None,
        }


def _read_labels(url):
    predicted = []
    for part in sorted(file.url for file in location.list_files(url)):
        with location.open_file(part) as file:
            column = parquet.read_table(file, columns=["label"])["label"]
        predicted.append(column.cast("int64").fill_null(-1).to_numpy())
    return np.concatenate(predicted)


def compare_with_peer(args, directory):
    job = Job(args, directory, 100_000)
    yield job.run_label()
    usage = run_command([sys.executable, "-c", GRAPHLEARNING_SCRIPT], cwd=job.directory)
    yield job.summarize_usage("graphlearning", usage, np.load(job.directory / "peer.npy"))


def measure_million_rows(args, directory):
    job = Job(args, directory, 1_000_000)
    yield job.run_label()
    unlabelled = np.delete(np.arange(len(job.y)), job.labelled)
    job.labelled = np.r_[
        job.labelled, np.random.default_rng(0).choice(unlabelled, 200, replace=False)
    ]
    write_labels(job.directory / "labels.csv", job.y, job.labelled)
    yield job.run_label("200 more labels")


def measure_prediction(args, directory):
    """Each release labels 100,000 rows, and then predicts 1,000,000 others."""
    job, versions = Job(args, directory, 100_000), [False, True][: 1 + bool(args.before)]
    for before in versions:
        yield job.run_label(before=before)
    job.y, job.labelled = (
        generate_embeddings(args.source, job.directory / "rows.npy", 1_000_000),
        [],
    )
    for before in versions:
        yield job.run_subcommand("predict 1,000,000", "predict", before=before)


def measure_wide_rows(args, directory):
    yield Job(args, directory, 100_000, copies=2).run_label()


def measure_many_classes(args, directory):
    job = Job(args, directory, 70_000, n_classes=1000)
    yield job.run_label()
    if job.before:
        yield job.run_label(before=True)


def measure_workers(args, directory):
    job = Job(args, directory, args.rows)
    with start_deployment(job.directory, n_workers=0) as deployment:
        job.base_url = deployment.bucket
        for name in ("rows.npy", "labels.csv"):
            target = location.open_atomic_writer(f"{job.base_url}/{name}")
            with open(job.directory / name, "rb") as file, target as copy:
                shutil.copyfileobj(file, copy)
            (job.directory / name).unlink()
        yield job.run_label("two workers of 4 GB, MinIO", "--workers", 2, "--memory-limit", "4GB")


def main():
    cases = {
        "peer": compare_with_peer,
        "million": measure_million_rows,
        "predict": measure_prediction,
        "wide": measure_wide_rows,
        "classes": measure_many_classes,
        "workers": measure_workers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file with the arrays X and y")
    parser.add_argument("scratch", help="directory for temporary files; 8 kB per row")
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--before", type=Path, help="a checkout of a release to compare with")
    parser.add_argument("--rows", type=int, default=5_000_000, help="the rows for `workers`")
    args = parser.parse_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory(dir=args.scratch) as directory:
            print_table(list(cases[name](args, Path(directory).resolve())))


if __name__ == "__main__":
    main()
