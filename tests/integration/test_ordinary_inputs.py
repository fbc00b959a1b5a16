"""The default model on data with one common defect: it is accurate, or reports that it is not."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier

from dasklrr import GraphClassifier, GraphClustering
from dasklrr.errors import DasklrrWarning
from dasklrr.neighbors import ivf
from dasklrr.workflow import graph
from tests.support.synthetic import make_subspaces, mask_labels, sample_labelled_indices

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_gaussians(sizes, n_features, gap, seed=0):
    """Return unit Gaussians whose centres are `gap` apart, and each row's group."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    axes = np.linalg.qr(rng.normal(size=(n_features, len(sizes))))[0].T
    return rng.normal(size=(len(truth), n_features)) + gap / np.sqrt(2) * axes[truth], truth


def fit_and_score(X, truth, per_class, **settings):
    """Return the model, its accuracy on the unlabelled rows, and the labelled rows."""
    rows = sample_labelled_indices(truth, per_class, 0) if np.isscalar(per_class) else per_class
    model = GraphClassifier(**settings).fit(X, mask_labels(truth, rows))
    return model, np.delete(model.transduction_ == truth, rows).mean(), rows


def score_peer(model, X, truth, rows):
    return np.delete(model.fit(X[rows], truth[rows]).predict(X) == truth, rows).mean()


def make_noisy_columns():
    return make_gaussians([7000, 7000], 200, 3.5)


def make_one_hot_columns():
    levels = np.random.default_rng(0).integers(24, size=(14_000, 4))
    return np.eye(24)[levels].reshape(-1, 96), levels[:, 2] % 3


@pytest.mark.parametrize("data", [make_noisy_columns, make_one_hot_columns])
def test_uninformative_graph_keeps_baseline_accuracy_and_true_estimates(data):
    X, truth = data()
    model, accuracy, rows = fit_and_score(X, truth, 40)
    baseline = score_peer(LogisticRegression(), X, truth, rows)
    assert accuracy > baseline - 0.03
    assert model.choice_["estimate"] == pytest.approx(accuracy, abs=0.1)
    assert model.choice_["baseline"] == pytest.approx(baseline, abs=0.12)


@pytest.mark.parametrize("per_class", [1, 6])
@pytest.mark.parametrize(("n_features", "gap"), [(4, 7), (24, 8), (150, 10)])
@pytest.mark.parametrize("fault", ["offset", "column"])
def test_accuracy_is_invariant_to_an_offset_or_a_rescaled_column(fault, n_features, gap, per_class):
    X, truth = make_gaussians([120] * 3, n_features, gap)
    expected = fit_and_score(X, truth, per_class)[1]
    X = X + 3e6 if fault == "offset" else X * np.r_[1e4, np.ones(n_features - 1)]
    assert fit_and_score(X, truth, per_class)[1] > expected - 0.02 > 0.95


@pytest.mark.parametrize("value", [999_999, -3e38])
@pytest.mark.parametrize("settings", [{}, {"representation": "neighbors", "scaling": "none"}])
def test_one_extreme_value_affects_one_row(settings, value):
    X, truth = make_gaussians([500] * 3, 20, 6)
    X = X.astype(np.float32)
    before = fit_and_score(X, truth, 8, **settings)[0]
    X[11, 4] = value
    after = fit_and_score(X, truth, 8, **settings)[0]
    assert np.mean(after.transduction_ != before.transduction_) < 0.005
    assert after.outlier_scores_.argmax() == 11


@pytest.mark.parametrize("per_class", [1, 8])
def test_sentinel_for_missing_values_does_not_determine_the_classes(per_class):
    X, truth = make_gaussians([700] * 3, 14, 8)
    X[:, :3][np.random.default_rng(1).random((2100, 3)) < 0.08] = -9999
    assert fit_and_score(X, truth, per_class)[1] > 0.95


@pytest.mark.parametrize("n_features", [2, 5])
def test_rare_classes_far_from_the_rest_stay_apart(n_features):
    truth = np.repeat([0, 1, 2], [1440, 30, 30])
    X = np.random.default_rng(0).normal(size=(1500, n_features)) + 100 * truth[:, None]
    model = fit_and_score(X, truth, 5)[0]
    assert_array_equal(model.transduction_, truth)
    assert np.median(model.predict_proba(X[1440:] + 0.1).max(axis=1)) > 0.9
    if n_features > 2:  # in a plane, halving the large group has a low cut value too
        assert adjusted_rand_score(truth, GraphClustering(3).fit(X).labels_) == 1


def test_duplicate_labelled_rows_do_not_inflate_the_estimate():
    X, truth = make_gaussians([100] * 3, 20, 2.5)
    rows = (3 * sample_labelled_indices(truth, 20, 0)[:, None] + np.arange(3)).ravel()
    model, accuracy, _ = fit_and_score(X.repeat(3, axis=0), truth.repeat(3), rows)
    assert accuracy < 0.85
    assert model.choice_["estimate"] < accuracy + 0.12


def test_rows_that_are_all_equal_have_no_estimate():
    model = fit_and_score(np.ones((600, 4)), np.arange(600) % 3, 3)[0]
    assert model.choice_["estimate"] is None


def make_near_duplicates(seed=0):
    X, truth = make_gaussians([20] * 3, 48, 8, seed)
    jitter = 0.03 * np.random.default_rng(1).normal(size=(1500, 48))
    return X.repeat(25, axis=0) + jitter, truth.repeat(25)


def make_disconnected_curve():
    t = np.random.default_rng(0).random(20_000)
    t = t[150 * t % 1 < 0.7]
    return np.c_[np.cos(9 * t), np.sin(9 * t), 2 * t], (4 * t).astype(int)


@pytest.mark.parametrize(
    ("data", "per_class"),
    [(make_near_duplicates, 1), (make_near_duplicates, 5), (make_disconnected_curve, 20)],
)
def test_disconnected_graph_is_fully_labelled(data, per_class):
    X, truth = data()
    model, accuracy, rows = fit_and_score(X, truth, per_class)
    assert model.n_components_ > 20
    assert model.n_unreached_ == 0
    assert accuracy > score_peer(KNeighborsClassifier(1), X, truth, rows) - 0.03


@pytest.mark.parametrize("seed", range(3))
def test_near_duplicate_groups_are_merged_into_clusters(seed):
    X, truth = make_near_duplicates(seed)
    assert adjusted_rand_score(truth, GraphClustering(3).fit(X).labels_) > 0.9


@pytest.mark.parametrize("shift", [12, 25])
def test_labels_in_one_batch_reach_the_other(shift):
    X, truth = make_gaussians([400] * 3, 40, 9)
    second = np.arange(1200) % 2 == 1
    X = np.c_[X, shift * second + np.random.default_rng(1).normal(size=1200)]
    rows = 2 * sample_labelled_indices(truth[~second], 5, 0)
    assert fit_and_score(X, truth, rows)[1] > 0.97


def test_a_separate_group_without_labels_stays_unreached_in_many_columns():
    X, truth = make_gaussians([300] * 3, 40, 16)
    with pytest.warns(DasklrrWarning, match="reaches 300 rows"):
        model, accuracy, _ = fit_and_score(X, truth, sample_labelled_indices(truth[:600], 10, 0))
    assert model.choice_["estimate"] == pytest.approx(accuracy, abs=0.05)


def test_default_resolves_a_spiral_that_the_sample_cannot():
    rng = np.random.default_rng(0)
    truth, angle = np.arange(30_000) % 2, 60 * np.sqrt(rng.uniform(0.01, 1, 30_000))
    arms = angle * np.exp(1j * (angle + np.pi * truth))
    X = np.c_[arms.real, arms.imag] + rng.normal(0, 0.3, (30_000, 2))
    model, accuracy, _ = fit_and_score(X, truth, 80)
    assert (
        accuracy
        > fit_and_score(X, truth, 80, representation="neighbors", scaling="none")[1] - 0.04
        > 0.8
    )
    assert model.choice_["estimate"] == pytest.approx(accuracy, abs=0.12)
    assert np.nansum(model.suspect_scores_ > 0.5) < 8


def test_many_classes_with_one_label_each():
    X, truth = make_gaussians([5] * 150, 300, 18)
    model, accuracy, rows = fit_and_score(X, truth, 1)
    assert accuracy > score_peer(KNeighborsClassifier(1), X, truth, rows) - 0.01
    assert model.choice_["estimate"] is None
    assert model.confidence_.max() < 0.95


@pytest.mark.parametrize("counts", [(20, 20, 20), (40, 40, 2)])
def test_predicted_size_of_a_rare_class_is_near_its_true_size(counts):
    X, truth = make_gaussians([3000, 3000, 90], 32, 6)
    rows = np.concatenate([np.flatnonzero(truth == c)[:n] for c, n in enumerate(counts)])
    assert 60 < np.sum(fit_and_score(X, truth, rows)[0].transduction_ == 2) < 135


def test_class_without_predictions_emits_a_warning():
    X = make_gaussians([600, 600], 8, 8)[0]
    y = np.full(1200, None)
    y[:10], y[600:610], y[[20, 620]] = "ant", "bee", "moth"
    with pytest.warns(DasklrrWarning, match="given these classes: moth"):
        GraphClassifier().fit(X, y)


@pytest.mark.parametrize("kind", ["identical", "noise"])
def test_estimate_is_accurate_for_uninformative_rows(kind):
    X, truth = make_gaussians([1500] * 3, 30, 7 if kind == "identical" else 0)
    X[::2] = X[0] if kind == "identical" else X[::2]
    model, accuracy, _ = fit_and_score(X, truth, 20)
    assert accuracy < 0.7
    assert (
        accuracy - 0.16 < model.choice_["estimate"] < accuracy + 0.1
    )  # 60 labels: an error of 0.06
    assert model.confidence_.mean() == pytest.approx(model.choice_["estimate"], abs=0.03)


def test_zero_count_rows_have_low_confidence_and_high_outlier_scores():
    rng, truth = np.random.default_rng(0), np.repeat([0, 1, 2], [600, 200, 200])
    X = rng.poisson(rng.gamma(0.3, 2, (3, 300))[truth] * rng.uniform(0.5, 2, (1000, 1)))
    rows = sample_labelled_indices(truth, 5, 0)
    empty = np.setdiff1d(np.arange(0, 1000, 50), rows)
    X[empty] = 0
    with pytest.warns(DasklrrWarning, match="19 of the rows of X are zero vectors"):
        model = fit_and_score(X, truth, rows)[0]
    assert model.confidence_[empty].max() < 0.4 < 0.9 < np.median(model.confidence_)
    assert set(np.argsort(model.outlier_scores_)[-len(empty) :]) == set(empty)
    with pytest.warns(DasklrrWarning, match="unfamiliar"):
        assert model.predict_proba(X[empty]).max() < 0.4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"representation": "lrr", "rank": 1}, "distinct points; try a higher rank"),
        ({"representation": "neighbors", "scaling": "unit"}, "does not suit the data"),
    ],
)
def test_degenerate_explicit_model_warns_with_the_cause(settings, cause):
    truth = np.arange(900) % 3
    X = np.random.default_rng(0).normal(size=(900, 6)) + 6 * truth[:, None] + 20
    with pytest.warns(DasklrrWarning) as caught:
        fit_and_score(X, truth, 15, **settings)
    assert any(cause in str(warning.message) for warning in caught)


def test_low_search_recall_emits_a_warning(monkeypatch):
    monkeypatch.setattr(ivf, "MAX_PROBES", 2)
    with pytest.warns(DasklrrWarning, match="recall of 0"):
        fit_and_score(*make_gaussians([6500] * 2, 30, 5), 10, representation="neighbors")


def test_selected_model_that_collapses_on_all_rows_is_replaced(monkeypatch):
    X, truth = make_subspaces(600, 120, n_classes=4, dimension=6, noise=0.02)
    solve = graph.fit_storable_representation

    def fit_rank_one(X, config, labels):
        return solve(X, replace(config, rank=1) if config.rank else config, labels)

    monkeypatch.setattr(graph, "fit_storable_representation", fit_rank_one)
    monkeypatch.setattr("dasklrr.model_selection.supervised.DEFAULT_PRIOR_ODDS", 1e-300)
    model, accuracy, _ = fit_and_score(X, truth, 10)
    assert (
        model.recipe_.representation == model.choice_["settings"]["representation"] == "neighbors"
    )
    assert "collapsed" in model.choice_["reason"]
    assert accuracy > 0.9


@pytest.mark.parametrize("per_class", [1, 5])
def test_reported_settings_reproduce_the_model(per_class):
    X, truth = make_subspaces(500, 120, n_classes=5, dimension=10, noise=0.5)
    first = fit_and_score(X, truth, per_class, random_state=5)[0]
    again = fit_and_score(X, truth, per_class, **first.choice_["settings"])[0]
    assert_array_equal(again.label_distributions_, first.label_distributions_)


def shift_columns(X, rng):
    return X + rng.uniform(-1e4, 1e4, X.shape[1]), np.arange(len(X))


def rescale_values(X, rng):
    return X * 10.0 ** rng.uniform(-8, 8), np.arange(len(X))


def with_a_column_rescaled(X, rng):
    units = rng.permutation(np.r_[10 ** rng.uniform(2, 6), np.ones(X.shape[1] - 1)])
    return X * units, np.arange(len(X))


def with_near_copies(X, rng):
    copies = X[rng.choice(len(X), 100).repeat(30)]
    return np.r_[X, copies + rng.normal(0, 0.01, copies.shape)], np.arange(len(X))


def with_a_corrupt_cell(X, rng):
    X = X.copy()
    X[rng.integers(len(X)), rng.integers(X.shape[1])] = rng.choice([-1, 1]) * 10 ** rng.uniform(
        4, 30
    )
    return X, np.arange(len(X))


def shuffle_rows(X, rng):
    order = rng.permutation(len(X))
    return X[order], np.argsort(order)


@pytest.mark.parametrize(
    "change",
    [
        shift_columns,
        rescale_values,
        with_a_column_rescaled,
        with_near_copies,
        with_a_corrupt_cell,
        shuffle_rows,
    ],
)
@settings(max_examples=2)
@given(
    seed=st.integers(0, 2**16), n_features=st.sampled_from([40, 10, 110]), count=st.integers(1, 8)
)
def test_labels_are_invariant_to_perturbation(change, seed, n_features, count):
    """At a size past both the samples and the exact search."""
    X, truth = make_gaussians([7000, 4000, 2000], n_features, 7, seed)
    rows = sample_labelled_indices(truth, count, seed)
    before, accuracy, _ = fit_and_score(X, truth, rows)
    changed, indices = change(X, np.random.default_rng(seed))
    y = np.full(len(changed), -1)
    y[indices[rows]] = truth[rows]
    after = GraphClassifier().fit(changed, y).transduction_[indices]
    assert accuracy > 0.95
    assert np.mean(after == before.transduction_) > 0.98
