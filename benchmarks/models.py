"""The sparse and n x n models: speed against scikit-learn, and runs at full size.

python -m benchmarks.models lasso DIRECTORY   the l1-graph against a Lasso loop, on USPS
python -m benchmarks.models fashion           the l1-graph on Fashion-MNIST
python -m benchmarks.models nnlrs DIRECTORY   NNLRS on USPS digits 1 to 4, with two workers
python -m benchmarks.models growth            time for ten times the rows
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv
from sklearn.linear_model import Lasso
from threadpoolctl import threadpool_limits

from benchmarks import datasets
from benchmarks.measure import print_table, run_command, time_call
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.graph.affinities import build_graph
from dasklrr.linalg.distances import normalize_rows
from dasklrr.representation.fitting import fit_representation
from tests.support.commands import DASKLRR
from tests.support.synthetic import (
    compute_error_percent,
    make_subspaces,
    sample_labelled_indices,
    write_labels,
)

LASSO_SAMPLE_SIZE = 100


def solve_lasso_rows(X: np.ndarray, rows: np.ndarray, lam: float, tol: float) -> np.ndarray:
    """Return the sparse codes of `rows`, without copying or checking the dictionary for each."""
    atoms, codes = X.copy().T, []
    model = Lasso(1 / (lam * X.shape[1]), fit_intercept=False, copy_X=False, tol=tol)
    for row in rows:
        atoms[:, row] = 0
        codes.append(model.set_params(max_iter=10_000).fit(atoms, X[row], check_input=False).coef_)
        atoms[:, row] = X[row]
    return np.array(codes)


def compare_with_lasso(directory: str) -> None:
    """One thread each. The loop gets the loosest tolerance that is within 1e-3 of dasklrr."""
    X = normalize_rows(datasets.load_dataset("usps", directory)[0])
    rows = np.random.default_rng(0).choice(len(X), LASSO_SAMPLE_SIZE, replace=False)
    with threadpool_limits(1):
        fit, dasklrr_seconds = time_call(
            lambda: (
                fit_representation(as_row_blocks(X, len(X)), ModelConfig(representation="l1")).fit
            )
        )

        def compute_objective(C: np.ndarray) -> float:
            return float(abs(C).sum() + fit.lam / 2 * ((X[rows] - C @ X) ** 2).sum())

        optimum = compute_objective(fit.coefficients.to_csr().take(rows))
        results = [
            {"solver": "dasklrr", "ms per row": 1e3 * dasklrr_seconds / len(X), "excess": 0.0}
        ]
        for tol in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4):
            C, seconds = time_call(lambda tol=tol: solve_lasso_rows(X, rows, fit.lam, tol))
            excess, seconds_per_row = compute_objective(C) / optimum - 1, seconds / len(rows)
            results.append({"solver": f"Lasso, tol {tol}", "ms per row": 1e3 * seconds_per_row})
            results[-1] |= {
                "excess": excess,
                "time ratio": seconds_per_row * len(X) / dasklrr_seconds,
            }
            if excess <= 1e-3:
                break
    gap = fit.convergence.gap
    print(f"lam {fit.lam:.3g}; all {len(X):,} rows in {dasklrr_seconds:.1f} s, gap {gap:.1g}")
    print_table(results)


def run_label_command(
    X: np.ndarray, y: np.ndarray, per_class: int, work_directory: Path, *flags: str
) -> None:
    """Run the command line; a rerun in the same `work_directory` resumes."""
    labelled = np.sort(sample_labelled_indices(y, per_class, 0))
    if not (work_directory / "x.npy").exists():
        write_labels(work_directory / "labels.csv", y, labelled)
        np.save(work_directory / "x.npy", X)
    files = [
        work_directory / "x.npy",
        "--labels",
        work_directory / "labels.csv",
        "--out",
        work_directory / "out.csv",
    ]
    usage = run_command([*DASKLRR, "label", *files, "--json", "--quiet", *flags])
    summary = json.loads(usage.stdout)
    predicted = pyarrow.csv.read_csv(work_directory / "out.csv")["label"].to_numpy()
    result = {"rows": len(X), "seconds": usage.seconds, "gap": summary["gap"]}
    result |= {"driver GB": usage.peak / 1e9, "worker GB": usage.child_peak / 1e9}
    print_table([result | {"error %": compute_error_percent(predicted, y, labelled)}])


def measure_growth(n_rows: int) -> None:
    cases = {
        "l1": {"representation": "l1"},
        "lnp": {"representation": "lnp"},
        "lsr, absolute": {"representation": "lsr", "affinity": "absolute"},
        "lrr, colinkage": {"representation": "lrr", "affinity": "colinkage"},
    }
    results = []
    for name, settings in cases.items():
        config, result = ModelConfig(**settings), {"model": name}
        for n in (n_rows, 10 * n_rows):
            X = as_row_blocks(make_subspaces(n, 64)[0])
            graph, seconds = time_call(
                lambda X=X, r=config: build_graph(fit_representation(X, r).fit, r)
            )
            result[f"{n:,} rows, s"] = seconds
        results.append(result | {"edge recall": graph.recall})
    print_table(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["lasso", "fashion", "nnlrs", "growth"])
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--work", type=Path, help="keep the run here, so that a rerun resumes it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work_directory = args.work or Path(scratch)
        if args.benchmark == "lasso":
            compare_with_lasso(args.directory)
        elif args.benchmark == "fashion":
            run_label_command(
                *datasets.load_dataset("fashion"), 30, work_directory, "--representation", "l1"
            )
        elif args.benchmark == "nnlrs":
            X, y = datasets.load_dataset("usps", args.directory)
            keep = np.isin(y, [1, 2, 3, 4])
            run_label_command(
                X[keep],
                y[keep] - 1,
                30,
                work_directory,
                "--representation",
                "nnlrs",
                "--workers",
                "2",
            )
        else:
            measure_growth(21_000)


if __name__ == "__main__":
    main()
