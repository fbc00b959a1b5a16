"""Archive small run stores written by the importable dasklrr, with their result tables.

Run it once for each release; test_old_stores.py opens every archive in this directory:

    python tests/store/archives/make.py VERSION
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse as sp
from sklearn.neighbors import kneighbors_graph

from dasklrr import pipeline
from dasklrr.io.directory import StorageDirectory
from dasklrr.model_selection import candidates
from dasklrr.store.groups import read_group, write_group

N_FITTED_ROWS = 260
# The input file and the settings of each labelling run.
LABELLING_RUNS = {
    "default": ("X.npy", {}),
    "lrr": ("X.npy", {"representation": "lrr", "rank": 4}),
    "kernel": ("X.npy", {"representation": "mklrr", "rank": 5, "landmarks": 24}),
    "sparse": ("X.npy", {"representation": "lnp"}),
    "constrained": ("X.npy", {"representation": "heat", "label_constraint": True}),
    "large": ("X.npy", {"rank": 6}),
    "projected": ("counts.npz", {"scaling": "projected-unit"}),
    "batch": ("batches.npz", {"batch": "batch"}),
    "graph": ("X.npy", {"graph": "W.npz"}),
}


def write_inputs(directory):
    rng, y = np.random.default_rng(1), np.arange(300) % 3
    X = np.c_[np.eye(3)[y] + 0.3 * rng.normal(size=(300, 3)), 0.6 * rng.normal(size=(300, 13))]
    X, X_new = np.split(X.astype(np.float32), [N_FITTED_ROWS])
    np.save(directory / "X.npy", X)
    np.save(directory / "new.npy", X_new)
    counts = sp.csr_array(rng.poisson(rng.gamma(0.2, 2, (3, 40))[y]).astype(np.float32))
    sp.save_npz(directory / "counts.npz", counts[:N_FITTED_ROWS])
    sp.save_npz(directory / "new_counts.npz", counts[N_FITTED_ROWS:])
    batch = np.arange(N_FITTED_ROWS) % 2
    np.savez(directory / "batches.npz", X=X + np.float32(batch[:, None]), batch=batch)
    sp.save_npz(directory / "W.npz", kneighbors_graph(X[:, :3], 8))
    lines = "".join(f"{i},{'abc'[y[i]]}\n" for i in range(36))
    (directory / "labels.csv").write_text("id,label\n" + lines)


def write_stores(directory):
    for name, (data, settings) in LABELLING_RUNS.items():
        if "graph" in settings:
            settings = {"graph": directory / settings["graph"]}
        threshold = 1000 if name == "large" else candidates.LARGE_VALUES
        with mock.patch.object(candidates, "LARGE_VALUES", threshold):
            out = directory / f"{name}.csv"
            pipeline.label(directory / data, directory / "labels.csv", out, **settings)
    pipeline.cluster(directory / "X.npy", 3, directory / "clusters.csv")
    pipeline.cluster(directory / "X.npy", "auto", directory / "auto_clusters.csv")
    for name in {*LABELLING_RUNS, "clusters", "auto_clusters"} - {"batch"}:
        query = directory / ("new_counts.npz" if name == "projected" else "new.npy")
        pipeline.predict(query, directory / f"{name}.zarr", directory / f"{name}.predicted.csv")


def replace_recorded_paths(directory):
    """Replace the temporary `directory` by /data in the stores' records."""
    for file in directory.rglob("zarr.json"):
        if str(directory) in file.read_text():
            group = StorageDirectory(str(file.parent))
            text = json.dumps(read_group(group)).replace(str(directory), "/data")
            write_group(group, json.loads(text))


def clear_owner_and_mtime(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        write_inputs(directory)
        write_stores(directory)
        replace_recorded_paths(directory)
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "w:xz") as tar:
            for path in sorted(directory.iterdir()):
                tar.add(path, path.name, filter=clear_owner_and_mtime)
