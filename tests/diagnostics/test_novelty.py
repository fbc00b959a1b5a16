import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dasklrr
from dasklrr import GraphClassifier
from dasklrr.errors import DasklrrWarning
from tests.support.synthetic import mask_labels, sample_labelled_indices


def make_embeddings(sizes, seed=0):
    """Return unit rows of overlapping classes, in a part of 120 dimensions, and their classes."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    rows = 0.7 * rng.normal(size=(len(sizes), 30))[truth] + rng.normal(size=(len(truth), 30))
    X = rows @ rng.normal(size=(30, 120)) + rng.normal(size=(len(truth), 120))
    return X / np.linalg.norm(X, axis=1, keepdims=True), truth


@pytest.fixture(scope="module")
def partly_labelled():
    X, truth = make_embeddings([350] * 12)
    rows = sample_labelled_indices(truth[: 350 * 9], 12, 0)
    new = np.setdiff1d(np.arange(0, len(X), 10), rows)
    fitted = np.setdiff1d(np.arange(len(X)), new)
    model = GraphClassifier().fit(X[fitted], mask_labels(truth, rows)[fitted])
    return model, truth[fitted], X[new], truth[new]


def test_novel_rows_are_flagged_discounted_and_counted_as_errors(partly_labelled):
    model, truth, *_ = partly_labelled
    novel, flagged = truth >= 9, model.novelty_ > 0
    assert roc_auc_score(novel, model.novelty_) > 0.9
    assert flagged[~novel].mean() < 0.1 < 0.6 < flagged[novel].mean()
    assert model.confidence_[novel].mean() < model.confidence_[~novel].mean() - 0.2
    assert model.choice_["estimate"] < 0.85


def test_each_reported_group_is_a_novel_class(partly_labelled):
    model, truth, *_ = partly_labelled
    groups = model.choice_["missing_groups"]
    assert groups
    assert all((truth[group["rows"]] >= 9).all() for group in groups)


def test_out_of_class_annotations_lower_confidence_and_dismiss_the_group():
    X, truth = make_embeddings([400] * 8)
    y = mask_labels(truth, sample_labelled_indices(truth[:2800], 12, 0))
    before = GraphClassifier().fit(X, y)
    assert before.choice_["missing_groups"]
    assert before.choice_["range"][0] < np.mean(before.transduction_ == truth) + 0.02
    after = GraphClassifier().fit(X, y, none_of_these=np.arange(2800, 2810))
    assert not after.choice_["missing_groups"]
    assert np.mean(truth[after.suggest(20)] == 7) < 0.3
    assert after.confidence_[2810:].mean() < 0.4 < 0.9 < after.confidence_[:2800].mean()


def test_new_rows_are_flagged_like_training_rows_and_noise_has_low_confidence(partly_labelled):
    model, _, X, truth = partly_labelled
    flagged = model.unfamiliar(X)
    assert flagged[truth < 9].mean() < 0.1 < 0.6 < flagged[truth >= 9].mean()
    noise = np.random.default_rng(0).normal(size=(200, 120)) / np.sqrt(120)
    assert model.unfamiliar(noise).all()
    with pytest.warns(DasklrrWarning, match="200 of the rows are unfamiliar"):
        assert model.predict_proba(noise).max() < 0.2


def test_false_positive_rate_is_low_when_every_class_is_labelled():
    X, truth = make_embeddings([400] * 8)
    model = GraphClassifier().fit(X, mask_labels(truth, sample_labelled_indices(truth, 15, 0)))
    assert np.mean(model.novelty_ > 0) < 0.12
    assert not model.choice_["missing_groups"]


def test_false_positive_rate_is_low_with_more_classes_than_max_labels(monkeypatch):
    monkeypatch.setattr("dasklrr.model_selection.cross_validation.MAX_LABELS", 20)
    monkeypatch.setattr("dasklrr.diagnostics.novelty.MAX_LABELS", 20)
    rng, truth = np.random.default_rng(0), np.arange(900) % 60
    X = 3 * rng.normal(size=(60, 40))[truth] + rng.normal(size=(900, 40))
    model = GraphClassifier("neighbors").fit(X, mask_labels(truth, np.arange(60)))
    assert np.mean(model.novelty_ > 0) < 0.1


def test_cold_start_covers_rare_classes():
    X, truth = make_embeddings([1500, 900, 500, 90, 90, 90], seed=1)
    X[truth > 2] += 2 * np.array([X[truth == c].mean(axis=0) for c in range(6)])[truth[truth > 2]]
    rows = dasklrr.suggest(X, 18)
    assert len(set(rows)) == 18
    assert set(truth[rows]) == set(range(6))  # one random draw in fifteen does that


@pytest.mark.parametrize("count", [3, 8, 19])
def test_cold_start_returns_distinct_indices_for_duplicate_rows(count):
    rows = dasklrr.suggest(np.eye(4).repeat(5, axis=0), count)
    assert len(set(rows)) == len(rows) == count
    assert len(set(rows[:4] // 5)) == min(count, 4)
