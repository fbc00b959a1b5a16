from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

from dasklrr.blocks import RowBlocks, as_row_blocks, make_even_bounds
from dasklrr.cluster.kmeans import assign_clusters, fit_centers
from dasklrr.cluster.metrics import (
    compute_cluster_adjacency,
    compute_modularity,
    compute_normalized_cut,
    merge_clusters,
)
from dasklrr.cluster.refinement import refine_clusters_with_gmm
from dasklrr.cluster.spectral import Partition, compute_cut_spectrum, solve_normalized_cut
from dasklrr.graph.sharded import ShardedGraph


def make_sharded_graph(W, size=10_000):
    W, shards = sp.csr_array(W), RowBlocks.from_bounds(make_even_bounds(W.shape[0], size))
    return ShardedGraph.from_adjacency(
        shards.with_blocks([W[span.start : span.stop] for span in shards.spans])
    )


def build_knn_adjacency(X, k=8):
    A = kneighbors_graph(X, k)
    return (A + A.T) / 2


def make_blobs(sizes, offsets):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = np.random.default_rng(0).normal(size=(len(y), 3))
    X[:, 0] += np.take(offsets, y)
    return X, y


def solve_cut(X, n_clusters, size=10_000, W=None):
    graph = make_sharded_graph(build_knn_adjacency(X) if W is None else W, size)
    result = solve_normalized_cut(graph, as_row_blocks(X, 100), n_clusters, seed=0)
    return result.labels.gather(), result.confidence.gather(), result


def compute_ncut(W, labels):
    return np.mean([W[labels == c][:, labels != c].sum() / W[labels == c].sum() for c in (0, 1)])


@pytest.mark.parametrize("seed", range(3))
def test_cut_value_is_near_brute_force_optimum(seed):
    side = np.arange(11) < 5
    W = np.triu(np.random.default_rng(seed).random((11, 11)), 1)
    W *= np.where(side == side[:, None], 1, 0.3)
    W += W.T
    labels, _, result = solve_cut(np.zeros((11, 1)), 2, size=4, W=W)
    optimum = min(
        compute_ncut(W, np.r_[0, rest]) for rest in product((0, 1), repeat=10) if any(rest)
    )
    assert_allclose(result.cut_value, compute_ncut(W, labels))
    assert result.cut_value <= 1.05 * optimum  # a relaxation need not find the optimum


def test_coarse_initialized_spectrum_matches_lapack():
    W = build_knn_adjacency(make_blobs([300, 300, 300], [0, 4, 8])[0]).toarray()
    values = compute_cut_spectrum(make_sharded_graph(W, 250), 3, seed=0).values
    scale = W.sum(axis=1) ** -0.5
    expected = np.linalg.eigvalsh(np.eye(900) - W * scale * scale[:, None])[: len(values)]
    assert_allclose(values, expected, atol=1e-4)


def test_path_graph_converges_in_few_iterations():
    n = 30_000  # a plain iteration would need about n products to cross it
    W = sp.diags_array([np.ones(n - 1)] * 2, offsets=[-1, 1])
    labels, _, result = solve_cut(np.zeros((n, 1)), 2, W=W, size=n)
    assert np.mean((labels == labels[0]) == (np.arange(n) < n / 2)) > 0.98
    assert result.convergence.n_iter < 400


@pytest.mark.parametrize("size", [170, 10_000])
@pytest.mark.parametrize(
    ("sizes", "offsets", "expected"),
    [
        ([200, 100, 50], [0, 50, 100], [0, 1, 2]),
        ([200, 190, 50, 40], [0, 20, 100, 120], [0, 0, 1, 1]),
        ([200, 200, 200], [0, 5.5, 100], [0, 1, 2]),
        ([200, 200, 10, 10], [0, 5.5, 100, -100], [0, 1, 1, 0]),
        ([200, 200, 10], [0, 50, 200], [0, 1, 1]),
        ([200, 200, 10], [0, 50, 200], [0, 1, 2]),
        ([400, 400, 10], [0, 6, 200], [0, 1, 2]),
        ([200, 200, 10], [0, 50, 200], [0, 0, 0]),
    ],
    ids=[
        "as many components as clusters",
        "more: the nearest join",
        "fewer: one is divided",
        "tiny ones do not use up clusters",
        "a tiny one too many",
        "a tiny one gets the cluster left over",
        "even beside a divided one",
        "one cluster",
    ],
)
def test_disconnected_graphs(sizes, offsets, expected, size):
    X, y = make_blobs(sizes, offsets)
    order = np.random.default_rng(1).permutation(len(y))
    labels, confidence, _ = solve_cut(X[order], max(expected) + 1, size)
    assert set(labels) == set(expected)
    for blob, cluster in enumerate(expected):
        majority = np.bincount(labels[np.take(expected, y[order]) == cluster]).argmax()
        assert np.mean(labels[y[order] == blob] == majority) > 0.97
    assert adjusted_rand_score(np.take(expected, y[order]), labels) > 0.93
    assert 0 <= confidence.min() <= confidence.max() <= 1


def test_isolated_nodes_join_their_nearest_cluster_without_confidence():
    X, y = make_blobs([150, 150], [0, 7])
    mask = sp.diags_array(1.0 * (np.arange(300) % 50 > 0))
    W = sp.csr_array(mask @ build_knn_adjacency(X) @ mask)
    W.eliminate_zeros()
    labels, confidence, _ = solve_cut(X, 2, W=W)
    assert adjusted_rand_score(y, labels) == 1
    assert np.array_equal(confidence == 0, np.arange(300) % 50 == 0)


def test_edgeless_graph_is_clustered_by_points():
    X, y = make_blobs([400, 400], [0, 30])
    assert adjusted_rand_score(y, solve_cut(X, 2, W=sp.csr_array((800, 800)))[0]) == 1


def test_confidence_is_lower_at_cluster_boundary():
    X, _ = make_blobs([300, 300], [0, 4])
    confidence = solve_cut(X, 2)[1]
    border = np.abs(X[:, 0] - 2) < 0.3
    assert confidence[border].mean() < confidence[~border].mean() - 0.1


def test_cluster_metrics_match_dense_definitions():
    X, y = make_blobs([60, 50, 40, 30], [0, 2, 6, 8])
    W = build_knn_adjacency(X).toarray()
    graph = make_sharded_graph(W, 70)
    adjacency = compute_cluster_adjacency(graph, as_row_blocks(y).rechunk(graph.degrees.bounds), 4)
    assert_allclose(adjacency, np.eye(4)[y].T @ W @ np.eye(4)[y])
    expected = W - np.outer(W.sum(axis=1), W.sum(axis=1)) / W.sum()
    assert_allclose(compute_modularity(adjacency), expected[y == y[:, None]].sum() / W.sum())
    assert merge_clusters(adjacency, 2).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("straight", [True, False])
def test_gmm_refines_only_linear_boundaries(straight):
    rings = make_circles(400, noise=0.07, factor=0.4, random_state=0)
    X, y = make_blobs([400, 400], [0, 4]) if straight else rings
    graph, points = make_sharded_graph(build_knn_adjacency(X)), as_row_blocks(X.astype(np.float32))
    start = X[:, 0] + X[:, 1] > 2 if straight else y ^ (np.arange(400) < 3)
    labels = as_row_blocks(start.astype(np.int32)).rechunk(points.bounds)
    cut_value = compute_normalized_cut(
        compute_cluster_adjacency(graph, labels.rechunk(graph.degrees.bounds), 2)
    )
    before = Partition(labels, labels.map(np.ones_like, np.float32), cut_value, None)
    after = refine_clusters_with_gmm(graph, points, before, 2, seed=0)
    assert cut_value > 0.01
    if straight:
        assert np.mean(after.labels.gather() == y) > 0.96 > np.mean(start == y)
        assert np.array_equal(after.confidence.gather() < 1, after.labels.gather() != start)
    else:
        assert after is before


def test_k_means_leaves_no_cluster_empty():
    points = np.r_[np.zeros((5000, 4)), np.eye(4)[:3]].astype(np.float32) + 1
    assert len(set(assign_clusters(points, fit_centers(points, 4, 0, 1), np.arange(4))[0])) == 4
