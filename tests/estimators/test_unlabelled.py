"""Markers for unlabelled rows in a clustering's `y` and in predictions; display of a fit."""

import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client
from numpy.testing import assert_array_equal, assert_equal
from sklearn.datasets import make_blobs

from dasklrr import GraphClassifier, GraphClustering
from dasklrr.errors import DasklrrWarning
from dasklrr.estimators import base
from dasklrr.graph.edges import Graph

NOISE = np.random.default_rng(0).normal(size=(120, 5))
X, TRUTH = make_blobs(120, 4, centers=2, random_state=0)


def cluster_noise(y=None, **settings):
    return GraphClustering(3, representation="neighbors", **settings).fit(NOISE, y)


@pytest.mark.parametrize("values", [[-1, 0, 1], [-1.0, 0.0, 1.0], [-1, 1], [-1, -1, -1, 1]])
def test_a_fully_labelled_y_with_the_class_minus_one_is_ignored(values):
    with pytest.warns(DasklrrWarning, match="y is ignored"):
        model = cluster_noise(np.resize(values, 120))
    assert_array_equal(model.labels_, cluster_noise().labels_)


@pytest.mark.parametrize("values", [[0, 1, -1, -1, -1], [0, 1, np.nan], [0, 1, None]])
def test_a_partly_labelled_y_guides_the_clusters(values):
    y = np.resize(values, 120)
    labelled = np.arange(120) % len(values) < 2
    assert_array_equal(cluster_noise(y).labels_[labelled], y[labelled])


def test_propagation_settings_apply_to_a_guided_clustering():
    y = np.where(np.arange(120) < 9, np.arange(120) % 3, -1)
    confidences = [
        cluster_noise(y, **settings).confidence_
        for settings in ({}, {"sigma": 0.1}, {"propagation": "lgc", "alpha": 0.5})
    ]
    assert len(np.unique(confidences, axis=0)) == 3


@pytest.mark.parametrize(
    ("dtype", "marker"),
    [(np.int8, -1), (np.uint8, -1), (float, np.nan), (bool, None), (str, None), (object, None)],
)
def test_a_row_without_edges_is_unreached_if_y_has_no_marker(dtype, marker):
    W = sp.block_diag([sp.csr_array(1 - np.eye(5))] * 2, "csr")
    y = np.repeat([0, 1], 5).astype(dtype)
    model = GraphClassifier(affinity="precomputed").fit(W, y)
    assert model.predict(W).dtype == y.dtype
    with pytest.warns(DasklrrWarning, match="unfamiliar"):
        predictions = model.predict(np.r_[W[[9]].toarray(), np.zeros((1, 10))])
    assert_equal(predictions.tolist(), [y[9], marker])


@pytest.mark.parametrize("model", [GraphClassifier("neighbors"), GraphClustering(2)])
def test_displaying_a_fit_does_not_gather_the_graph(model, monkeypatch):
    monkeypatch.setattr(base, "MAX_COPIED_VALUES", 0)
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with Client(n_workers=1, processes=False, host="127.0.0.1", protocol="tcp://", **addresses):
        model.fit(X, np.where(np.arange(120) < 10, TRUTH, -1))
        with monkeypatch.context() as patch:
            patch.setattr(Graph, "to_scipy", lambda self: pytest.fail("the graph was gathered"))
            assert "confidence_" in model._repr_html_()
        assert model.graph_.shape == (120, 120)
        model.fit(X, np.where(np.arange(120) < 10, TRUTH, -1))
    assert "text/html" in model._repr_mimebundle_()
    assert "confidence_" in {name: getattr(model, name, None) for name in dir(model)}
