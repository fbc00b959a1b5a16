import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.graph import coefficient_affinities
from dasklrr.graph.affinities import build_graph
from dasklrr.graph.matching import solve_b_matching
from dasklrr.labels import Labels
from dasklrr.representation.fitting import fit_representation

X = np.random.default_rng(0).normal(size=(60, 8)) + 0.5
Y = np.tile([0, -1, 1, 2], 15)
LABELS = Labels(np.flatnonzero(Y >= 0), Y[Y >= 0], 3)
IS_CROSS_CLASS = (Y[:, None] >= 0) & (Y >= 0) & (Y[:, None] != Y)
MODELS = [{"representation": "lrr", "rank": 5}, {"representation": "l1", "lam": 5.0}]
MODELS += [{"representation": "sslrr", "rank": 5}, {"representation": "lsr", "rank": 5}]


def fit_graph(X=X, size=25, **params):
    """Return the fit, its graph, and W with a node for each row."""
    config = ModelConfig(**params)
    fit = fit_representation(as_row_blocks(X, size), config, LABELS).fit
    result = build_graph(fit, config)
    W = result.build_adjacency().gather().toarray()
    nodes = np.arange(len(X)) if result.nodes is None else result.nodes.gather()
    return fit, result, W[np.ix_(nodes, nodes)]


def compute_directed_affinity(fit, affinity):
    C = fit.coefficients.toarray()
    A = np.abs(C) if affinity == "absolute" else C.T @ C + C @ C.T + C @ C + C.T @ C.T
    return np.maximum(A - np.diag(A.diagonal()), 0)


@pytest.mark.parametrize("affinity", ["absolute", "colinkage"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cut", [{}, {"links": 4}, {"threshold": 0.3}])
def test_coefficient_affinities_match_dense_formulas(model, affinity, cut):
    fit, _, W = fit_graph(**model, affinity=affinity, **cut)
    A = compute_directed_affinity(fit, affinity)
    A *= cut.get("threshold", 0) * A.max(axis=1, keepdims=True) <= A
    A *= np.sort(A, axis=1)[:, [-cut.get("links", 60)]] <= A
    assert A.sum() > 1
    assert_allclose(W, (A + A.T) / 2, atol=1e-5)


@pytest.mark.parametrize("affinity", ["absolute", "colinkage"])
def test_approximate_sparsification_keeps_largest_candidates_and_reports_recall(
    affinity, monkeypatch
):
    monkeypatch.setattr(coefficient_affinities, "MAX_DENSE_ROWS", 100)
    monkeypatch.setattr(coefficient_affinities, "MAX_EXACT_ROWS", 100)
    data = np.random.default_rng(1).normal(size=(500, 12)) / np.arange(1, 13) ** 0.5
    fit, result, _ = fit_graph(
        data, 150, representation="lrr", rank=8, affinity=affinity, n_neighbors=4
    )
    A, targets = compute_directed_affinity(fit, affinity), result.targets.gather()
    assert targets.shape == (500, 4)
    assert_allclose(result.weights.gather(), np.take_along_axis(A, targets, axis=1), atol=1e-6)
    recall = (np.argsort(A, axis=1)[:, -4:, None] == targets[:, None]).any(axis=2).mean()
    assert 0.7 < recall < 1
    assert_allclose(result.recall, recall, atol=0.01)


@pytest.mark.parametrize("constrained", [False, True])
def test_heat_graph_matches_dense_formula(constrained):
    params = {"scaling": "none", "n_neighbors": 5, "label_constraint": constrained}
    W = fit_graph(representation="heat", **params)[2]
    squares = cdist(X, X, "sqeuclidean")
    near = np.isin(squares.argsort(axis=1).argsort(axis=1), range(1, 6))
    edges = near | near.T
    expected = edges * np.exp(-squares / (2 * squares[edges].mean()))
    assert expected[IS_CROSS_CLASS].any()
    assert_allclose(W, expected * ~(IS_CROSS_CLASS & constrained), atol=1e-5)


@pytest.mark.parametrize("name", ["neighbors", "lrcb", "ssl1", "ssnnlrs"])
def test_label_constraint_removes_cross_class_edges(name):
    W = fit_graph(representation=name, label_constraint=True)[2]
    assert not W[IS_CROSS_CLASS].any()
    assert W[~IS_CROSS_CLASS].any()


def test_matching_is_optimal_and_balanced():
    W = np.triu(np.random.default_rng(0).random((20, 20)) ** 4, 1)
    W += W.T
    matched = solve_b_matching(sp.csr_array(W), 3).toarray()
    P = cp.Variable((20, 20), symmetric=True)
    constraints = [P >= 0, P <= 1, cp.sum(P, axis=1) <= 3]
    best = cp.Problem(cp.Maximize(cp.sum(cp.multiply(P, W))), constraints).solve()
    assert_allclose(matched.sum(), best, rtol=1e-6)
    assert (matched / (W + np.eye(20))).sum(axis=1).max() <= 3 + 1e-9


def test_lrcb_matches_the_absolute_coefficients():
    fit, _, W = fit_graph(representation="lrcb", rank=5, n_neighbors=4)
    A = compute_directed_affinity(fit, "absolute")
    degrees = (W / (np.maximum(A, A.T) + np.eye(60))).sum(axis=1)
    assert degrees.max() < 4.01
    assert degrees.mean() > 3.5


@pytest.mark.parametrize("model", [{"representation": "heat"}, *MODELS[:2]])
def test_distributed_graph_equals_local_graph(model, request):
    params = model | ({"affinity": "colinkage"} if len(model) > 1 else {"label_constraint": True})
    expected = fit_graph(**params)[2]
    request.getfixturevalue("client")
    assert_allclose(fit_graph(**params)[2], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["l1", "nnlrs"])
def test_zero_coefficients_raise_input_error(name):
    with pytest.raises(InputError, match="every coefficient zero"):
        fit_graph(representation=name, lam=1e-3)
