"""`graph_`, and precomputed graphs."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import kneighbors_graph

from dasklrr import GraphClassifier, GraphClustering, propagate
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.graph.user_graph import validate_adjacency

X, TRUTH = (part[:400] for part in load_digits(n_class=5, return_X_y=True))
Y = np.where(np.arange(400) < 40, TRUTH, -1)
A = sp.csr_array(kneighbors_graph(X, 10))
W = (A + A.T) / 2


def make_precomputed(**settings):
    return GraphClassifier(affinity="precomputed", **settings)


@pytest.mark.parametrize("estimator_type", [GraphClassifier, GraphClustering])
def test_graph_attribute_is_the_knn_graph_in_row_order(estimator_type):
    rows = np.random.default_rng(0).normal(size=(400, 3))
    model = estimator_type(representation="neighbors", normalize=False)
    assert not hasattr(model, "graph_")
    for features in rows, rows[::-1]:
        weights = kneighbors_graph(features, 10, mode="distance").toarray()
        weights = (weights > 0) * np.exp(-4 * (weights / weights.max(axis=1, keepdims=True)) ** 2)
        actual = pickle.loads(pickle.dumps(model.fit(features, Y))).graph_
        assert np.allclose(actual.toarray(), (weights + weights.T) / 2, atol=1e-3)
        assert (model.graph_ != actual).nnz == 0


def test_precomputed_graph_is_used_and_invariant_to_scale_and_diagonal():
    model = make_precomputed().fit(W, Y)
    assert (model.graph_ != W).nnz == 0
    assert np.mean(model.transduction_ == propagate(W, Y, "smooth").labels) > 0.98
    assert model.confidence_[40:].mean() == pytest.approx(
        np.mean(model.transduction_ == TRUTH), 0.1
    )
    for equivalent in 1e-60 * W, W.toarray() + 9 * np.eye(400):
        assert np.allclose(
            make_precomputed().fit(equivalent, Y).confidence_, model.confidence_, atol=1e-3
        )


def test_label_errors_unlabelled_components_and_suggestions_on_precomputed_graph():
    y = np.r_[Y, np.full(31, -1)]
    y[3] = 0
    with pytest.warns(DasklrrWarning, match="31"):
        model = make_precomputed().fit(sp.block_diag([W, np.ones((30, 30)), [[0]]]), y)
    assert np.nanargmax(model.suspect_scores_) == 3
    assert model.suggested_labels_[3] == 3
    assert (model.transduction_[400:] == -1).all()
    assert model.outlier_scores_.argmax() == 430
    first, second, *remaining = model.suggest(10)
    assert 400 <= first < second == 430
    assert (y[remaining] == -1).all()


def test_predictions_are_the_weighted_mean_over_edges():
    model, weights = make_precomputed().fit(W, Y), np.zeros((2, 400))
    weights[0, [50, 51]] = 3, 1
    expected = [0.75, 0.25] @ model.label_distributions_[[50, 51]]
    with pytest.warns(DasklrrWarning, match="unfamiliar"):
        assert np.allclose(model.predict_proba(weights), [expected, [0.2] * 5], atol=1e-6)
    with pytest.raises(InputError, match="to the 400 fitted rows"):
        model.predict(X)
    with pytest.warns(DasklrrWarning):  # a few nodes have all their edges in the equivalent half
        assert cross_val_score(make_precomputed(), W, TRUTH, cv=2).mean() > 0.6


def test_precomputed_graph_is_clustered():
    rng, groups = np.random.default_rng(0), np.arange(300) % 3
    weights = np.triu(rng.random((300, 300)) < np.where(groups == groups[:, None], 0.15, 0.005))
    model = GraphClustering(3, affinity="precomputed").fit(weights | weights.T)
    assert adjusted_rand_score(groups, model.labels_) > 0.97


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        (X, {}, r"square matrix of weights, not of shape \(400, 64\)"),
        (-W, {}, "negative or non-finite"),
        (W * np.nan, {}, "negative or non-finite"),
        (W * 1j, {}, "real numbers"),
        (sp.eye(400), {}, "no (links|edges)"),
        (W[:300, :300], {}, "400 entries for 300 rows"),
        (W, {"refine": True}, "need features"),
        (W, {"n_neighbors": 5}, "n_neighbors=5 is for learning a graph"),
        (W, {"representation": "lrr"}, "representation=lrr is for learning a graph"),
    ],
)
def test_invalid_precomputed_graph_raises(graph, settings, message):
    with pytest.raises(InputError, match=message):
        make_precomputed(**settings).fit(graph, Y)


def test_asymmetric_or_distance_matrix_warns():
    with pytest.warns(DasklrrWarning, match="not symmetric"):
        assert (make_precomputed().fit(A, Y).graph_ != W).nnz == 0
    distances = kneighbors_graph(X, 10, mode="distance")
    with pytest.warns(DasklrrWarning, match="seems to hold distances"):
        make_precomputed().fit(distances.maximum(distances.T), Y)
    distances.data = np.exp(-40 * distances.data / distances.data.mean())
    with warnings.catch_warnings(action="error"):
        validate_adjacency(distances + distances.T)
