import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.graph.edges import Graph
from dasklrr.graph.knn import build_knn_graph


@given(st.integers(5, 40), st.integers(0, 60), st.integers(1, 50))
def test_to_scipy_uses_row_order_and_connects_duplicates_to_first_row(n_rows, n_copies, size):
    rng = np.random.default_rng(0)
    X, originals = rng.normal(size=(n_rows, 3)), rng.integers(n_rows, size=n_copies)
    squares = cdist(X, X, "sqeuclidean") + np.diag(np.full(n_rows, np.inf))
    kth_distance = np.sort(squares, axis=1)[:, 2:3]
    A = np.exp(-4 * squares / kth_distance) * (squares <= kth_distance)
    expected = np.pad((A + A.T) / 2, (0, n_copies))
    expected[np.arange(n_copies) + n_rows, originals] = expected.max(axis=1)[originals]
    rows = as_row_blocks(np.r_[X, X[originals]].astype(np.float32), size)
    W = build_knn_graph(rows, ModelConfig(n_neighbors=3)).to_scipy()
    assert_allclose(W.toarray(), np.maximum(expected, expected.T), atol=1e-4)


def test_identical_rows_stay_connected():
    W = build_knn_graph(as_row_blocks(np.ones((500, 2), np.float32)), ModelConfig()).to_scipy()
    assert W.nnz == 2 * 499
    assert_array_equal(W[[0]].toarray()[0, 1:], 1)


def test_node_mapping_defaults_to_identity():
    graph = Graph(
        as_row_blocks(np.array([[1], [2], [-1]])), as_row_blocks(np.array([[2.0], [4.0], [0.0]]))
    )
    assert_array_equal(graph.to_scipy().toarray(), [[0, 1, 0], [1, 0, 2], [0, 2, 0]])
    assert_array_equal(graph.get_node_ids(np.array([2, 0])), [2, 0])
