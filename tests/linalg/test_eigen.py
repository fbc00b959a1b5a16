import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dasklrr.blocks import (
    IterationCallback,
    RowBlocks,
    as_row_blocks,
    make_even_bounds,
    use_callback,
)
from dasklrr.linalg.eigen import choose_block_size, compute_lowest_eigenpairs
from dasklrr.linalg.sharded import ShardedMatrix


def normalize_adjacency(W):
    scale = sp.diags_array(W.sum(axis=1) ** -0.5)
    return sp.csr_array(scale @ W @ scale, dtype=np.float32)


def make_cycle(n):
    step = sp.csr_array(np.roll(np.eye(n), 1, axis=1))
    return step + step.T


def make_random_graph(n, seed):
    A = sp.random_array((n, n), density=4 / n, rng=seed)
    return A + A.T + 0.1 * make_cycle(n)


def compute_eigenpairs(N, n_pairs, shard_rows, tol=1e-3, **options):
    n = N.shape[0]
    shards = RowBlocks.from_bounds(make_even_bounds(n, shard_rows))
    matrix = ShardedMatrix.from_csr_shards(
        shards.with_blocks([N[s.start : s.stop] for s in shards.spans])
    )
    start = np.random.default_rng(0).standard_normal((n, choose_block_size(n_pairs)), np.float32)
    values, vectors, convergence = compute_lowest_eigenpairs(
        matrix, as_row_blocks(start, shard_rows), n_pairs, tol, **options
    )
    return values, vectors.gather(), convergence


def test_cycle_eigenvalues_match_closed_form_with_multiplicity():
    values, _, convergence = compute_eigenpairs(normalize_adjacency(make_cycle(100)), 5, 100)
    assert convergence.converged
    assert_allclose(values, 1 - np.cos(2 * np.pi * np.array([0, 1, 1, 2, 2]) / 100), atol=1e-6)


@given(shard_rows=st.integers(30, 90), seed=st.integers(0, 9), n_pairs=st.integers(2, 6))
def test_eigenpairs_match_lapack_and_report_true_residual_for_any_sharding(
    shard_rows, seed, n_pairs
):
    N = normalize_adjacency(make_random_graph(90, seed))
    values, V, convergence = compute_eigenpairs(N, n_pairs, shard_rows)
    L = np.eye(90) - N.toarray()
    assert_allclose(values, np.linalg.eigvalsh(L)[:n_pairs], atol=1e-4)
    assert_allclose(V.T @ V, np.eye(n_pairs), atol=1e-3)
    residual = np.linalg.norm(L @ V - V * values, axis=0).max()
    assert residual / values[-1] == pytest.approx(convergence.gap, abs=5e-5)
    assert convergence.gap <= 1e-3


def test_each_component_gives_zero_eigenvalue(each_executor):
    N = normalize_adjacency(
        sp.block_diag([make_random_graph(30, seed) for seed in range(4)], "csr")
    )
    values = compute_eigenpairs(N, 5, 70, tol=0.02)[0]
    assert_allclose(values, np.linalg.eigvalsh(np.eye(120) - N.toarray())[:5], atol=1e-3)
    assert values[3] < 1e-4 < values[4]


def test_reaching_max_products_reports_non_convergence():
    convergence = compute_eigenpairs(normalize_adjacency(make_cycle(400)), 3, 400, max_products=2)[
        2
    ]
    assert not convergence.converged
    assert convergence.gap > 1e-3


def test_checkpoint_resumes_with_different_sharding():
    class InMemoryCheckpoints(IterationCallback):
        state, n_saves = None, 0

        def load_checkpoint(self, key):
            return self.state

        def save_checkpoint(self, key, state):
            self.state, self.n_saves = state, self.n_saves + 1
            return state

    N, checkpoints = normalize_adjacency(make_random_graph(90, 0)), InMemoryCheckpoints()
    expected, _, uninterrupted = compute_eigenpairs(N, 4, 90)
    with use_callback(checkpoints):
        assert not compute_eigenpairs(N, 4, 45, max_products=10)[2].converged
        n_saves_before, checkpoints.n_saves = checkpoints.n_saves, 0
        values, _, convergence = compute_eigenpairs(N, 4, 30)
    assert n_saves_before > 0
    assert_allclose(values, expected, atol=1e-5)
    assert convergence.n_iter == uninterrupted.n_iter
    with use_callback(fresh := InMemoryCheckpoints()):
        compute_eigenpairs(N, 4, 30)
    assert n_saves_before + checkpoints.n_saves == fresh.n_saves
