import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from dasklrr.blocks import IterationCallback, as_row_blocks, use_callback
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.labels import Labels
from dasklrr.representation.fitting import fit_representation
from dasklrr.representation.lrr.splitting.filtered import solve_filtered

X = np.random.default_rng(0).normal(size=(40, 5)) + 1
Y = np.tile([0, -1, 1, 2, -1], 8)
CONSTRAINTS = [(False, False), (True, False), (False, True), (True, True)]


def fit_model(X, y=None, block_rows=None, **settings):
    labels = None if y is None else Labels(np.flatnonzero(y >= 0), y[y >= 0], y.max() + 1)
    defaults = {"representation": "lrr", "scaling": "none", "label_constraint": y is not None}
    return fit_representation(
        as_row_blocks(X, block_rows), ModelConfig(**defaults | settings), labels
    ).fit


def make_forbidden_mask(y):
    return (y[:, None] >= 0) & (y >= 0) & (y[:, None] != y)


def compute_objective(C, X, lam):
    return np.linalg.norm(C, "nuc") + lam * np.linalg.norm(X - C @ X, axis=1).sum()


def solve_with_cvxpy(X, lam, affine, y):
    C = cp.Variable((len(X), len(X)))
    constraints = [cp.sum(C, axis=1) == 1] * affine
    constraints += [] if y is None else [cp.multiply(make_forbidden_mask(y), C) == 0]
    cost = cp.normNuc(C) + lam * cp.sum(cp.norm(X - C @ X, axis=1))
    return cp.Problem(cp.Minimize(cost), constraints).solve(solver="SCS", eps=1e-8)


def assert_consistent(result, X, lam, affine, y):
    C = result.coefficients.toarray()
    assert_allclose(result.objective, compute_objective(C, X, lam), rtol=2e-5)
    assert_allclose(result.errors.gather(), np.linalg.norm(X - C @ X, axis=1), atol=1e-5 * X.max())
    if affine:
        assert_allclose(C.sum(axis=1), 1, atol=1e-5)
    if y is not None:
        assert not C[make_forbidden_mask(y)].any()


@pytest.mark.parametrize(("affine", "labelled"), CONSTRAINTS)
@pytest.mark.parametrize(("data", "lam"), [(X, 0.1), (X, 3.0), (X.reshape(10, 20), 0.25)])
def test_objective_and_gap_match_cvxpy(data, lam, affine, labelled):
    y = Y[: len(data)] if labelled else None
    optimum = solve_with_cvxpy(data, lam, affine, y)
    for settings in ({}, {"svd": "randomized"}, {"tol": 1e-5, "max_iter": 10_000}):
        result = fit_model(data, y, 16, lam=lam, affine=affine, **settings)
        assert_consistent(result, data, lam, affine, y)
        assert result.convergence.gap <= settings.get("tol", 1e-3)
        assert -1e-6 <= 1 - optimum / result.objective <= result.convergence.gap + 1e-6


def test_gap_bounds_suboptimality_before_convergence():
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        result = fit_model(X, Y, lam=0.1, affine=True, max_iter=2)
    assert_consistent(result, X, 0.1, True, Y)
    assert (
        1e-4
        < 1 - solve_with_cvxpy(X, 0.1, True, Y) / result.objective
        <= result.convergence.gap
        < 1
    )


def test_solution_is_optimal_when_all_rows_are_labelled():
    y = np.arange(40) % 3
    result = fit_model(X, y, lam=0.1, affine=True)
    assert_consistent(result, X, 0.1, True, y)
    assert_allclose(result.objective, solve_with_cvxpy(X, 0.1, True, y), rtol=1e-3)


def test_exact_representation_is_the_shape_interaction_matrix():
    U = np.linalg.svd(X, full_matrices=False)[0]
    result = fit_model(X, lam=1e3, tol=1e-6)
    assert_allclose(result.coefficients.toarray(), U @ U.T, atol=1e-4)
    embedding = result.embedding.gather()
    assert_allclose(embedding @ embedding.T, U @ U.T, atol=1e-3)
    assert_allclose(result.embed(X), embedding, atol=1e-3)


@given(st.integers(1, 45), st.sampled_from(CONSTRAINTS))
def test_coefficients_are_invariant_to_chunking(block_rows, constraints):
    settings = {"y": Y if constraints[1] else None, "lam": 0.1, "affine": constraints[0]}
    unchunked, chunked = fit_model(X, **settings), fit_model(X, block_rows=block_rows, **settings)
    assert_allclose(chunked.coefficients.toarray(), unchunked.coefficients.toarray(), atol=1e-5)


def test_distributed_coefficients_match_local(request):
    local = fit_model(X, Y, lam=0.1, affine=True).coefficients.toarray()
    request.getfixturevalue("client")
    assert_allclose(
        fit_model(X, Y, 12, lam=0.1, affine=True).coefficients.toarray(), local, atol=1e-5
    )


def make_decaying_spectrum(n_rows, n_columns):
    return np.random.default_rng(1).normal(size=(n_rows, n_columns)) / np.arange(1, n_columns + 1)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("rank", [1, 8, 30])
def test_rank_is_approximately_met_at_any_scale(rank, scale):
    assert (
        abs(fit_model(make_decaying_spectrum(2000, 60) * scale, rank=rank).rank - rank) <= rank // 5
    )


def test_wide_data_uses_randomized_svd_and_matches_exact_objective():
    data = make_decaying_spectrum(700, 600)
    default, exact = fit_model(data, rank=20), fit_model(data, rank=20, svd="exact")
    assert ("randomized" in default.method, "exact" in exact.method) == (True, True)
    assert default.convergence.gap <= 1e-3
    assert_allclose(default.objective, exact.objective, rtol=1e-4)


def test_resumed_fit_equals_uninterrupted_fit():
    class InterruptingCallback(IterationCallback):
        saved = None

        def load_checkpoint(self, key):
            return self.saved

        def save_checkpoint(self, key, state):
            if self.saved is None and len(state["history"]) == 3:
                self.saved = state
                raise KeyboardInterrupt
            assert self.saved is None or len(state["history"]) > 3
            return state

    with use_callback(InterruptingCallback()):
        with pytest.raises(KeyboardInterrupt):
            fit_model(X, Y, lam=0.1)
        resumed = fit_model(X, Y, lam=0.1)
    assert resumed.objective == fit_model(X, Y, lam=0.1).objective


def test_zero_rows_and_columns_are_solved_and_all_zero_input_raises():
    data = np.c_[np.r_[X, np.zeros((1, 5))], np.zeros(41)]
    assert_consistent(fit_model(data, lam=0.1), data, 0.1, False, None)
    assert fit_model(X, lam=1e-6).rank == 0
    with pytest.raises(InputError, match="are zero"):
        fit_model(0 * X)


@pytest.mark.parametrize("lam", [0.05, 0.1, 0.3, 3.0])
def test_diagonal_filter_reports_correct_objective_errors_and_gap(lam):
    result = fit_model(X, None, 16, lam=lam, tol=0.2)
    C = result.coefficients.toarray()
    assert result.method == "diagonal filter"
    rounding = 2**-10 * (result.objective + lam * np.linalg.norm(X, axis=1).sum())
    assert_allclose(result.objective, compute_objective(C, X, lam), atol=rounding)
    assert_allclose(result.errors.gather(), np.linalg.norm(X - C @ X, axis=1), atol=5e-3)
    assert (
        1 - solve_with_cvxpy(X, lam, False, None) / compute_objective(C, X, lam)
        <= result.convergence.gap
    )
    expected = np.linalg.lstsq(X, result.embedding.gather())[0]
    assert_allclose(result.embed.matrix, expected, atol=1e-3)


def test_solve_filtered_returns_none_when_gap_exceeds_tol():
    features, config = as_row_blocks(X), ModelConfig(representation="lrr", lam=0.1, tol=0.2)
    gap = solve_filtered(features, config).convergence.gap
    assert solve_filtered(features, config.with_overrides({"tol": gap / 2})) is None
