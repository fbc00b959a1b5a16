import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist

from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.preprocessing.features import fit_features
from dasklrr.representation.fitting import fit_representation


def make_rows(n=30):
    return np.random.default_rng(0).normal(size=(n, 4)) + 1


def compute_dense_kernel(X, config, width=None):
    if config.kernel == "gaussian":
        K = np.exp(-cdist(X, X, "sqeuclidean") / (2 * (width or pdist(X).mean()) ** 2))
    elif config.kernel == "polynomial":
        K = (1 + X @ X.T / (X**2).sum(axis=1).mean()) ** config.degree
    else:
        K = X @ X.T
    if config.representation == "klrr":
        return K
    W = np.zeros_like(K)
    np.put_along_axis(W, cdist(X, X).argsort(axis=1)[:, 1:6], 1, axis=1)
    W = np.maximum(W, W.T)
    L = config.gamma * (np.diag(W.sum(axis=1)) - W)
    return K - K @ np.linalg.solve(np.eye(len(K)) + L @ K, L @ K)


@pytest.mark.parametrize("kernel_error", ["feature", "matrix"])
@pytest.mark.parametrize("kernel", ["gaussian", "polynomial", "linear"])
@pytest.mark.parametrize("model", ["klrr", "mklrr"])
def test_exact_features_give_the_dense_kernel(model, kernel, kernel_error):
    X = make_rows()
    config = ModelConfig(model, "none", kernel=kernel, kernel_error=kernel_error, gamma=0.3)
    F, K = fit_features(as_row_blocks(X, 7), config)(X), compute_dense_kernel(X, config)
    expected = K if kernel_error == "feature" else K @ K
    assert_allclose(F @ F.T, expected, atol=1e-8 * expected.max())


@pytest.mark.parametrize("kernel_error", ["feature", "matrix"])
@pytest.mark.parametrize("model", ["klrr", "mklrr"])
def test_objective_matches_dense_cvxpy_problem(model, kernel_error):
    cp = pytest.importorskip("cvxpy")
    X = make_rows(14)
    config = ModelConfig(model, "none", lam=0.6, kernel_error=kernel_error, gamma=0.3, tol=1e-5)
    values, vectors = np.linalg.eigh(compute_dense_kernel(X, config))
    D = vectors * np.abs(values) ** (0.5 if kernel_error == "feature" else 1) @ vectors.T
    C = cp.Variable((14, 14))
    objective = cp.normNuc(C) + 0.6 * cp.sum(cp.norm(D - C @ D, axis=1))
    optimum = cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    fit = fit_representation(as_row_blocks(X), config).fit
    C.value = fit.coefficients.toarray()
    assert fit.rank > 0
    assert_allclose([fit.objective, objective.value], optimum, rtol=1e-4)


@pytest.mark.parametrize("model", ["klrr", "mklrr"])
def test_nystrom_converges_to_the_exact_kernel(model):
    X, errors = make_rows(300), []
    for landmarks in (10, 40, 160, 300):
        config = ModelConfig(model, "none", landmarks=landmarks)
        F, K = fit_features(as_row_blocks(X), config)(X), compute_dense_kernel(X, config)
        errors.append(np.linalg.norm(F @ F.T - K) / np.linalg.norm(K))
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 1e-2 > errors[2]
    assert errors[3] < 1e-8
