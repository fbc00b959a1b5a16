"""The LRR solver: against textbook inexact ALM, and its rate, memory and randomized SVD.

python -m benchmarks.solver alm --data DIRECTORY
python -m benchmarks.solver {rate,memory,wide,workers}
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter
from unittest import mock

import numpy as np
from sklearn.preprocessing import normalize

from benchmarks import datasets
from benchmarks.measure import get_peak_memory, print_table, time_call
from dasklrr import LowRankRepresentation
from dasklrr.blocks import IterationCallback, as_row_blocks, use_callback
from dasklrr.blocks.executors import LocalExecutor
from dasklrr.config import ModelConfig
from dasklrr.representation.fitting import fit_representation
from dasklrr.representation.lrr.splitting.sweeps import update_block
from tests.support.synthetic import make_subspaces


def solve_inexact_alm(rows, lam, mu=1e-6, rho=1.1, tol=1e-8):
    """Algorithm 1 of Liu et al. (2013), on the orthogonalised dictionary; samples are columns."""
    X = rows.T
    U, s, _ = np.linalg.svd(X, full_matrices=False)
    A = (U * s)[:, s > s[0] * max(X.shape) * np.finfo(float).eps]
    inverse = np.linalg.inv(np.eye(A.shape[1]) + A.T @ A)
    Z, Y2 = np.zeros((2, A.shape[1], X.shape[1]))
    E, Y1 = np.zeros((2, *X.shape))
    while True:
        U, s, Vt = np.linalg.svd(Z + Y2 / mu, full_matrices=False)
        keep = s > 1 / mu
        J = (U[:, keep] * (s[keep] - 1 / mu)) @ Vt[keep]
        Z = inverse @ (A.T @ (X - E + Y1 / mu) + J - Y2 / mu)
        residual = X - A @ Z
        shifted = residual + Y1 / mu
        E = shifted * np.maximum(1 - lam / mu / np.linalg.norm(shifted, axis=0), 0)
        data_residual, split_residual = residual - E, Z - J
        if max(np.abs(data_residual).max(), np.abs(split_residual).max()) < tol:
            return np.linalg.norm(Z, "nuc") + lam * np.linalg.norm(residual, axis=0).sum()
        Y1 += mu * data_residual
        Y2 += mu * split_residual
        mu = min(rho * mu, 1e10)


def compare_with_alm(directory):
    X, lam = normalize(datasets.load_dataset("usps", directory)[0].astype(float)), 0.05
    model, seconds = time_call(lambda: LowRankRepresentation(lam).fit(X), repeats=3)
    objective, alm_seconds = time_call(lambda: solve_inexact_alm(X, lam))
    return [
        {"solver": "inexact ALM", "objective": f"{objective:.4f}", "seconds": alm_seconds},
        {
            "solver": "dasklrr",
            "objective": f"{model.objective_:.4f}",
            "seconds": seconds,
            "times faster": alm_seconds / seconds,
        },
    ]


class IterationTimer(IterationCallback):
    def __init__(self):
        self.times = []

    def progress(self, key, fraction, note):
        self.times.append(perf_counter())


def measure_flop_rate(directory):
    """An iteration multiplies by D x rank twice, and forms a Gram matrix or its sketch."""
    square = np.random.default_rng(0).random((4096, 4096), np.float32)
    matmul_flops = (
        2 * 4096**3 / float(np.median([time_call(lambda: square @ square)[1] for _ in range(9)]))
    )
    sets = [("fashion", 0.02), *([("usps", 0.05)] if directory else [])]
    for name, lam in sets:
        X, timer, sweeps = datasets.load_dataset(name, directory)[0], IterationTimer(), []

        def run(self, work, sweeps=sweeps, untimed=LocalExecutor.run):
            result, seconds = time_call(lambda: untimed(self, work))
            sweeps += [seconds] * (work.name == update_block.__name__)
            return result

        with use_callback(timer), mock.patch.object(LocalExecutor, "run", run):
            model, seconds = time_call(lambda X=X, lam=lam: LowRankRepresentation(lam).fit(X))
        (n, d), rank = X.shape, model.rank_
        gram = 4 * d * (rank + 30) if d > max(512, 5 * (rank + 30)) else d * d
        step = float(np.median([b - a for a, b in pairwise(timer.times)]))
        operations = n * (4 * d * rank + gram)
        yield {
            "data": name,
            "rank": rank,
            "iterations": model.n_iter_,
            "fit, s": seconds,
            "matrix product, GFLOP/s": matmul_flops / 1e9,
            "fraction in a pass": operations / float(np.median(sweeps[1:])) / matmul_flops,
            "with the driver's work": operations / step / matmul_flops,
        }


def _measure_fit_memory(constrained):
    X, y = make_subspaces(200_000, 128, dimension=8)
    y[np.arange(len(y)) % 20 > 0] = -1
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # reset the peak that generating the data set
    before = get_peak_memory()
    model = LowRankRepresentation(affine=constrained)
    seconds = time_call(lambda: model.fit(X, y if constrained else None))[1]
    return {
        "model": "SSLRR" if constrained else "LRR",
        "gap": model.gap_,
        "iterations": model.n_iter_,
        "rank": model.rank_,
        "seconds": seconds,
        "peak, MB": get_peak_memory() / 1e6,
        "of which the fit, MB": (get_peak_memory() - before) / 1e6,
    }


def measure_memory(directory):
    for constrained in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_measure_fit_memory, constrained).result()


@contextmanager
def start_cluster(n_workers):
    from distributed import Client

    with Client(
        n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        fit_representation(
            as_row_blocks(make_subspaces(8192, 16)[0]), ModelConfig(representation="lrr")
        )  # imports
        yield client


def _measure_solver(rows, **settings):
    fit, seconds = time_call(
        lambda: fit_representation(rows, ModelConfig(representation="lrr", **settings)).fit
    )
    return {
        "method": fit.method,
        "rank": fit.rank,
        "gap": fit.convergence.gap,
        "iterations": fit.convergence.n_iter,
        "objective": f"{fit.objective:.3f}",
        "seconds": seconds,
    }


def compare_svd_methods(directory):
    X = make_subspaces(10_000, 4096, dimension=10)[0]
    with start_cluster(2):
        rows = as_row_blocks(X).persist()
        for svd in ("auto", "exact"):
            yield {"svd": svd} | _measure_solver(rows, rank=100, svd=svd)


def measure_worker_scaling(directory):
    X = make_subspaces(1_000_000, 128)[0]
    for n_workers in (1, 2):
        with start_cluster(n_workers):
            yield {"workers": n_workers} | _measure_solver(as_row_blocks(X).persist(), tol=1e-4)


if __name__ == "__main__":
    cases = {
        "alm": compare_with_alm,
        "rate": measure_flop_rate,
        "memory": measure_memory,
        "wide": compare_svd_methods,
        "workers": measure_worker_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--data", help="directory that holds usps.npz")
    args = parser.parse_args()
    for name in args.cases:
        print_table(list(cases[name](args.data)))
