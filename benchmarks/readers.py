"""Time and peak memory of each streamed format, beside its library's bare read.

    python -m benchmarks.readers DIRECTORY [--rows 400000] [--formats ...] [--write-only]

`stream` is the reader alone. `ingest` is the whole stage: it also looks for NaN, takes checksums
and writes a dense copy to a run store. Each speed is also given as a multiple of the bare read's.

Files are written to DIRECTORY once and read from the page cache. Each figure comes from a fresh
process: the best time of two runs, and the growth of peak memory, both without imports.
"""

import argparse
import importlib
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anndata
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse as sp
import zarr

from dasklrr.io.readers import open_features
from dasklrr.pipeline import ingest

N_FEATURES = 96
CHUNK_ROWS = 32_768


def to_column_table(X):
    return pa.table({"id": np.arange(len(X))} | {f"f{j}": X[:, j] for j in range(N_FEATURES)})


def to_list_table(X):
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), N_FEATURES)
    return pa.table({"id": np.arange(len(X)), "vector": vectors})


def to_sparse(X):
    return sp.csr_matrix(X * (X > 1))


def write_csv(path, X):
    with pa.output_stream(path) as file:
        pyarrow.csv.write_csv(to_column_table(X[: len(X) // 4]), file)


def write_arrow(path, X):
    table = to_list_table(X)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=CHUNK_ROWS)


def write_hdf5(path, X):
    with h5py.File(path, "w") as file:
        file["X"] = X


#: For each file name, how to write it and its library's bare read.
FORMATS = {
    "dense.npy": (np.save, np.load),
    "dense.npz": (lambda p, X: np.savez(p, X=X), lambda p: np.load(p)["X"]),
    "sparse.npz": (lambda p, X: sp.save_npz(p, to_sparse(X)), sp.load_npz),
    "dense.zarr": (
        lambda p, X: zarr.create_array(p, data=X, chunks=(20_000, N_FEATURES)),
        lambda p: zarr.open_array(p)[:],
    ),
    "dense.h5": (write_hdf5, lambda p: h5py.File(p)["X"][:]),
    "sparse.h5ad": (lambda p, X: anndata.AnnData(to_sparse(X)).write_h5ad(p), anndata.read_h5ad),
    "columns.parquet": (lambda p, X: pq.write_table(to_column_table(X), p), pq.read_table),
    "lists.parquet": (lambda p, X: pq.write_table(to_list_table(X), p), pq.read_table),
    "lists.arrow": (write_arrow, lambda p: pa.ipc.open_file(pa.OSFile(str(p))).read_all()),
    "text.csv": (write_csv, pyarrow.csv.read_csv),
    "text.csv.gz": (write_csv, pyarrow.csv.read_csv),
}


def read_with_library(path, store):
    FORMATS[path.name][1](path)


def read_batches(path, store):
    for _ in open_features(path).iter_batches(CHUNK_ROWS):
        pass


def run_ingest(path, store):
    ingest(path, store)


def get_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_job(job, path):
    for lazily_imported in ("pyarrow.dataset", "dasklrr.io.readers.parquet"):
        importlib.import_module(lazily_imported)
    before, seconds = get_peak_megabytes(), []
    for _ in range(2):
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            start = time.perf_counter()
            job(path, f"{scratch}/run.zarr")
            seconds.append(time.perf_counter() - start)
        if len(seconds) == 1:
            megabytes = get_peak_megabytes() - before
    return min(seconds), megabytes


def run_in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=400_000, help="text files get a quarter")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--write-only", action="store_true")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["anndata", "pyarrow.dataset", "dasklrr.pipeline.jobs"])
    directory = args.directory / str(args.rows)
    directory.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in args.formats if not (directory / name).exists()]:
        X = np.random.default_rng(0).standard_normal((args.rows, N_FEATURES), np.float32)
        for name in missing:
            FORMATS[name][0](directory / name, X)
    for name in [] if args.write_only else args.formats:
        jobs = {read_with_library: "bare", read_batches: "stream", run_ingest: "ingest"}
        results = {job: run_in_fresh_process(measure_job, job, directory / name) for job in jobs}
        bare_seconds = results[read_with_library][0]
        cells = (
            f"{jobs[job]} {seconds:6.3f} s ({bare_seconds / seconds:4.2f}x) {peak:4.0f} MiB"
            for job, (seconds, peak) in results.items()
        )
        print(f"{name:16}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
