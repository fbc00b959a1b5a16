import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dasklrr.blocks import as_row_blocks
from dasklrr.linalg.svd import compute_exact_svd, compute_randomized_svd


@pytest.mark.parametrize("shape", [(200, 30), (30, 200)])
@pytest.mark.parametrize(
    "method", [compute_exact_svd, lambda rows: compute_randomized_svd(rows, 5)]
)
@given(block_rows=st.integers(15, 200), seed=st.integers(0, 100))
def test_svd_of_rank_five_matrix_matches_lapack(shape, method, block_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(shape[0], 5)) @ rng.normal(size=(5, shape[1]))
    _, expected, Vt = np.linalg.svd(X, full_matrices=False)
    values, V = method(as_row_blocks(X, block_rows))
    assert_allclose(values, expected[:5], rtol=1e-5)  # the randomized SVD multiplies in float32
    assert_allclose(V @ V.T, Vt[:5].T @ Vt[:5], atol=1e-5)
    assert_allclose(X @ V @ V.T, X, atol=1e-4)
