import dask
import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs, make_circles

from dasklrr.blocks import RowBlocks, as_row_blocks
from dasklrr.errors import InputError, LimitError
from dasklrr.labels import Labels
from dasklrr.workflow.clustering import run_clustering_job, select_clustering_model
from dasklrr.workflow.graph import JobInputs
from tests.support.synthetic import (
    compute_clustering_accuracy,
    make_close_subspaces,
    make_subspaces,
    sample_labelled_indices,
)


def run_job(X, n_clusters, labels=None, **params):
    return run_clustering_job(
        JobInputs(as_row_blocks(X.astype(np.float32)), params), labels, n_clusters
    )


def select_model(X, n_clusters, **params):
    return select_clustering_model(
        JobInputs(as_row_blocks(X.astype(np.float32)), params), None, n_clusters
    )


def cluster_rows(*args, **params):
    return run_job(*args, **params).clustering.labels.gather()


def sample_labels(y, classes, per_class):
    rows = np.sort(sample_labelled_indices(y, per_class, 0))
    rows = rows[y[rows] < classes]
    return Labels(rows, y[rows], classes)


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:900], y[:900]


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_circles(1500, noise=0.07, factor=0.5, random_state=3),
        lambda: make_circles(10_000, noise=0.08, factor=0.5, random_state=0),
        make_close_subspaces,
        lambda: make_subspaces(800, 20, n_classes=6, dimension=1, noise=0.02),
        lambda: make_blobs([900, 90], centers=[[0, 0], [6, 0]], random_state=1),
    ],
    ids=[
        "rings",
        "rings that touch",
        "close subspaces",
        "lines through the origin",
        "unequal blobs",
    ],
)
def test_defaults_recover_synthetic_clusters(make):
    X, y = make()
    assert compute_clustering_accuracy(cluster_rows(X, y.max() + 1), y) > 97


def test_clusters_are_deterministic_and_scale_invariant(digits):
    X, y = digits
    first = cluster_rows(X, 10)
    assert compute_clustering_accuracy(first, y) > 70
    assert np.array_equal(first, cluster_rows(X, 10))
    assert compute_clustering_accuracy(cluster_rows(X / 1024, 10), first) > 99


def test_selection_ranks_candidates_and_keeps_user_params():
    X, _ = make_close_subspaces()
    selection = select_model(X, 5)
    losses = [candidate["loss"] for candidate in selection.candidates]
    assert losses == sorted(losses)
    assert selection.description == selection.candidates[0]["name"]
    assert selection.config.model == "lrr"
    assert select_model(X, 5, representation="neighbors").config.model == "neighbors"
    config = select_model(X, 5, rank=20, antipodal=False, n_neighbors=7).config
    assert (config.rank, config.antipodal, config.n_neighbors) == (20, False, 7)


def test_selection_reads_a_bounded_sample(monkeypatch):
    taken, take = [], RowBlocks.take
    monkeypatch.setattr(
        RowBlocks, "take", lambda self, rows: taken.append(len(rows)) or take(self, rows)
    )
    selection = select_model(make_circles(200_000, noise=0.03, random_state=0)[0], 2)
    assert "2,000 rows" in selection.reason
    assert max(taken) == 2000


@pytest.mark.parametrize("representation", ["klrr", "sslrr", "l1", "lsr", "heat"])
def test_explicit_representations_recover_subspaces(representation):
    X, y = make_subspaces(240, 30, n_classes=3, dimension=5, noise=0.02)
    assert (
        compute_clustering_accuracy(
            cluster_rows(np.abs(X) + 3 * np.eye(30)[y], 3, representation=representation), y
        )
        > 95
    )


def test_distributed_result_equals_in_process_result(request):
    X, y = make_blobs(4200, centers=np.eye(30)[:3] * 4, random_state=0)
    expected = cluster_rows(X, 3)
    request.getfixturevalue("client")
    assert compute_clustering_accuracy(cluster_rows(X, 3), expected) > 99.9
    assert compute_clustering_accuracy(expected, y) > 98


def test_labelled_classes_keep_their_ids_and_other_clusters_are_recovered(digits):
    X, y = digits
    labels = sample_labels(y, classes=7, per_class=3)
    result = cluster_rows(X, 10, labels)
    assert np.array_equal(result[labels.rows], labels.codes)
    assert np.mean(result[y < 7] == y[y < 7]) > 0.85
    assert set(result) == set(range(10))
    assert np.mean(result[y == 7] == np.bincount(result[y == 7])[7:].argmax() + 7) > 0.85


def test_labels_in_every_class_raise_the_accuracy(digits):
    X, y = digits
    guided = cluster_rows(X, 10, sample_labels(y, classes=10, per_class=3))
    assert np.mean(guided == y) > compute_clustering_accuracy(cluster_rows(X, 10), y) / 100


def test_labels_override_the_unsupervised_cut():
    X, y = make_blobs(600, centers=[[0, 0], [5, 0], [50, 0]], random_state=0)
    y = np.array([0, 1, 1])[y]
    assert compute_clustering_accuracy(cluster_rows(X, 2, scaling="none"), y) < 70
    assert np.mean(cluster_rows(X, 2, sample_labels(y, 2, 10), scaling="none") == y) > 0.97


def test_many_clusters():
    X, y = make_blobs(3000, 16, centers=150, center_box=(-4, 4), random_state=0)
    assert (
        compute_clustering_accuracy(
            cluster_rows(X, 150, representation="neighbors", scaling="none"), y
        )
        > 97
    )


def test_duplicate_rows_get_one_cluster_and_bound_n_clusters():
    X = np.random.default_rng(0).normal(size=(7, 4))
    assert sorted(cluster_rows(X, 7)) == list(range(7))
    assert (
        compute_clustering_accuracy(cluster_rows(np.tile(X, (20, 1)), 7), np.tile(np.arange(7), 20))
        == 100
    )
    with pytest.raises(InputError, match="more than the 7 distinct rows"):
        cluster_rows(np.tile(X, (20, 1)), 8)
    with pytest.raises(InputError, match="distinct rows"):
        cluster_rows(np.zeros((40, 5)), 2)


def test_near_duplicate_groups_count_as_single_rows():
    rng = np.random.default_rng(0)
    X, y = make_blobs(240, centers=5 * np.eye(3, 24), random_state=0)
    copies = rng.zipf(2, len(X)).clip(max=60)
    X, y = X.repeat(copies, axis=0), y.repeat(copies)
    X += 0.03 * rng.normal(size=X.shape)
    assert (
        compute_clustering_accuracy(
            cluster_rows(X, 3, representation="neighbors", scaling="none"), y
        )
        > 97
    )


def test_count_data_uses_32_principal_components():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 3
    X = rng.poisson(rng.gamma(1, 0.3, (3, 200))[y] * rng.lognormal(0, 0.5, (300, 1)))
    result = run_job(X, 3)
    assert (result.config.scaling, result.config.directions) == ("robust-root", 32)
    assert compute_clustering_accuracy(result.clustering.labels.gather(), y) > 97


def test_new_rows_get_the_cluster_of_their_neighbours():
    X, _ = make_circles(800, noise=0.04, factor=0.5, random_state=0)
    result = run_job(X, 2).clustering
    assert np.array_equal(result.predictor(X + 0.01)[0].argmax(axis=1), result.labels.gather())


@pytest.mark.parametrize(
    ("n_clusters", "error", "message"),
    [
        (0, InputError, "at least 1"),
        (2.0, InputError, "whole number"),
        (3001, InputError, "more than the rows"),
        (2001, LimitError, "limit of 2,000"),
        (1000, LimitError, "lower n_clusters"),
        (2, InputError, "3 classes"),
    ],
)
def test_invalid_n_clusters_raises_before_fitting(n_clusters, error, message):
    with dask.config.set({"dasklrr.memory": "300MB"}), pytest.raises(error, match=message):
        run_job(np.zeros((3000, 2)), n_clusters, Labels(np.arange(3), np.arange(3), 3))
