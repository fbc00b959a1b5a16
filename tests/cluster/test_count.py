import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_circles
from sklearn.metrics import adjusted_rand_score

from dasklrr import GraphClustering
from dasklrr.errors import InputError
from dasklrr.workflow import clustering

KNN_SETTINGS = {"representation": "neighbors", "scaling": "none"}


def make_orthogonal_blobs(sizes, width=20):
    return make_blobs(sizes, centers=4.5 * np.eye(len(sizes), width), random_state=0)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: make_orthogonal_blobs([100] * 5), {}),
        (lambda: make_orthogonal_blobs([600, 150, 60]), KNN_SETTINGS),
        (lambda: make_circles(1000, noise=0.05, factor=0.5, random_state=0), KNN_SETTINGS),
        (
            lambda: make_blobs(1000, 16, centers=37, center_box=(-4, 4), random_state=0),
            KNN_SETTINGS,
        ),
    ],
    ids=["blobs that touch", "unequal blobs", "rings", "many blobs"],
)
def test_auto_recovers_cluster_count(make, settings):
    X, y = make()
    model = GraphClustering("auto", **settings).fit(X)
    assert model.n_clusters_ == y.max() + 1 == len(set(model.labels_))
    assert adjusted_rand_score(y, model.labels_) > 0.95


def test_resolution_scales_the_number_and_labels_bound_it():
    X, y = make_orthogonal_blobs([60] * 4)
    for resolution, expected in {1e-9: 1, 0.5: 2, 2: 8}.items():
        model = GraphClustering("auto", resolution=resolution, **KNN_SETTINGS).fit(X)
        assert model.n_clusters_ == len(set(model.labels_)) == expected
    partial_labels = np.where(np.arange(len(y)) < 30, y, -1)
    assert (
        GraphClustering("auto", resolution=0.5, **KNN_SETTINGS).fit(X, partial_labels).n_clusters_
        == 4
    )


def test_cluster_count_of_large_graph_is_estimated_on_sample(monkeypatch):
    sizes, count = [], clustering.estimate_n_clusters_on_sample
    monkeypatch.setattr(clustering, "COUNT_SAMPLE_SIZE", 300)
    monkeypatch.setattr(
        clustering,
        "estimate_n_clusters_on_sample",
        lambda P, r: sizes.append(len(P)) or count(P, r),
    )
    assert (
        GraphClustering("auto", **KNN_SETTINGS).fit(make_orthogonal_blobs([300] * 3)[0]).n_clusters_
        == 3
    )
    assert sizes == [300]


def test_auto_recovers_clusters_of_precomputed_graph():
    group = np.arange(240) // 40
    W = np.triu(np.random.default_rng(0).random((240, 240)), 1)
    W = 1.0 * (np.where(group == group[:, None], 0.7, 0.995) < W)
    model = GraphClustering("auto", affinity="precomputed").fit(W + W.T)
    assert adjusted_rand_score(group, model.labels_) == 1


@pytest.mark.parametrize("X", [np.zeros((40, 5)), np.eye(3), np.tile(np.eye(2), (20, 1))])
def test_a_few_distinct_rows_are_one_cluster(X):
    assert GraphClustering("auto").fit(X).n_clusters_ == 1


@pytest.mark.parametrize(
    ("n_clusters", "resolution", "message"),
    [
        ("many", 1, '"auto" or a whole number'),
        ("auto", 0, "above 0"),
        ("auto", np.nan, "above 0"),
        (3, 2, "drop resolution"),
    ],
)
def test_invalid_n_clusters_or_resolution_raises_input_error(n_clusters, resolution, message):
    with pytest.raises(InputError, match=message):
        GraphClustering(n_clusters, resolution=resolution).fit(np.eye(9))
