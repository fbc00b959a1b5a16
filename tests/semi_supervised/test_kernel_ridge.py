import numpy as np
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge as PeerRidge

from dasklrr.labels import Labels
from dasklrr.semi_supervised.ensemble import lda
from dasklrr.semi_supervised.ensemble.kernel_ridge import RIDGE_PENALTY, KernelRidge
from dasklrr.semi_supervised.scores import compute_softmax


def test_weighted_kernel_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X, sample_weight = rng.normal(size=(300, 4)) + 5, np.r_[rng.uniform(0.1, 1, 30), np.zeros(6)]
    labels = Labels(np.arange(36), np.arange(36) % 3, 3)
    result = KernelRidge(X, labels.rows).fit(labels, sample_weight)
    peer = PeerRidge(RIDGE_PENALTY, kernel="rbf", gamma=1 / (2 * result.width**2))
    expected = peer.fit(X[:30], np.eye(3)[labels.codes[:30]] - 1 / 3, sample_weight[:30]).predict(X)
    assert_allclose(result(X)[0], expected, atol=1e-4)


def test_fully_labelled_self_training_matches_lda(monkeypatch):
    monkeypatch.setattr(lda, "SHRINKAGE", 0)
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [3000, 1000, 200])
    X = (rng.normal(size=(4200, 4)) + np.eye(4)[y]) @ rng.normal(size=(4, 4)) + 3
    labels = Labels(np.arange(4200), y, 3)
    result = lda.SelfTrainingLDA(X, X).fit(rng.normal(size=(4200, 3)), labels, np.ones(4200))
    expected = LinearDiscriminantAnalysis().fit(X, y).predict_proba(X)
    assert_allclose(compute_softmax(result(X)), expected, atol=0.01)


def test_self_training_adapts_boundary_to_class_priors():
    rng = np.random.default_rng(0)
    y = (np.arange(4000) % 10 == 0).astype(int)
    X = rng.normal(size=(4000, 2)) + np.c_[5 * y, 0 * y]
    start = np.c_[1.5 - X[:, 0], X[:, 0] - 1.5]  # misclassifies 1/15 of the majority class
    result = lda.SelfTrainingLDA(X, X).fit(start, Labels(np.arange(2), y[:2], 2), np.ones(2))
    assert np.mean(result(X).argmax(axis=1) != y) < 0.015 < np.mean(start.argmax(axis=1) != y) / 3
