from unittest import mock

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.graph.affinities import as_points
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.neighbors import exact, find_exact_neighbors, find_neighbors, find_row_neighbors, ivf
from dasklrr.neighbors.index import IVFIndex


def make_points(n_rows, n_columns=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns)).astype(np.float32)


def build_dense_graph(X, block_rows=None, **settings):
    graph = build_knn_graph(as_row_blocks(X, block_rows), ModelConfig(**settings))
    nodes = graph.nodes.gather()
    return graph.build_adjacency().gather().toarray()[np.ix_(nodes, nodes)]


def compute_expected_graph(squares, k):
    np.fill_diagonal(squares, np.inf)
    kth_distance = np.sort(squares, axis=1)[:, k - 1 : k]
    A = np.exp(-4 * squares / kth_distance) * (squares <= kth_distance)
    return (A + A.T) / 2


@given(st.integers(2, 60), st.integers(1, 70), st.integers(1, 12))
def test_graph_follows_its_formula_under_any_chunking(n_rows, block_rows, k):
    X = make_points(n_rows)
    expected = compute_expected_graph(cdist(X, X, "sqeuclidean"), min(k, n_rows - 1))
    assert_allclose(build_dense_graph(X, block_rows, n_neighbors=k), expected, atol=1e-4)


def test_antipodal_neighbours_use_the_absolute_cosine():
    X = make_points(900, 6)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    expected = compute_expected_graph(2 - 2 * np.abs(X.astype(float) @ X.T), 10)
    assert_allclose(build_dense_graph(X, antipodal=True), expected, atol=1e-4)


def test_exact_search_across_shards(each_executor):
    X = make_points(5000) + 100
    distances, keys = KDTree(X).query(X, 6)
    with dask.config.set({"dasklrr.memory": "8MB"}):
        result, squares = find_row_neighbors(as_row_blocks(X, 700), 5)
        assert (result.gather() == keys[:, 1:]).mean() > 0.9999
        assert_allclose(squares.gather(), distances[:, 1:] ** 2, atol=1e-4)


def test_approximate_search_reports_its_recall(monkeypatch):
    monkeypatch.setattr(ivf, "ROWS_PER_CELL", 24)  # enough cells to need regions
    X = make_points(20_000, 6)
    result = find_neighbors(as_row_blocks(X), 10, recall=0.9, use_row_ids=True)
    keys, expected = result.keys.gather()[result.nodes.gather()], KDTree(X).query(X, 11)[1][:, 1:]
    recall = (keys[:, :, None] == expected[:, None]).any(axis=2).mean()
    assert 0.88 < recall < 0.97
    assert result.recall == pytest.approx(recall, abs=0.03)


def test_duplicate_rows_merge_into_one_node_without_changing_other_edges():
    X = make_points(50)
    W = build_dense_graph(np.r_[X, np.repeat(X[:1], 14, axis=0)])
    assert_allclose(W[:50, :50], build_dense_graph(X), atol=1e-5)
    assert_array_equal(W[-1], W[0])


@pytest.mark.parametrize("n_rows", [1, 30, 13_000])
def test_identical_rows_make_a_single_node(n_rows):
    graph = build_knn_graph(as_row_blocks(np.ones((n_rows, 3))), ModelConfig())
    assert graph.build_adjacency().gather().toarray().tolist() == [[0]]


def test_exact_search_pads_when_k_exceeds_key_count():
    keys, squares = find_exact_neighbors(
        np.float32([[0], [3]]), np.float32([[0], [2]]), 2, np.array([0, -1])
    )
    assert keys.tolist() == [[1, -1], [1, 0]]
    assert squares.tolist() == [[4, np.inf], [1, 9]]


@given(st.integers(3, 90), st.integers(1, 6), st.booleans())
def test_exact_search_is_invariant_to_key_partitioning(n_rows, k, antipodal):
    X, self_indices = make_points(n_rows), np.arange(n_rows)
    whole = find_exact_neighbors(X, X, k, self_indices, antipodal)
    with mock.patch.object(exact, "MAX_KEYS_PER_SCAN", 7):
        parts = find_exact_neighbors(X, X, k, self_indices, antipodal)
    assert_array_equal(parts[0], whole[0])
    assert_allclose(parts[1], whole[1], atol=1e-4)


def test_ivf_index_reaches_target_recall_and_is_batch_invariant():
    keys, queries = make_points(15_000, 8), make_points(500, 8, seed=1)
    index = IVFIndex(keys, 10, 0.95, antipodal=False, seed=0)
    result, squares = index(queries)
    expected = KDTree(keys).query(queries, 10)[1]
    assert 2 <= index.n_probes < len(index.quantizer.centers) / 2
    assert (expected[:, :, None] == result[:, None]).any(axis=2).mean() > 0.92
    assert_allclose(squares, ((queries[:, None] - keys[result]) ** 2).sum(axis=2), atol=1e-4)
    assert_array_equal(index(queries[:3])[0], result[:3])


def test_low_dimensional_ivf_graph_is_connected():
    angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 30_000)
    ring = np.c_[np.cos(angle), np.sin(angle)]
    graph = build_knn_graph(as_row_blocks(ring), ModelConfig(n_neighbors=20))
    assert ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes).n_components == 1


@pytest.mark.parametrize("antipodal", [False, True])
def test_cross_shard_probes_return_each_neighbor_once(monkeypatch, antipodal):
    monkeypatch.setattr(ivf, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(ivf, "ROWS_PER_CELL", 60)
    X = make_points(5000, 8)
    with dask.config.set({"dasklrr.memory": "8MB"}):
        result = find_neighbors(as_row_blocks(X), 8, antipodal=antipodal, use_row_ids=True)
    assert len(result.keys.spans) > 2
    keys, squares = (
        a.gather()[result.nodes.gather()] for a in (result.keys, result.squared_distances)
    )
    distances_by_sign = [
        ((X[:, None] - sign * X[keys]) ** 2).sum(axis=2) for sign in (1, -1)[: 1 + antipodal]
    ]
    assert (np.abs(distances_by_sign - squares).min(axis=0) < 1e-4).all()
    assert (np.diff(squares, axis=1) > 0).mean() > 0.9999
    expected = KDTree(np.r_[X, -X] if antipodal else X).query(X, 9)[1][:, 1:] % len(X)
    assert (keys[:, :, None] == expected[:, None]).any(axis=2).mean() > 0.93


def test_zero_row_is_never_a_cosine_neighbor():
    X = np.r_[np.zeros((1, 200), np.float32), make_points(300, 200)]
    embedded = as_points(X, ModelConfig(representation="neighbors", affinity="cosine"))
    assert 0 not in find_exact_neighbors(embedded, embedded, 10, np.arange(len(X)))[0]
