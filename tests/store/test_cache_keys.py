"""After any change of settings or inputs, a rerun equals a fresh run."""

import tempfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.neighbors import kneighbors_graph

from dasklrr import pipeline
from dasklrr.blocks import as_row_blocks
from dasklrr.config import GraphConfig, ModelConfig, RepresentationConfig
from dasklrr.errors import InputError, LimitError
from dasklrr.graph import affinities
from dasklrr.store.cache_keys import KeyBuilder
from dasklrr.workflow.stages import select_fields

pytestmark = pytest.mark.filterwarnings("ignore")

NEIGHBORS = {"representation": "neighbors", "scaling": "none"}
LRR = {"representation": "lrr", "rank": 4}
KERNEL = {"representation": "mklrr", "rank": 4}
ABSOLUTE = LRR | {"affinity": "absolute"}
# For each setting or input: a job that reads it, and a value other than that job's.
CHANGES = {
    "representation": (LRR, "lsr"),
    "scaling": (NEIGHBORS, "standard"),
    "rank": (LRR, 6),
    "lam": ({"representation": "lsr"}, 0.3),
    "affine": (LRR, True),
    "label_constraint": (LRR, True),
    "error": (LRR | {"max_iter": 5}, "entries"),
    "beta": ({"representation": "glrr", "rank": 4, "max_iter": 5}, 2.0),
    "candidates": ({"representation": "lnp"}, 6),
    "solver": (LRR | {"max_iter": 5}, "alm"),
    "directions": (NEIGHBORS, 3),
    "tol": (LRR, 0.2),
    "max_iter": (LRR, 1),
    "svd": (LRR, "randomized"),
    "kernel": (KERNEL, "polynomial"),
    "bandwidth": (KERNEL, 0.4),
    "degree": (KERNEL | {"kernel": "polynomial"}, 3),
    "landmarks": (KERNEL, 20),
    "kernel_error": (KERNEL, "matrix"),
    "gamma": (KERNEL, 1.0),
    "seed": (NEIGHBORS, 1),
    "antipodal": (NEIGHBORS, True),
    "recall": (KERNEL, 0.5),
    "affinity": (LRR, "euclidean"),
    "n_neighbors": (NEIGHBORS, 5),
    "links": (ABSOLUTE, 5),
    "threshold": (ABSOLUTE, 0.5),
    "sharpness": (NEIGHBORS, 1.0),
    "propagation": (NEIGHBORS, "poisson"),
    "sigma": (NEIGHBORS, 0.2),
    "alpha": (NEIGHBORS | {"propagation": "lgc"}, 0.5),
    "refine": (NEIGHBORS, True),
    "joint": (NEIGHBORS, 1),
    "pull": (NEIGHBORS | {"joint": 1}, 3.0),
    "regression": (NEIGHBORS, 50),
    "class_shares": (NEIGHBORS, "equal"),
    "data": (NEIGHBORS, "shifted.npz"),
    "labels": (LRR | {"label_constraint": True}, "relabelled.csv"),
    "graph": (NEIGHBORS | {"graph": "W5.npz"}, "W9.npz"),
    "batch": (NEIGHBORS | {"batch": "site"}, "day"),
    "n_clusters": (NEIGHBORS | {"n_clusters": 5}, "auto"),
    "resolution": (NEIGHBORS | {"n_clusters": "auto"}, 2.0),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    y = np.arange(90) % 3
    X = 1 + 2 * np.eye(8)[y] + rng.normal(size=(90, 8))
    batches = {"site": np.arange(90) % 2, "day": np.arange(90) // 45}
    np.savez(directory / "X.npz", X=X, **batches)
    np.savez(directory / "shifted.npz", X=np.roll(X, 3, axis=0), **batches)
    for k in (5, 9):
        sp.save_npz(directory / f"W{k}.npz", kneighbors_graph(X, k))
    for name, classes in {"labels": "abc", "relabelled": "abb"}.items():
        lines = "".join(f"{i},{classes[y[i]]}\n" for i in range(12))
        (directory / f"{name}.csv").write_text(f"id,label\n{lines}12,c\n")
    return directory


def run_job(inputs, store, data="X.npz", labels="labels.csv", graph=None, **settings):
    """Return the job's table, model selection and settings, or the message of its `InputError`."""
    out, settings["graph"] = store.with_suffix(".csv"), graph and inputs / graph
    try:
        if n_clusters := settings.pop("n_clusters", None):
            summary = pipeline.cluster(inputs / data, n_clusters, out, store, **settings)
        else:
            summary = pipeline.label(inputs / data, inputs / labels, out, store, **settings)
    except InputError as error:
        return str(error)
    return out.read_text(), summary["choice"], summary["recipe"]


def assert_rerun_equals_fresh_run(inputs, *jobs):
    with tempfile.TemporaryDirectory() as directory:
        results = [run_job(inputs, Path(directory, "rerun.zarr"), **job) for job in jobs]
        assert results[-1] == run_job(inputs, Path(directory, "fresh.zarr"), **jobs[-1])
    return results


def test_changes_cover_every_setting():
    assert {field.name for field in fields(ModelConfig)} <= CHANGES.keys()


@pytest.mark.parametrize("name", CHANGES)
def test_rerun_equals_fresh_run_after_one_change(inputs, name):
    job, value = CHANGES[name]
    before, after = assert_rerun_equals_fresh_run(inputs, job, job | {name: value})
    assert not isinstance(after, str), after
    # On so few rows the SVD and the neighbour search are exact, whatever these two settings say.
    assert before[0] != after[0] or name in ("svd", "recall")


@st.composite
def draw_job(draw):
    names = draw(st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=3))
    job = {key: value for name in names for key, value in CHANGES[name][0].items()}
    return job | {name: CHANGES[name][1] for name in names if draw(st.booleans())}


@given(jobs=st.lists(draw_job(), min_size=2, max_size=3))
@example(jobs=[{}, {"labels": "relabelled.csv"}])
def test_rerun_equals_fresh_run_after_any_sequence_of_jobs(inputs, jobs):
    assert_rerun_equals_fresh_run(inputs, *jobs)


def test_stage_cannot_read_a_setting_outside_its_key():
    assert not hasattr(select_fields(ModelConfig(), RepresentationConfig), "n_neighbors")
    assert not hasattr(select_fields(ModelConfig(), GraphConfig), "sigma")


def test_build_key_rejects_row_blocks_of_unknown_origin():
    keys, rows = KeyBuilder(), as_row_blocks(np.eye(3))
    with pytest.raises(TypeError, match="unregistered RowBlocks"):
        keys.build_key("graph", lambda X: X, rows)
    assert keys.build_key("graph", lambda X: X, keys.register(rows, "digest"))["X"] == "digest"


def test_graph_command_checks_the_matching_limit_on_a_stored_model(files, monkeypatch):
    pipeline.label(files.data, files.labels, files.out, **LRR)
    monkeypatch.setattr(affinities, "MAX_MATCHING_ROWS", 299)
    with pytest.raises(LimitError, match="matching takes at most 299 rows, not 300"):
        pipeline.graph(files.store, affinity="matching")


@pytest.mark.parametrize("stage", [pipeline.represent, pipeline.graph])
def test_open_run_reads_a_stage_computed_without_labels(files, stage):
    pipeline.ingest(files.data, files.store)
    stage(files.store, **LRR)
    job = pipeline.open_run(files.store).job
    assert (job.config.rank, len(job.representation.fit.embedding.gather())) == (4, 300)
