"""The solver's starting point, and the `lam` for a target rank, from a sample of rows.

In the singular basis the optimum is nearly a diagonal filter g: with a a row and s the singular
values, T = y s g for y = a / (s^2 g + t), and optimality requires that s_j^2 sum_i y_ij^2 be 1
where g_j > 0 and at most 1 elsewhere.
"""

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.config import RepresentationConfig
from dasklrr.linalg.distances import compute_squared_norms, normalize_rows
from dasklrr.representation.lrr.splitting.reduction import Rotation
from dasklrr.representation.lrr.splitting.row_step import (
    compute_multipliers,
    find_roots,
    initialize_roots,
)
from dasklrr.types import Array

FILTER_SAMPLE_SIZE = 512
DEFAULT_RANK = 64
# A component whose gain g_j is at most this is treated as absent from the optimum.
MIN_GAIN = 0.01


def fit_initial_filter(
    features: RowBlocks[Array], rotation: Rotation, config: RepresentationConfig, dtype: type
) -> tuple[Array, float]:
    """Return the filter g of the rotated `features`, and lam in their units."""
    n_features = rotation.basis.shape[1]
    sample = rotation(features.sample(FILTER_SAMPLE_SIZE, config.seed), dtype)[:, :n_features]
    lam, rank = config.lam and config.lam * rotation.scale, config.rank or DEFAULT_RANK
    return _fit_filter(sample, rotation.values[:n_features], len(features), lam, rank)


def _fit_filter(
    sample: Array, values: Array, n_rows: int, lam: float | None, rank: int
) -> tuple[Array, float]:
    """Return the filter g and lam. If `lam` is None, tune it until about `rank` gains are nonzero.

    `sample` is drawn from `n_rows` rotated rows with the singular `values`. Component j is active
    if s_j^2 sum_i (a_ij / t_i)^2 > 1, and t scales like 1 / lam. A `rank` above that of the data
    gives the lam at which half of the rows are represented exactly.
    """
    sample, squares = sample.astype(np.float32), (values**2).astype(np.float32)
    weight = squares * np.float32(n_rows / len(sample))
    exact_lams = np.sqrt(compute_squared_norms(sample / squares.astype(np.float64)))
    max_lam = float(np.median(exact_lams[exact_lams > 0])) if exact_lams.any() else 1.0
    # Above min_lam the first component is active, so the coefficients cannot all be zero.
    leading_energy = float(np.mean(normalize_rows(sample)[:, 0] ** 2))
    min_lam = 1.2 / (values[0] * np.sqrt(n_rows * leading_energy)) if leading_energy else 0.0
    max_lam = max(max_lam, min_lam)
    tune_lam = lam is None and rank < len(values)
    if tune_lam:
        lam = float(np.clip(1 / (values[rank] * np.sqrt(n_rows)), min_lam, max_lam))
    lam = float(max_lam if lam is None else lam)
    g = (np.arange(len(values)) < (rank if tune_lam else len(values))).astype(np.float32)
    root = initialize_roots(sample, lam)
    for _ in range(30):
        root = find_roots(sample, squares * g, lam, root, False, 1e-2)
        y = compute_multipliers(sample, squares * g, root, False)
        activity = weight * np.einsum("ij,ij->j", y, y)
        if tune_lam:
            # Rows represented exactly have t near 0, so clip t below at its median.
            t = np.maximum(root, np.median(root)).astype(np.float64)
            scores = np.sort(weight * (t**-2 @ sample**2))[::-1]
            step = max(scores[rank - 1] * scores[rank], 1e-30) ** -0.2
            lam = float(np.clip(lam * np.clip(step, 0.5, 2), min_lam, max_lam))
        g = np.clip(g * activity**0.8, 1e-4, 1)
    # On a flat spectrum a slightly larger lam activates all components and slows the solver.
    max_rank = min(1.15 * rank + 2, (rank + len(values)) / 2)
    for _ in range(6 * tune_lam):
        refitted = _fit_filter(sample, values, n_rows, lam, rank)[0]
        if (refitted > MIN_GAIN).sum() <= max_rank or lam <= min_lam:
            return refitted, lam
        lam = float(max(0.96 * lam, min_lam))
    return np.where(g > 1e-4, g, 0), lam
