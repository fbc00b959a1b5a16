import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dasklrr import GraphClassifier
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.diagnostics.calibration import AccuracyEstimate
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.smoothing import smooth_features
from dasklrr.labels import Labels
from dasklrr.model_selection.folds import assign_stratified_folds
from dasklrr.model_selection.sample import MAX_SAMPLE_CLASSES, MAX_SAMPLE_LABELS, SelectionSample
from dasklrr.semi_supervised.ensemble.likelihood import Likelihood
from dasklrr.semi_supervised.ensemble.models import fit_ensemble_weights
from dasklrr.semi_supervised.joint import RIDGE_PENALTY, augment_embedding, fit_whitening
from dasklrr.semi_supervised.scores import propagate_and_center


@pytest.mark.parametrize("propagation", ["smooth", "lgc"])
def test_out_of_fold_predictions_equal_a_fit_without_the_fold(propagation):
    X, y = np.random.default_rng(0).normal(size=(300, 5)), np.full(300, -1)
    y[:24] = np.arange(24) % 3
    settings = {"representation": "neighbors", "propagation": propagation}
    predictions = GraphClassifier(**settings).fit(X, y).suggested_labels_
    folds = assign_stratified_folds(Labels(np.arange(24), y[:24], 3), 5, 0)
    graph = build_sharded_graph(X, ModelConfig(representation="neighbors"))
    for fold in range(5):
        training, held_out = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        scores = propagate_and_center(
            graph, Labels(training, y[training], 3), ModelConfig(**settings)
        ).scores.gather()
        assert_array_equal(predictions[held_out], scores[held_out].argmax(axis=1))


def build_sharded_graph(X, config):
    graph = build_knn_graph(as_row_blocks(X, 70), config)
    return ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes)


@pytest.mark.usefixtures("each_executor")
def test_smoothing_equals_the_dense_formula_with_equal_rows_and_many_columns():
    X = np.random.default_rng(0).normal(size=(200, 70)).astype(np.float32)
    X[150:] = X[:50]
    graph = build_knn_graph(as_row_blocks(X, 70), ModelConfig())
    W, nodes = graph.build_adjacency().gather().toarray(), graph.nodes.gather()
    S = F = X[np.unique(nodes, return_index=True)[1]]
    for _ in range(3):
        S = 0.3 * F + 0.7 * W @ S / W.sum(axis=1, keepdims=True)
    result = smooth_features(
        ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes), as_row_blocks(X, 45)
    )
    assert_allclose(result.gather(), S[nodes], atol=1e-5)


@pytest.mark.parametrize("best", range(3))
def test_dominant_base_model_gets_the_ensemble_weight(best):
    rng = np.random.default_rng(0)
    codes, base_scores = rng.integers(4, size=200), rng.normal(size=(3, 200, 4))
    base_scores[best] += 3 * np.eye(4)[codes]
    prior = np.array([0.1, 0.3, 0.6])
    assert fit_ensemble_weights(base_scores, codes, prior)[best] > 0.75
    assert_allclose(fit_ensemble_weights(base_scores[:, :0], codes[:0], prior), prior)


def test_accuracy_interval_has_90_percent_coverage():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(200):
        scores = rng.normal(size=(2040, 4))
        truth = (rng.uniform(1, 5) * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        result = AccuracyEstimate.from_scores(scores[40:], scores[:40], truth[:40], noise_rate=0)
        is_covered.append(
            result.low <= np.mean(scores[40:].argmax(axis=1) == truth[40:]) <= result.high
        )
    assert 0.85 < np.mean(is_covered) < 0.99


def test_selection_sample_is_bounded_in_rows_labels_and_classes():
    X = np.random.default_rng(0).normal(size=(60_000, 3))
    sample = SelectionSample.from_rows(
        as_row_blocks(X), Labels(np.arange(50_000), np.arange(50_000) % 1000, 1000), 2000, 0
    )
    assert len(sample.X) <= 2000 + MAX_SAMPLE_LABELS
    assert (
        sample.labels.counts.tolist()
        == [MAX_SAMPLE_LABELS // MAX_SAMPLE_CLASSES] * MAX_SAMPLE_CLASSES
    )


@settings(deadline=None, max_examples=30, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(2, 5))
def test_no_fold_holds_out_an_entire_class(codes, n_folds):
    labels = Labels(np.arange(len(codes)), np.array(codes), 6)
    folds = assign_stratified_folds(labels, n_folds, 0)
    assert ((folds >= 0) == labels.can_hold_out).all()
    assert all(set(labels.codes[folds != fold]) == set(codes) for fold in range(n_folds))


def test_balanced_label_sample_is_independent_of_row_order():
    labels = Labels(np.arange(5000), np.r_[np.arange(4997) % 2, 2, 2, 2], 3)
    subset = labels.select_subset(labels.sample_balanced(403))
    assert subset.counts.tolist() == [200, 200, 3]
    assert 2200 < np.median(subset.rows) < 2800


def test_likelihood_fit_recovers_temperature_and_noise_rate():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 5))
    truth = (4 * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    is_flipped = rng.random(4000) < 0.2
    codes = np.where(is_flipped, (truth + rng.integers(1, 5, 4000)) % 5, truth)
    result = Likelihood.fit(scores, codes)
    assert result.noise == pytest.approx(0.2, abs=0.02)
    assert 3 < result.inverse_temperature < 5.3  # the grid's step is two fifths
    assert (
        abs(result.compute_label_error_probability(scores, codes).mean() - is_flipped.mean()) < 0.02
    )


def test_augmented_embedding_equals_leave_one_out_ridge_regression():
    rng = np.random.default_rng(0)
    X, classes = rng.normal(size=(40, 6)), np.arange(40) % 3
    rows = as_row_blocks(X, 9)
    Z = rows.map_broadcast(fit_whitening(rows.gather(), len(rows), ModelConfig(scaling="none")))
    Q = augment_embedding(rows, Z, as_row_blocks(classes, 9), 3, pull=2)[0].gather()[:, 6:]
    F, Y = X - X.mean(axis=0), np.eye(3)[classes] - np.bincount(classes) / 40
    expected = []
    for row in range(40):
        A, B = np.delete(F, row, axis=0), np.delete(Y, row, axis=0)
        expected.append(
            F[row] @ np.linalg.solve(A.T @ A + RIDGE_PENALTY * (F**2).sum() * np.eye(6), A.T @ B)
        )
    expected = np.array(expected) * 2 * np.linalg.norm(F) / np.linalg.norm(expected)
    assert_allclose(Q @ Q.T, expected @ expected.T, atol=1e-3)  # equal but for a rotation
