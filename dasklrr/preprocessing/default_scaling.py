"""Inference of the default scaling from a sample of rows."""

import numpy as np

from dasklrr.blocks import as_row_blocks, use_local_executor
from dasklrr.linalg.svd import compute_exact_svd
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.types import Array

MIN_WIDE_FEATURES = 100
# Data is high-dimensional if this many principal components explain under 95% of its variance.
HIGH_DIMENSION_THRESHOLD = 16


def _is_skewed(rows: Array) -> bool:
    """Return whether over half of the columns are right-skewed, as counts and intensities are."""
    low, median, high = np.quantile(rows, [0.002, 0.5, 0.998], axis=0)
    varying = high > low
    return bool(2 * (high - median > 2 * (median - low))[varying].sum() > varying.sum())


def infer_default_scaling(rows: Array) -> str:
    """Return the name of the scaling to use if the user sets none.

    In high dimensions a row's direction is more informative than its norm; in low dimensions the
    norm is a feature.

    Parameters
    ----------
    rows : ndarray of shape (n_samples, n_features)
        A sample of raw rows.

    Returns
    -------
    str
        "robust-root" for wide, right-skewed data, "robust-unit" for other high-dimensional data,
        and "robust" otherwise.
    """
    if rows.shape[1] <= HIGH_DIMENSION_THRESHOLD:
        return "robust"
    rows = rows[:: len(rows) // 500 + 1]
    if rows.shape[1] >= MIN_WIDE_FEATURES and _is_skewed(rows):
        return "robust-root"
    with use_local_executor():
        scaling = Scaling.fit(as_row_blocks(rows), "robust", np.float32, recenter=True)
        inliers = scaling(rows[~scaling.is_outlier(rows)])
        variances = compute_exact_svd(as_row_blocks(inliers)).values ** 2
    is_low_dimensional = variances[:HIGH_DIMENSION_THRESHOLD].sum() >= 0.95 * variances.sum()
    return "robust" if is_low_dimensional else "robust-unit"
