"""The number of cores changes labels only through the tolerance of conjugate gradients."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dasklrr import GraphClassifier
from dasklrr.blocks import as_row_blocks
from dasklrr.neighbors.ivf import MAX_EXACT_ROWS, find_row_neighbors
from dasklrr.semi_supervised import propagation

ROW_COUNT = 12_500
CLASSES = np.arange(ROW_COUNT) % 5
X = np.float32(np.random.default_rng(0).normal(size=(ROW_COUNT, 20)) + 2.2 * np.eye(20)[CLASSES])


def run_on_2_and_8_cores(function):
    for core_count in (2, 8):
        with dask.config.set(num_workers=core_count):
            result = function()
        yield result


def test_approximate_neighbors_do_not_depend_on_core_count():
    assert ROW_COUNT > MAX_EXACT_ROWS
    first, second = run_on_2_and_8_cores(
        lambda: find_row_neighbors(as_row_blocks(X), 15)[0].gather()
    )
    assert_array_equal(np.sort(first), np.sort(second))


@pytest.mark.parametrize(("tolerance_factor", "max_margin"), [(1, 0.05), (1e-3, 1e-4)])
def test_only_near_ties_depend_on_core_count(monkeypatch, tolerance_factor, max_margin):
    for name in ("RESIDUAL", "SMOOTH_RESIDUAL"):
        monkeypatch.setattr(propagation, name, getattr(propagation, name) * tolerance_factor)
    labels = np.where(np.arange(ROW_COUNT) < 50, CLASSES, -1)
    first, second = run_on_2_and_8_cores(
        lambda: GraphClassifier(representation="neighbors").fit(X, labels)
    )
    differs = first.transduction_ != second.transduction_
    probabilities = np.sort(first.label_distributions_[differs])
    assert differs.mean() < 0.005
    assert (probabilities[:, -1] - probabilities[:, -2] < max_margin).all()
    assert (first.transduction_ == CLASSES).mean() > 0.7
