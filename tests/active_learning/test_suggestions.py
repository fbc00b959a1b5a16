import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from dasklrr.active_learning import suggestions as module
from dasklrr.active_learning.suggestions import select_greedy_medoids, select_suggestions
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError, LimitError
from dasklrr.graph.knn import build_knn_graph
from dasklrr.labels import Labels


def make_blobs(sizes):
    blob = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(size=(len(blob), 4))
    return (noise + 100 * blob[:, None]).astype(np.float32), blob


def run_selection(X, probabilities, labelled, count, size=64, **options):
    points = as_row_blocks(X, size)
    labels = Labels(np.array(labelled), np.zeros(len(labelled), np.int32), 2)
    graph = build_knn_graph(points, ModelConfig())
    return select_suggestions(
        graph, points, as_row_blocks(probabilities, size), labels, count, **options
    )


@given(seed=st.integers(0, 1000))
def test_each_greedy_medoid_minimises_the_objective(seed):
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=(30, 3)), rng.random(30)
    distances, nearest = cdist(X, X), np.linalg.norm(X, axis=1)
    for row in select_greedy_medoids(distances, nearest, weights, 8):
        objectives = np.minimum(distances, nearest) @ weights
        assert objectives[row] == pytest.approx(objectives.min())
        nearest = np.minimum(nearest, distances[row])


def test_unreached_components_come_first_by_size(each_executor):
    X, blob = make_blobs([200, 20, 60, 40])
    X[201:205] = X[200]
    probabilities = np.outer(blob == 0, [0.5, 0.5])
    assert_array_equal(blob[run_selection(X, probabilities, [0, 1], 5)[:3]], [2, 3, 1])
    assert_array_equal(blob[run_selection(X, probabilities, [0, 1], 2)], [2, 3])


def test_suggestions_cover_each_uncertain_region():
    X, blob = make_blobs([100] * 6)
    probabilities = np.where(blob[:, None] % 2, [0.5, 0.5], [1.0, 0.0])
    assert sorted(blob[run_selection(X, probabilities, range(0, 600, 100), 3)]) == [1, 3, 5]


def test_antipodal_rows_count_as_covered():
    X = np.repeat(np.array([[1, 0], [-1, 0], [0, 1]], np.float32), [5, 20, 5], axis=0)
    probabilities = np.full((30, 2), 0.5)
    assert_array_equal(X[run_selection(X, probabilities, [0], 1)], [[-1, 0]])
    assert_array_equal(X[run_selection(X, probabilities, [0], 1, antipodal=True)], [[0, 1]])


def test_chunking_does_not_change_the_rows(monkeypatch):
    monkeypatch.setattr(module, "SUGGESTION_SAMPLE_SIZE", 100)
    X, _ = make_blobs([500])
    probabilities = np.random.default_rng(1).dirichlet([1, 1], 500)
    assert_array_equal(*(run_selection(X, probabilities, [3], 10, size) for size in (37, 500)))


def test_large_count_gives_each_unlabelled_row_once(monkeypatch):
    monkeypatch.setattr(module, "SUGGESTION_SAMPLE_SIZE", 30)
    X = np.repeat(make_blobs([25])[0], 4, axis=0)
    rows = run_selection(X, np.tile([1.0, 0.0], (100, 1)), [0, 99], 500)
    assert sorted(rows) == list(range(1, 99))


@pytest.mark.parametrize(
    ("count", "error"), [(0, InputError), (2.5, InputError), (10**5, LimitError)]
)
def test_invalid_count_raises(count, error):
    with pytest.raises(error, match="suggestions"):
        run_selection(make_blobs([20])[0], np.ones((20, 2)), [0], count)


def test_skipped_rows_are_never_returned():
    X, blob = make_blobs([30, 10])
    probabilities = np.outer(blob == 0, [0.5, 0.5])
    assert sorted(run_selection(X, probabilities, [0], 50, skip=range(20, 40))) == list(
        range(1, 20)
    )
