"""Commands on a wide sparse file, at a size and at ten times that size.

python -m benchmarks.sparse
python -m benchmarks.sparse --times 1 --commands label predict suggest cluster

A row has 50 of 50,000 words. Word frequencies follow a power law, and 30% of a row's words come
from a class-specific ranking. There are ten classes, with ten labels each.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from pyarrow import parquet
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.measure import print_table, run_command
from tests.support.commands import DASKLRR
from tests.support.synthetic import sample_labelled_indices, write_labels

N_COLUMNS, WORDS_PER_ROW, N_CLASSES, CLASS_WORD_FRACTION = 50_000, 50, 10, 0.3


def make_documents(n_rows):
    rng = np.random.default_rng(0)
    rankings = np.array([rng.permutation(N_COLUMNS) for _ in range(N_CLASSES + 1)], np.int32)
    y, shape = rng.integers(N_CLASSES, size=n_rows), (n_rows, WORDS_PER_ROW)
    ranks = (20 * (N_COLUMNS / 20) ** rng.random(shape)).astype(int) - 20
    words = rankings[
        np.where(rng.random(shape) < CLASS_WORD_FRACTION, y[:, None], N_CLASSES), ranks
    ].ravel()
    starts = np.arange(0, len(words) + 1, WORDS_PER_ROW, np.int32)
    X = sp.csr_array((np.ones(len(words), np.float32), words, starts), (n_rows, N_COLUMNS))
    X.sum_duplicates()
    return X, y


def measure_commands(directory, n_rows, commands):
    X, y = make_documents(n_rows)
    sp.save_npz(directory / "X.npz", X, compressed=False)
    write_labels(directory / "labels.csv", y, sample_labelled_indices(y, 10, seed=0))
    flags = {
        "label": ["--labels", "labels.csv"],
        "predict": ["--store", "label.zarr"],
        "suggest": ["--count", 100],
        "cluster": ["--n-clusters", N_CLASSES],
    }
    for command in commands:
        argv = [*DASKLRR, command, "X.npz", *flags[command], "--out", f"{command}.parquet"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        usage = run_command(argv, cwd=directory)
        row = {"command": command, "rows": n_rows, "seconds": usage.seconds}
        row["CPU seconds"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        row["peak, GB"] = usage.peak / 1e9
        if stored := sum(file.stat().st_size for file in directory.glob(f"{command}.zarr/**/*")):
            row["store / file"] = stored / (directory / "X.npz").stat().st_size
        labels = parquet.read_table(directory / f"{command}.parquet")["label"].cast("int64")
        if command == "cluster":
            row["AMI"] = adjusted_mutual_info_score(y, labels.to_numpy())
        elif command != "suggest":
            row["error, %"] = 100 * float((labels.to_numpy() != y).mean())
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="the smaller size")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="multiples to run")
    parser.add_argument("--commands", nargs="+", default=["label"], help="predict needs label")
    args = parser.parse_args()
    rows, first = [], {}
    for factor in args.times:
        with tempfile.TemporaryDirectory() as directory:
            for row in measure_commands(Path(directory), args.rows * factor, args.commands):
                first_seconds = first.setdefault(row["command"], row["seconds"])
                rows.append(row | {"time ratio": row["seconds"] / first_seconds})
    print_table(rows)


if __name__ == "__main__":
    main()
