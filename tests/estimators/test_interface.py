import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits, make_blobs

from dasklrr import GraphClassifier, LowRankRepresentation, propagate
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.estimators.targets import Targets
from tests.support.synthetic import compute_error_percent, mask_labels, sample_labelled_indices

X, TRUTH = make_blobs(150, 6, centers=3, random_state=0)
Y = mask_labels(TRUTH, sample_labelled_indices(TRUTH, 3, 0))


def test_digits_error_with_five_labels_per_class():
    X, y = load_digits(return_X_y=True)
    labelled = sample_labelled_indices(y, 5, 0)
    model = GraphClassifier().fit(X, mask_labels(y, labelled))
    assert compute_error_percent(model.transduction_, y, labelled) <= 7


@pytest.mark.parametrize(
    "container",
    [
        pd.DataFrame,
        sp.csc_matrix,
        np.ndarray.tolist,
        lambda X: da.from_array(X, chunks=(40, 2)),
        lambda X: (lazy := da.from_array(X, chunks=40))[lazy[:, 0] < np.inf],
        lambda X: zarr.array(X, chunks=(40, 6)),
    ],
)
def test_containers_give_the_same_fit(container, each_executor):
    expected = LowRankRepresentation(0.5).fit(X)
    model = LowRankRepresentation(0.5).fit(container(X))
    assert_allclose(model.coefficients_.toarray(), expected.coefficients_.toarray(), atol=1e-4)


def test_attributes_describe_the_coefficients():
    model = LowRankRepresentation(0.3, affine=True, normalize=False).fit(X, Y)
    C = model.coefficients_.toarray()
    errors = np.linalg.norm(X - C @ X, axis=1)
    assert_allclose(model.errors_, errors, atol=1e-3)
    assert model.objective_ == pytest.approx(np.linalg.norm(C, "nuc") + 0.3 * errors.sum(), 1e-4)
    assert_allclose(C.sum(axis=1), 1, atol=1e-5)
    assert_allclose(C[(Y[:, None] != Y) & (Y[:, None] >= 0) & (Y >= 0)], 0, atol=1e-5)
    assert 0 <= model.gap_ <= 1e-3


def test_a_fit_outlives_its_client_and_pickles(local_cluster):
    with Client(local_cluster):
        model = LowRankRepresentation(0.5).fit(X)
        expected = model.coefficients_.toarray()
    assert_allclose(model.coefficients_.toarray(), expected)
    assert_allclose(pickle.loads(pickle.dumps(model)).coefficients_.toarray(), expected)


def test_nested_representation_estimator_supplies_its_settings():
    model = GraphClassifier(LowRankRepresentation(rank=5, affine=True), n_neighbors=6)
    model = clone(model).set_params(representation__rank=4).fit(X, Y)
    config = model.recipe_
    assert (config.model, config.rank, config.affine, config.n_neighbors) == ("lrr", 4, True, 6)
    assert config.label_constraint
    assert (model.transduction_ == TRUTH).mean() > 0.95


def test_invalid_setting_raises_input_error_with_its_name():
    with pytest.raises(InputError, match=r"'n_neighbours'.*'n_neighbors'"):
        GraphClassifier(n_neighbours=3)
    with pytest.raises(InputError, match="propagation must be one of"):
        GraphClassifier(propagation="flood").fit(X, Y)


@given(
    codes=st.lists(st.integers(-1, 2), min_size=1, max_size=20),
    names=st.sampled_from(
        [
            (3, 7, 10, -1),
            (0.0, 1.0, 2.0, -1.0),
            (0.0, 1.0, 2.0, np.nan),
            ("Na+", "b", "é", None),
            ("Na+", "b", "é", np.nan),
            ("Na+", "b", "é", -1),
            ("Na+", "b", "é", ""),
            ("Na+", "b", "é", pd.NA),
        ]
    ),
    container=st.sampled_from([list, pd.Series]),
)
def test_every_encoding_of_y_gives_the_same_labels(codes, names, container):
    targets, labels = Targets.read(container([names[code] for code in codes]), len(codes))
    assert labels.rows.tolist() == [i for i, code in enumerate(codes) if code >= 0]
    assert targets.decode_codes(labels.codes).tolist() == [
        names[code] for code in codes if code >= 0
    ]


def test_minus_one_is_a_class_only_beside_another_marker():
    assert Targets.read([-1.0, 1.0, np.nan, np.nan], 4)[0].classes.tolist() == [-1, 1]
    assert Targets.read(["-1", "+1", None, None], 4)[0].classes.tolist() == ["+1", "-1"]
    with pytest.raises(InputError, match='text "-1"'):
        Targets.read(np.array(["a", "b", -1, -1]), 4)


def test_propagate_ignores_edge_direction_and_self_loops(each_executor):
    A = np.random.default_rng(0).random((7, 7))
    A[6], A[:, 6] = 0, 0
    W = (A + A.T)[:6, :6] / 2
    np.fill_diagonal(W, 0)
    scale = W.sum(axis=1) ** -0.5
    expected = 0.1 * np.linalg.solve(np.eye(6) - 0.9 * scale[:, None] * W * scale, np.eye(6, 2))
    with pytest.warns(DasklrrWarning, match="reaches 1 nodes"):
        result = propagate(sp.coo_array(A), ["a", "b", *[None] * 5], alpha=0.9)
    assert_allclose(result.scores[:6], expected, atol=1e-8)
    assert_array_equal(result.labels, [*np.array(["a", "b"])[expected.argmax(axis=1)], None])
