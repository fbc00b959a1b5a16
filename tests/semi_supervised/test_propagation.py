from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components

from dasklrr.blocks import RowBlocks, make_even_bounds
from dasklrr.config import PROPAGATIONS, ModelConfig
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.semi_supervised.propagation import propagate_scores


def make_sharded_graph(W, size):
    W, ranges = sp.csr_array(W), RowBlocks.from_bounds(make_even_bounds(W.shape[0], size))
    return ShardedGraph.from_adjacency(
        ranges.with_blocks([W[span.start : span.stop] for span in ranges.spans])
    )


def run_propagation(W, rows, codes, method, size, **options):
    labels = Labels(np.array(rows), np.array(codes), max(codes) + 1)
    return propagate_scores(
        make_sharded_graph(W, size), labels, ModelConfig(propagation=method, sigma=1), **options
    )


def make_connected_graph(n_nodes, seed):
    rng = np.random.default_rng(seed)
    A = rng.random((n_nodes, n_nodes)) * (rng.random((n_nodes, n_nodes)) < 0.3)
    A = np.triu(A, 1) + np.eye(n_nodes, k=1)
    return A + A.T


def compute_dense_scores(W, rows, codes, method):
    d, Y = W.sum(axis=1), np.zeros((len(W), max(codes) + 1))
    Y[rows, codes] = 1
    L, free = np.diag(d) - W, np.setdiff1d(np.arange(len(W)), rows)
    centred = Y[rows] - Y[rows].mean(axis=0)
    if method == "lgc":
        return 0.01 * np.linalg.solve(np.eye(len(W)) - 0.99 * W / np.sqrt(np.outer(d, d)), Y)
    if method == "harmonic":
        Y[free] = np.linalg.solve(L[np.ix_(free, free)], W[free] @ Y)
        return Y
    if method == "poisson":
        F = np.linalg.pinv(L)[:, rows] @ centred
        return F - d @ F / d.sum()
    G = np.linalg.inv(L + 0.001 * np.diag(d)) - 1000 / d.sum()
    noise = np.eye(len(rows)) / np.median(d[rows])
    return G[:, rows] @ np.linalg.solve(G[np.ix_(rows, rows)] + noise, centred)


@pytest.mark.parametrize("method", PROPAGATIONS)
@given(n_nodes=st.integers(6, 30), size=st.integers(5, 30), seed=st.integers(0, 99))
def test_scores_equal_the_dense_formula(method, n_nodes, size, seed):
    problem = make_connected_graph(n_nodes, seed), [0, 2, 3, 5], [1, 0, 1, 2], method
    assert_allclose(
        run_propagation(*problem, size).scores.gather(), compute_dense_scores(*problem), atol=1e-7
    )


@pytest.mark.parametrize("method", PROPAGATIONS)
def test_many_classes_in_single_precision(method, each_executor):
    problem = make_connected_graph(90, 0), list(range(0, 80, 2)), list(range(40)), method
    result, expected = run_propagation(*problem, 45, tol=1e-5), compute_dense_scores(*problem)
    assert result.convergence.gap <= 1e-5
    assert_allclose(result.scores.gather(), expected, atol=1e-3 * expected.max())


@pytest.mark.parametrize("method", PROPAGATIONS)
def test_only_labelled_components_are_reached(method):
    W = sp.block_diag(
        [
            make_connected_graph(6, 0),
            make_connected_graph(30, 1),
            [[0]],
            make_connected_graph(4, 2),
            [[0]],
        ]
    )
    W = sp.csr_array(W.toarray())
    result = run_propagation(W, [0, 1, 2, 7, 41], [0, 0, 0, 1, 0], method, 8)
    scores, reached = result.scores.gather(), result.reached.gather()
    assert_array_equal(np.flatnonzero(~reached), np.arange(36, 41))
    assert_array_equal(scores[reached].argmax(axis=1), [0] * 6 + [1] * 30 + [0])
    assert not scores[~reached].any()


@pytest.mark.parametrize("max_pairs", [0, 14, 2**20])
@given(st.integers(0, 99), st.integers(3, 40))
def test_components_equal_scipys(max_pairs, seed, size):
    A = sp.random_array((40, 40), density=0.02, rng=seed)
    count, expected = connected_components(A + A.T)
    with mock.patch("dasklrr.linalg.components.MAX_ID_PAIRS", max_pairs):
        result = make_sharded_graph(A + A.T, size)
    assert (
        result.n_components
        == count
        == len(set(zip(result.components.gather(), expected, strict=True)))
    )


@pytest.mark.parametrize("method", ["smooth", "lgc"])
def test_far_nodes_of_a_long_chain_take_the_nearer_label(method):
    W = sp.diags_array([np.ones(5999)] * 2, offsets=[-1, 1])
    result = (
        run_propagation(W, [0, 10, 5999], [0, 0, 1], method, 1000).scores.gather().argmax(axis=1)
    )
    assert not result[:2900].any()
    assert result[3100:].all()
