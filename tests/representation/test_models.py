import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import solve_sylvester
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from dasklrr import GraphClustering
from dasklrr.blocks import IterationCallback, RowBlocks, as_row_blocks, use_callback
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError, LimitError
from dasklrr.labels import Labels
from dasklrr.representation.baselines.sparse_coding import solver, working_set
from dasklrr.representation.fitting import fit_representation

X = 3 * (np.random.default_rng(0).normal(size=(24, 6)) + 0.7)
Y = np.tile([0, -1, 1, 2], 6)

CASES = {
    "lrr-entries": {"representation": "lrr", "error": "entries", "lam": 0.02},
    "glrr": {"representation": "glrr", "lam": 0.05, "beta": 0.3},
    "mlrr": {"representation": "mlrr", "lam": 0.05, "beta": 0.3},
    "lrrlc": {"representation": "lrrlc", "lam": 0.08, "beta": 0.01},
    "nnlrs": {"representation": "nnlrs", "lam": 0.12, "beta": 0.2},
    "nnlrs-entries": {"representation": "nnlrs", "lam": 0.06, "beta": 0.2, "error": "entries"},
    "l1": {"representation": "l1", "lam": 0.3},
    "l1-entries": {"representation": "l1", "lam": 0.15, "error": "entries"},
    "spg": {"representation": "spg", "lam": 0.3},
    "spg-entries": {"representation": "spg", "lam": 0.15, "error": "entries"},
    "lnp": {"representation": "lnp", "lam": 0.3, "candidates": 8},
    "cass": {"representation": "cass", "lam": 0.8, "candidates": 5},
    "alm": {"representation": "lrr", "lam": 0.05, "solver": "alm"},
    "lsr": {"representation": "lsr", "lam": 0.02},
    "smr": {"representation": "smr", "lam": 0.05},
    "ladmap": {"representation": "lrr", "lam": 0.05, "solver": "ladmap"},
    "ladmap-entries": {
        "representation": "lrr",
        "lam": 0.02,
        "solver": "ladmap",
        "error": "entries",
    },
}


def fit_model(X, y=None, block_rows=None, **params):
    labels = None if y is None else Labels(np.flatnonzero(y >= 0), y[y >= 0], y.max() + 1)
    defaults = {"scaling": "none", "label_constraint": y is not None, "max_iter": 20_000}
    return fit_representation(
        as_row_blocks(X, block_rows), ModelConfig(**defaults | params), labels
    ).fit


def make_knn_mask(X, k):
    ranks = cdist(X, X).argsort(axis=1).argsort(axis=1)
    return (ranks > 0) & (ranks <= k)


def build_laplacian(X):
    W = make_knn_mask(X, 5) | make_knn_mask(X, 5).T
    return np.diag(W.sum(axis=1)) - W


def build_cvxpy_problem(
    X, y, representation, lam, beta=0, error=None, affine=False, candidates=None, **_
):
    """Return the model's convex problem in the full n x n matrix C."""
    n, name = len(X), representation
    C = cp.Variable((n, n))
    E = X - C @ X
    forbidden = (
        np.zeros((n, n), bool) if y is None else (y[:, None] >= 0) & (y >= 0) & (y[:, None] != y)
    )
    if name in ("l1", "spg", "lnp"):
        cost, error = cp.sum(cp.abs(C)), error or "squared"
        forbidden |= ~make_knn_mask(X, candidates or n)
    elif name == "cass":
        forbidden |= ~make_knn_mask(X, candidates or n)
        supports = map(np.flatnonzero, ~forbidden)
        cost = sum(
            cp.normNuc(cp.diag(C[i, support]) @ X[support]) for i, support in enumerate(supports)
        )
        error = "squared"
    elif name in ("lsr", "smr"):
        metric = np.eye(n) if name == "lsr" else build_laplacian(X) + 0.01 * np.eye(n)
        cost, error = cp.sum_squares(np.linalg.cholesky(metric).T @ C) / 2, "squared"
    else:
        cost = cp.normNuc(C)
    if name == "glrr":
        i, j = np.nonzero(np.triu(build_laplacian(X), 1))
        cost += beta * cp.sum_squares(C[i] - C[j])
    if name == "mlrr":
        W = fit_model(X, representation="l1", affine=True, candidates=10).coefficients.toarray()
        cost += beta * cp.sum_squares(C - W @ C)
    if name in ("nnlrs", "lrrlc"):
        cost += beta * cp.sum(cp.multiply(cdist(X, X) if name == "lrrlc" else 1, cp.abs(C)))
    errors = {"entries": cp.sum(cp.abs(E)), "squared": cp.sum_squares(E) / 2}
    cost += lam * errors.get(error, cp.sum(cp.norm(E, axis=1)))
    constraints = [cp.multiply(forbidden, C) == 0] + [C >= 0] * (name in ("nnlrs", "spg", "lnp"))
    constraints += [cp.sum(C, axis=1) == 1] * (affine or name == "lnp")
    return C, cp.Problem(cp.Minimize(cost), constraints)


def assert_optimal(result, X, y, params, gap=1e-3):
    """Assert that C is feasible, has the reported objective, and is optimal to the reported gap."""
    C, problem = build_cvxpy_problem(X, y, **params)
    optimum = problem.solve(solver="SCS", eps=1e-7)
    C.value = result.coefficients.toarray()
    assert result.coefficients.shape == C.shape
    assert_allclose(result.objective, problem.objective.value, rtol=2e-5)
    assert max(np.max(constraint.violation()) for constraint in problem.constraints) < 1e-5
    assert_allclose(result.errors.gather(), np.linalg.norm(X - C.value @ X, axis=1), atol=1e-4)
    assert np.abs(C.value - np.diag(C.value.diagonal())).sum() > 1
    reported = result.convergence.gap if result.convergence else 0
    assert -1e-5 <= 1 - optimum / result.objective <= reported + 1e-5
    assert reported <= gap


@pytest.fixture
def tiny_working_sets(monkeypatch):
    monkeypatch.setattr(working_set, "INITIAL_ATOMS", 3)
    monkeypatch.setattr(working_set, "MIN_NEW_ATOMS", 2)


@pytest.mark.parametrize(("y", "affine"), [(None, False), (Y, False), (Y, True)])
@pytest.mark.parametrize("name", CASES)
def test_objective_and_gap_match_cvxpy(name, y, affine, tiny_working_sets):
    params = CASES[name] | {"affine": affine}
    assert_optimal(fit_model(X, y, **params), X, y, params)


@pytest.mark.parametrize("name", ["lrr-entries", "glrr", "nnlrs", "l1", "l1-entries", "smr"])
def test_solution_is_optimal_with_more_columns_than_rows(name):
    wide = X.reshape(9, 16) + 3
    params = CASES[name] | {"affine": True}
    assert_optimal(fit_model(wide, Y[:9], **params), wide, Y[:9], params)


@pytest.mark.parametrize(
    "name", ["glrr", "lrrlc", "nnlrs", "l1", "spg-entries", "smr", "ladmap", "alm", "cass"]
)
def test_gap_bounds_suboptimality_before_convergence(name, tiny_working_sets):
    params = CASES[name] | {"affine": True}
    with pytest.warns(ConvergenceWarning):
        result = fit_model(X, Y, **params, max_iter=2)
    assert_optimal(result, X, Y, params, gap=1)
    assert result.convergence.gap > 1e-3


@pytest.mark.parametrize("y", [None, np.tile([0, -1, 1, 2, -1], 10)])
def test_ladmap_agrees_with_the_default_solver(y):
    data = np.random.default_rng(1).normal(size=(50, 8)) + 0.5
    params = {"representation": "lrr", "scaling": "unit", "lam": 0.4, "affine": y is not None}
    default, ladmap = (
        fit_model(data, y, **params, tol=1e-5),
        fit_model(data, y, **params, solver="ladmap"),
    )
    assert_allclose(ladmap.objective, default.objective, rtol=1e-3)
    C = default.coefficients.toarray()
    assert np.linalg.norm(ladmap.coefficients.toarray() - C) < 0.03 * np.linalg.norm(C)


def test_lsr_and_smr_equal_their_closed_forms():
    K = X @ X.T
    lsr = fit_model(X, representation="lsr", lam=0.02)
    assert_allclose(lsr.coefficients.toarray(), K @ np.linalg.inv(K + 50 * np.eye(24)), atol=1e-5)
    embedding = lsr.embedding.gather()
    assert_allclose(embedding @ embedding.T, lsr.coefficients.toarray(), atol=1e-5)
    assert_allclose(lsr.embed(X), embedding, atol=1e-5)
    smr = fit_model(X, representation="smr", lam=0.05, tol=1e-12).coefficients.toarray()
    exact = solve_sylvester(build_laplacian(X) + 0.01 * np.eye(24), 0.05 * K, 0.05 * K)
    assert_allclose(smr, exact, atol=1e-5)


@pytest.mark.parametrize(("y", "affine"), [(None, False), (Y, True)])
def test_cil2_descends_to_a_stationary_point_of_its_objective(y, affine):
    params = {"lam": 0.05, "affine": affine, "tol": 1e-7}
    start = fit_model(X, y, representation="lsr", **params).coefficients.toarray()
    width = 2 * np.sqrt(((X - start @ X) ** 2).mean())

    def compute_objective(C):
        loss = 1 - np.exp(-((X - C @ X) ** 2) / (2 * width**2))
        return (C**2).sum() / 2 + 0.05 * width**2 * loss.sum()

    result = fit_model(X, y, 10, representation="cil2", **params)
    C, history = result.coefficients.toarray(), np.array(result.convergence.history)[:, 1]
    assert_allclose(history[[0, -1]], [compute_objective(start), compute_objective(C)])
    assert result.objective == history[-1] < 0.99 * history[0]
    assert (np.diff(history) <= 0).all()
    free = np.ones((24, 24)) if y is None else (y[:, None] < 0) | (y < 0) | (y[:, None] == y)
    assert_allclose(C * (1 - free), 0, atol=1e-12)
    direction = np.random.default_rng(0).normal(size=C.shape) * free
    if affine:
        assert_allclose(C.sum(axis=1), 1)
        direction -= free * (direction.sum(axis=1) / free.sum(axis=1))[:, None]
    step = 1e-5 * direction
    assert abs(compute_objective(C + step) - compute_objective(C - step)) < 1e-9


def test_cil2_resists_gross_corruption_better_than_lsr():
    rng = np.random.default_rng(0)
    bases = rng.normal(size=(3, 3, 80))[np.arange(300) % 3]
    truth = np.einsum("ik,ikd->id", rng.normal(size=(300, 3)), bases)
    corrupted = truth + rng.choice([-8, 0, 8], truth.shape, p=[0.05, 0.9, 0.05])
    lsr, cil2 = (
        np.linalg.norm(
            fit_model(corrupted, representation=name).coefficients.toarray() @ corrupted - truth
        )
        for name in ("lsr", "cil2")
    )
    assert cil2 < 0.3 * min(lsr, np.linalg.norm(truth))


def test_cass_equals_lasso_on_orthogonal_rows_and_limits_candidates():
    rows = np.r_[np.eye(5), [[0.8, -0.5, 0.05, 0, 0.3]]]
    C = fit_model(rows, representation="cass", lam=10, tol=1e-6).coefficients.toarray()
    assert_allclose(C[5], [0.7, -0.4, 0, 0, 0.2, 0], atol=1e-3)
    with pytest.raises(LimitError, match="at most 1,000 candidates"):
        fit_model(np.ones((2000, 2)), representation="cass", candidates=1500)


@pytest.mark.parametrize("solver", ["ladmap", "alm"])
def test_ladmap_and_alm_iteration_count_is_independent_of_row_count(solver):
    params = {"representation": "lrr", "solver": solver, "affine": True}
    few = fit_model(X, Y, **params, lam=0.05)
    many = fit_model(np.tile(X, (50, 1)), np.tile(Y, 50), **params, lam=0.001)  # the same problem
    assert_allclose(many.objective, few.objective, rtol=1e-3)
    assert many.convergence.n_iter <= 1.2 * few.convergence.n_iter


def test_large_inputs_use_nearest_neighbors_as_candidate_atoms(monkeypatch):
    monkeypatch.setattr(solver, "MAX_EXACT_ROWS", 10)
    monkeypatch.setattr(solver, "INITIAL_ATOMS", 6)
    result = fit_model(X, Y, 10, **CASES["l1"])
    assert "6 nearest" in result.method
    assert_optimal(result, X, Y, CASES["l1"] | {"candidates": 6})


def test_randomized_svd_matches_exact_objective():
    rng = np.random.default_rng(1)
    data = (rng.normal(size=(150, 60)) / np.arange(1, 61)) @ rng.normal(size=(60, 60))
    params = {"representation": "lrr", "error": "entries", "rank": 6}
    exact, randomized = fit_model(data, **params), fit_model(data, **params, svd="randomized")
    assert 3 <= exact.rank <= 14
    assert_allclose(randomized.objective, exact.objective, rtol=1e-3)


@settings(max_examples=12)
@given(st.integers(3, 23), st.sampled_from(["lrr-entries", "nnlrs", "l1", "lnp", "lsr", "smr"]))
def test_coefficients_are_invariant_to_chunking(block_rows, name):
    unchunked, chunked = fit_model(X, Y, **CASES[name]), fit_model(X, Y, block_rows, **CASES[name])
    assert_allclose(chunked.coefficients.toarray(), unchunked.coefficients.toarray(), atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["lrr-entries", "nnlrs", "l1", "lsr", "ladmap"])
def test_distributed_coefficients_match_local(name, request, monkeypatch):
    monkeypatch.setattr("dasklrr.representation.lrr.composite.problem.DENSE_BLOCK_ROWS", 12)
    local = fit_model(X, Y, **CASES[name], max_iter=4).coefficients.toarray()
    request.getfixturevalue("client")
    distributed = fit_model(X, Y, 12, **CASES[name], max_iter=4).coefficients.toarray()
    assert np.abs(local).max() > 0.01
    assert_allclose(distributed, local, atol=1e-5)


@pytest.mark.parametrize("name", ["nnlrs", "ladmap", "alm"])
def test_resumed_fit_equals_uninterrupted_fit(name):
    class InterruptingCallback(IterationCallback):
        saved, calls = None, 0

        def load_checkpoint(self, key):
            return self.saved

        def save_checkpoint(self, key, state):
            self.calls += 1
            if self.calls == 3:
                self.saved = state
                raise KeyboardInterrupt
            return state

    with use_callback(callback := InterruptingCallback()):
        with pytest.raises(KeyboardInterrupt):
            fit_model(X, Y, **CASES[name])
        resumed = fit_model(X, Y, **CASES[name])
    assert callback.calls == resumed.convergence.n_iter - 1
    assert resumed.objective == fit_model(X, Y, **CASES[name]).objective


@pytest.mark.parametrize("name", [name for name in CASES if "ladmap" not in name])
def test_default_weights_are_scale_invariant_and_handle_degenerate_rows(name):
    params = {key: value for key, value in CASES[name].items() if key not in ("lam", "beta")}
    if name != "lrrlc":  # its beta multiplies distances
        small, large = (fit_model(X * scale, **params) for scale in (1e-3, 1e3))
        units = 1e6 if name == "cass" else 1  # its penalty scales with the row norm
        assert_allclose(units * small.objective, large.objective, rtol=2e-3)
    degenerate = np.c_[np.r_[X, X[[0] * 4], np.zeros((1, 6))], np.zeros(29)]
    result = fit_model(degenerate, np.r_[Y, 1, -1, -1, -1, 0], **params, scaling="unit")
    assert np.isfinite(result.coefficients.toarray()).all()
    assert not result.convergence or result.convergence.converged


def read_first_block_only(span):
    assert span.start == 0, "validation may only read the first block"
    return np.ones((len(span), 100), np.float32)


@pytest.mark.parametrize(
    ("name", "n_rows", "message"),
    [
        ("ssnnlrs", 50_000, "at most 10,000 rows.* would fit: .*lrr.*l1"),
        ("lrcb", 50_000, "at most 20,000 rows"),
        (
            "l1",
            10**9,
            "needs about 800 GB.* would fit: neighbors, heat, lrr, klrr, mklrr, cil2, lsr$",
        ),
    ],
)
def test_oversized_input_raises_limit_error_before_any_pass(name, n_rows, message):
    rows = RowBlocks.from_bounds([0, 1, n_rows])
    with pytest.raises(LimitError, match=message):
        fit_representation(rows.map(read_first_block_only), ModelConfig(representation=name))


@pytest.mark.parametrize(
    "params",
    [
        {"representation": "l1", "solver": "ladmap"},
        {"representation": "lsr", "error": "rows"},
        {"representation": "spg", "rank": 5},
    ],
)
def test_unsupported_settings_raise_input_error(params):
    with pytest.raises(InputError, match=params["representation"]):
        fit_model(X, **params)


@pytest.mark.parametrize(("name", "affinity"), [("nnlrs", "cosine"), ("neighbors", "colinkage")])
def test_unsupported_affinity_raises_input_error(name, affinity):
    with pytest.raises(InputError, match=f"{name} does not take affinity={affinity}"):
        GraphClustering(2, representation=name, affinity=affinity).fit(X)
