"""Time and peak memory of every feature, through every interface, beside a peer.

python -m benchmarks.sweep [--rows 2000 70000 1000000] [--through python cli cluster] [PATTERN ...]

Each figure comes from a fresh process. Through Python the call alone is timed, on arrays in
memory; through the command line and on two workers, the whole process, files in and out. The
peer is timed the same way. `growth` is the factor in time for ten times the rows, from the size
before. Readers are timed last, by `benchmarks.readers`.
"""

import argparse
import math
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from benchmarks.measure import print_table, run_command, time_call
from dasklrr.config import AFFINITIES, PROPAGATIONS, REPRESENTATIONS
from tests.support.commands import DASKLRR
from tests.support.synthetic import make_subspaces, mask_labels, write_labels


@dataclass(frozen=True)
class Case:
    command: str = "label"
    settings: dict = field(default_factory=dict)
    data: str = "plain"


CASES = {
    "label": Case(),
    **{f"label {data}": Case(data=data) for data in ("wide", "sparse", "classes")},
    **{command: Case(command) for command in ("cluster", "predict", "suggest", "report")},
    **{f"model {name}": Case(settings={"representation": name}) for name in REPRESENTATIONS[1:]},
    **{
        f"solver {solver}": Case(settings={"representation": "lrr", "solver": solver})
        for solver in ("ladmap", "alm")
    },
    **{
        f"affinity {a}": Case(settings={"representation": "lrr", "affinity": a})
        for a in AFFINITIES[2:-1]
    },
    **{
        f"propagation {method}": Case(
            settings={"representation": "neighbors", "propagation": method}
        )
        for method in PROPAGATIONS
    },
}
SHAPES = {"plain": (80, 12), "wide": (4096, 12), "sparse": (5000, 12), "classes": (80, 1000)}
MAX_VALUES = 5e8
STORE_COMMANDS = ("predict", "suggest", "report")


@cache
def write_dataset(root, data, n_rows):
    """Write overlapping clusters, each near a subspace; "sparse" keeps a row's 50 largest."""
    (n_columns, n_classes), directory = SHAPES[data], root / f"{data}-{n_rows}"
    X, y = make_subspaces(n_rows, n_columns, n_classes, dimension=8, noise=0.6, seed=n_rows)
    X += np.random.default_rng(1).normal(size=(n_classes, n_columns)).astype(X.dtype)[y] * (
        0.5 / math.sqrt(n_columns)
    )
    directory.mkdir()
    if data == "sparse":
        X[np.partition(X, -50, axis=1)[:, -50, None] > X] = 0
        sp.save_npz(directory / "X.npz", sp.csr_array(X), compressed=False)
    else:
        np.save(directory / "X.npy", X)
    np.save(directory / "y.npy", y)
    write_labels(directory / "labels.csv", y, np.arange(_count_labels(n_rows, n_classes)))
    return directory


def _count_labels(n_rows, n_classes):
    return min(10 * n_classes, n_rows // 2)


def _make_propagation_call(X, y):
    """The fastest peer: scikit-learn on few or sparse rows, else faiss and SciPy's CG."""
    if sp.issparse(X) or len(y) <= 10_000:
        from sklearn.semi_supervised import LabelSpreading

        return lambda: LabelSpreading("knn", n_neighbors=10, alpha=0.9).fit(X, y).transduction_
    from benchmarks.faiss_baseline import label_rows

    return partial(label_rows, X, y)


def _make_peer_call(case, X, y):
    if case.command == "cluster":
        from sklearn.cluster import KMeans, SpectralClustering

        spectral = SpectralClustering(12, affinity="nearest_neighbors", eigen_solver="lobpcg")
        return partial((spectral if len(y) <= 100_000 else KMeans(12)).fit, X)
    if case.command == "predict":
        from sklearn.neighbors import KNeighborsClassifier

        return partial(KNeighborsClassifier(10).fit(X[:50_000], y[:50_000]).predict, X)
    return _make_propagation_call(
        X, y
    )  # also the baseline of suggest and report, which have no peer


def _make_dasklrr_call(case, X, y, directory):
    from dasklrr import GraphClassifier, GraphClustering

    if case.command == "cluster":
        return partial(GraphClustering(12).fit, X)
    if case.command == "report":
        from dasklrr.cli.report import write_report

        return partial(write_report, directory / "fitted.zarr", directory / "out.html")
    model = GraphClassifier(**case.settings)
    if case.command == "label":
        return lambda: model.fit(X, y).transduction_
    model.fit(X, y)
    return model.suggest if case.command == "suggest" else partial(model.predict, X)


def time_case(side, name, directory):
    """In a fresh process: print the time of one call, and its errors if it labels."""
    case, directory = CASES[name], Path(directory)
    X = sp.load_npz(directory / "X.npz") if case.data == "sparse" else np.load(directory / "X.npy")
    y_true = np.load(directory / "y.npy")
    y = mask_labels(y_true, np.arange(_count_labels(len(y_true), SHAPES[case.data][1])))
    predicted, seconds = time_call(
        _make_peer_call(case, X, y) if side == "peer" else _make_dasklrr_call(case, X, y, directory)
    )
    print(seconds, 100 * (predicted != y_true)[y < 0].mean() if case.command == "label" else "nan")


@cache
def run_in_python(side, name, directory, timeout):
    code = "import sys; from benchmarks.sweep import time_case; time_case(*sys.argv[1:])"
    usage = run_command(
        [sys.executable, "-W", "ignore", "-c", code, side, name, directory], timeout
    )
    return usage, *map(float, usage.stdout.split())


def build_command(case, directory, store="out.zarr"):
    data, out = next(directory.glob("X.*")), ["--out", directory / "out.parquet"]
    if case.command in ("suggest", "report"):
        out = ["--out", directory / ("out.html" if case.command == "report" else "out.csv")]
        return [*DASKLRR, case.command, "--store", directory / "fitted.zarr", *out]
    if case.command == "predict":
        return [*DASKLRR, "predict", data, "--store", directory / "fitted.zarr", *out]
    shutil.rmtree(directory / store, ignore_errors=True)
    task = (
        ["--labels", directory / "labels.csv"] if case.command == "label" else ["--n-clusters", 12]
    )
    flags = [f"--{name}={value}" for name, value in case.settings.items()]
    return [*DASKLRR, case.command, data, *task, *out, "--store", directory / store, *flags]


def measure_case(name, directory, interface, timeout):
    case = CASES[name]
    needs_store = case.command == "report" or (
        interface != "python" and case.command in STORE_COMMANDS
    )
    if needs_store and not (directory / "fitted.zarr").exists():
        run_command(build_command(Case(), directory, "fitted.zarr"))
    if interface == "python":
        usage, seconds, errors = run_in_python("dasklrr", name, directory, timeout)
    else:
        usage = run_command(
            build_command(case, directory) + ["--workers", 2] * (interface == "cluster"), timeout
        )
        seconds, errors = usage.seconds, math.nan
    row = {"seconds": seconds, "MB": (usage.peak + 2 * usage.child_peak) // 10**6}
    peer_case = name if case.command in ("cluster", "predict") or case.data != "plain" else "label"
    try:
        usage, peer_seconds, peer_errors = run_in_python("peer", peer_case, directory, timeout)
    except TimeoutError:
        return row | {"note": f"peer over {timeout:g} s"}
    peer_seconds = peer_seconds if interface == "python" else usage.seconds
    row |= {
        "peer, s": peer_seconds,
        "peer, MB": usage.peak // 10**6,
        "ratio": seconds / peer_seconds,
    }
    return row | ({} if math.isnan(errors) else {"errors, %": errors, "peer's": peer_errors})


def measure_sizes(root, name, interface, sizes, timeout):
    case, previous_row = CASES[name], None
    if interface == "cluster" and case.command in STORE_COMMANDS:  # these never use workers
        return
    for n_rows in (n for n in sizes if n * SHAPES[case.data][0] <= MAX_VALUES):
        row = {"feature": name, "through": interface, "rows": n_rows}
        try:
            row |= measure_case(name, write_dataset(root, case.data, n_rows), interface, timeout)
        except TimeoutError:
            yield row | {"note": f"over {timeout:g} s"}
            return
        except RuntimeError as error:
            yield row | {"note": re.sub(r".*(Error|error): ", "", str(error).splitlines()[-1])[:60]}
            return
        if previous_row:
            decades = math.log10(n_rows / previous_row["rows"])
            row["growth"] = (row["seconds"] / previous_row["seconds"]) ** (1 / decades)
        yield (previous_row := row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of {[*CASES, 'readers']}")
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 70_000, 1_000_000])
    interfaces = ["python", "cli", "cluster"]
    parser.add_argument("--through", nargs="+", choices=interfaces, default=interfaces)
    parser.add_argument("--limit", type=float, default=900, help="seconds allowed for each call")
    args = parser.parse_args()
    names = [n for n in [*CASES, "readers"] if any(fnmatch(n, p) for p in args.patterns)]
    with tempfile.TemporaryDirectory() as root:
        rows = []
        for name, interface in ((n, t) for n in names if n in CASES for t in args.through):
            for row in measure_sizes(Path(root), name, interface, args.rows, args.limit):
                print(row, file=sys.stderr)
                rows.append(row)
        print_table(rows)
        if "readers" in names:
            print(run_command([sys.executable, "-m", "benchmarks.readers", root]).stdout)


if __name__ == "__main__":
    main()
