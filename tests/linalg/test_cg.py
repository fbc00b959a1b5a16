import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm

from dasklrr.blocks import RowBlocks, as_row_blocks
from dasklrr.linalg import aggregates
from dasklrr.linalg.cg import DeflatedSystem
from dasklrr.linalg.sharded import ShardedMatrix


def make_ring_with_chords(n_nodes, rng):
    nodes = np.arange(n_nodes)
    chord_ends = nodes + rng.integers(1, min(n_nodes, 6), n_nodes)
    edges = np.r_[nodes, nodes], np.r_[nodes + 1, chord_ends] % n_nodes
    A = sp.csr_array((rng.uniform(0.05, 1, 2 * n_nodes), edges), shape=(n_nodes, n_nodes))
    return A + A.T


def solve_on_two_shards(W, diagonal, B, tol):
    n = W.shape[0]
    shards = RowBlocks.from_bounds([0, n // 2, n])
    matrix = ShardedMatrix.from_csr_shards(shards.with_blocks([W[: n // 2], W[n // 2 :]]))
    a, b = (as_row_blocks(array).rechunk(shards.bounds) for array in (diagonal, B))
    x, convergence = DeflatedSystem(matrix, a).solve(b, tol)
    return x.gather().astype(float), convergence


def compute_relative_residual(W, diagonal, B, x):
    """Return the quantity that `tol` bounds, in float64."""
    scale = diagonal[:, None] ** -0.5
    norms = norm(scale * B, axis=0)
    residual = scale * (B - diagonal[:, None] * x + W @ x) / np.where(norms > 0, norms, 1)
    return norm(residual) / np.sqrt(np.count_nonzero(norms))


# With the default, these graphs have one aggregate per node and are solved almost directly.
@pytest.mark.parametrize("min_aggregates", [aggregates.MIN_AGGREGATES, 1])
@given(
    sizes=st.lists(st.sampled_from([2, 3, 8, 150]), min_size=1, max_size=4),
    n_columns=st.integers(1, 12),
    shift=st.sampled_from([0, 1e-3]),
    tol=st.sampled_from([1e-4, 1e-6, 1e-10]),
    seed=st.integers(0, 1000),
)
def test_solution_matches_pseudoinverse_for_singular_systems_and_dependent_columns(
    min_aggregates, sizes, n_columns, shift, tol, seed
):
    """Columns may be repeated, zero, or supported on one small component."""
    rng = np.random.default_rng(seed)
    W = sp.block_diag([make_ring_with_chords(size, rng) for size in sizes], format="csr")
    n, diagonal = W.shape[0], (1 + shift) * W.sum(axis=1)
    component_ids = np.repeat(np.arange(len(sizes)), sizes)
    B = np.zeros((n, n_columns))
    for column in range(n_columns):
        nodes = np.flatnonzero(component_ids == rng.integers(len(sizes)))
        B[rng.choice(nodes, 2, False), column] = 1, -1
    B = np.c_[B, B[:, 0], -B.sum(axis=1)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(aggregates, "MIN_AGGREGATES", min_aggregates)
        x, convergence = solve_on_two_shards(W, diagonal, B, tol)
    if not shift:  # remove the null space: a constant on each component
        for mask in component_ids == np.arange(len(sizes))[:, None]:
            x[mask] -= np.average(x[mask], 0, diagonal[mask])

    scale = diagonal[:, None] ** -0.5
    L = np.eye(n) - scale * W.toarray() * scale.T
    expected = scale * np.linalg.pinv(L, 1e-10, hermitian=True) @ (scale * B)
    residual = compute_relative_residual(W, diagonal, B, x)
    assert convergence.converged
    assert convergence.gap <= tol
    # The solver evaluates the residual in its working precision, with an error of about eps |x|.
    eps = np.finfo(np.float32 if tol >= 1e-6 else np.float64).eps
    rounding_error = 4 * eps * (1 + norm(expected / scale) / norm(scale * B))
    assert residual == pytest.approx(convergence.gap, rel=0, abs=rounding_error)
    # Rounding is amplified by the condition number, but the residual only by the much
    # smaller deflated one. Over 300 random systems, error / tol was below 2 apart from rounding.
    eigenvalues = np.linalg.eigvalsh(L)
    condition_number = eigenvalues[-1] / eigenvalues[eigenvalues > 1e-10].min()
    assert norm(x - expected) <= (20 * tol + condition_number * eps) * norm(expected)


@pytest.mark.parametrize("tol", [1e-3, 1e-5, 1e-8])
def test_long_singular_ring_converges_in_few_iterations(tol):
    """Without deflation, CG would need about one iteration per node."""
    n = 4000
    W = make_ring_with_chords(n, np.random.default_rng(0))
    B = np.zeros((n, 1), np.float32)
    B[[0, n // 2], 0] = 1, -1
    x, convergence = solve_on_two_shards(W, W.sum(axis=1), B, tol)
    assert convergence.converged
    assert convergence.n_iter < n / 10
    residual = compute_relative_residual(W, W.sum(axis=1), B, x)
    assert residual <= tol
    assert residual == pytest.approx(convergence.gap, rel=0.05)  # allows for float32 rounding
