"""`coefficients_` as an operator, and `split`."""

from dataclasses import fields

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import svds

from dasklrr import LowRankRepresentation
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.preprocessing.scaling import Scaling

rng = np.random.default_rng(0)
X = rng.gamma(2, size=(60, 3)) @ rng.gamma(1, size=(3, 12)) + rng.random((60, 12))
Y = np.tile([0, -1, 1, -1, -1], 12)
SCALINGS = next(f for f in fields(ModelConfig) if f.name == "scaling").metadata["kind"]


@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize("name", ["lrr", "lsr", "l1"])
def test_products_equal_those_of_the_dense_matrix(name, y):
    C = LowRankRepresentation(2.0, representation=name).fit(X, y).coefficients_
    dense = C.toarray()
    for V in (X, X[:, 0], sp.csr_array(X), X.astype(int)):
        assert_allclose(C @ V, dense @ V, atol=1e-4)
        assert_allclose(C.T @ V, dense.T @ V, atol=1e-4)
    assert_allclose(X.T @ C, X.T @ dense, atol=1e-4)
    assert_allclose(svds(C, 1, rng=0)[1], np.linalg.norm(dense, 2), rtol=1e-4)


@pytest.mark.parametrize("name", SCALINGS)
def test_every_scaling_is_invertible(name):
    raw = np.c_[np.r_[X.round(), 1000 * X[:1].round(), np.zeros((1, 12))], np.full(62, 7.0)]
    scaling = Scaling.fit(as_row_blocks(raw), name, np.float64, recenter=False)
    assert_allclose(scaling.inverse_transform(scaling(raw), raw), raw, rtol=1e-9, atol=1e-9)


def test_split_returns_the_model_in_input_units():
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    model = LowRankRepresentation(rank=3).fit(X)
    clean, error = model.split(X)
    assert_allclose(clean, norms * (model.coefficients_.toarray() @ (X / norms)), rtol=1e-4)
    assert_allclose(clean + error, X)
    assert_allclose(np.linalg.norm(error / norms, axis=1), model.errors_, atol=1e-4)


def test_split_removes_gross_corruption():
    rng = np.random.default_rng(1)
    truth = 50 * rng.random((300, 4)) @ rng.random((4, 60))
    is_corrupted = rng.random(truth.shape) < 0.05
    corrupted = np.where(is_corrupted, 255, truth)
    clean, error = LowRankRepresentation(0.02, error="entries").fit(corrupted).split(corrupted)
    assert np.linalg.norm(clean - truth) < 0.15 * np.linalg.norm(corrupted - truth)
    assert ((error > 50) == is_corrupted).mean() > 0.999


@pytest.mark.parametrize("name", ["lsr", "lnp"])
def test_dask_arrays_give_dask_arrays(name, each_executor, monkeypatch):
    monkeypatch.setattr("dasklrr.blocks.arrays.compute_block_rows", lambda *shape: 35)
    lazy = da.from_array(X, chunks=25)
    model = LowRankRepresentation(1.0, representation=name, normalize=False, tol=0.05).fit(lazy)
    expected = model.coefficients_.toarray() @ X
    actual = [*model.split(lazy), model.coefficients_ @ lazy]
    assert all(isinstance(part, da.Array) and part.numblocks == (2, 1) for part in actual)
    assert_allclose(da.compute(*actual), [expected, X - expected, expected], atol=1e-4)


def test_split_raises_for_unfitted_rows_and_kernel_models():
    model = LowRankRepresentation(rank=3).fit(X)
    for other in (X[:50], X[::-1]):
        with pytest.raises(InputError, match="60 rows that were fitted"):
            model.split(other)
    with pytest.raises(InputError, match="kernel"):
        LowRankRepresentation(rank=3, representation="klrr").fit(X).split(X)
