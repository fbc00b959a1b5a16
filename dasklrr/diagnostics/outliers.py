"""Outlier scores from reconstruction errors."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, as_row_blocks, broadcast_value, iter_tiles, use_local_executor
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.linalg.svd import compute_randomized_svd
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.types import Array

type Scale = tuple[float, float]  # median, deviation

OUTLIER_SAMPLE_SIZE = 2000
N_COMPONENTS = 96
# The minimum score of a row that cannot be normalised, such as a row of zero counts.
BLANK_ROW_SCORE = 100


@dataclass(frozen=True)
class PCAResidualModel:
    """A PCA of raw rows, with the reconstruction errors of held-out reference rows.

    It uses raw rows because scaling and projection can hide a corrupt row from the representation.
    """

    center: Array
    scale: float
    axes: Array
    reference_residuals: Array

    @classmethod
    def fit(cls, sample: Array, scaling: Scaling, seed: int) -> PCAResidualModel:
        """Fit the components to half of `sample`, and measure the residuals of the other half."""
        sample = sample[:: max(len(sample) // OUTLIER_SAMPLE_SIZE, 1)]
        sample = scaling.drop_outliers(sample)
        center = sample.mean(axis=0, dtype=np.float64)
        scale = float(np.abs(sample - center).max()) or 1.0
        n_components = min(N_COMPONENTS, sample.shape[1] // 3, len(sample) // 16)
        with use_local_executor():
            training = as_row_blocks((sample[::2] - center) / scale)
            axes = compute_randomized_svd(training, n_components, seed=seed).vectors
        pca = cls(center, scale, axes.astype(np.float32), np.empty(0))
        return replace(pca, reference_residuals=pca(sample[len(sample) > 1 :: 2]))

    def __call__(self, block: Array) -> Array:
        """Return the reconstruction error of each row of `block`."""
        dtype = np.result_type(block.dtype, np.float32)
        center, squares = self.center.astype(dtype), np.empty(len(block), np.float32)
        for tile in iter_tiles(len(block)):
            with np.errstate(over="ignore"):
                rows = (block[tile].astype(dtype) - center) / self.scale
            rows = rows.clip(-1e12, 1e12, out=rows).astype(np.float32, copy=False)
            rows -= rows @ self.axes @ self.axes.T
            squares[tile] = compute_squared_norms(rows)
        return np.sqrt(squares)


def compute_outlier_scores(
    X: RowBlocks[Array],
    pca: PCAResidualModel,
    errors: RowBlocks[Array],
    scaling: Scaling,
    seed: int,
) -> RowBlocks[Array]:
    """Return the larger robust z-score of the model's `errors` and the `pca` residuals of `X`."""
    references = errors.sample(OUTLIER_SAMPLE_SIZE, seed), pca.reference_residuals
    scales = [_compute_robust_scale(values) for values in references]
    fitted = broadcast_value((pca, scaling))
    return X.map(_compute_max_z_score, errors.rechunk(X.bounds), fitted, scales).persist()


def _compute_robust_scale(values: Array) -> Scale:
    """Return the median of `values`, and the mean absolute deviation bounded away from zero."""
    median = float(np.median(values))
    return median, max(float(np.abs(values - median).mean()), 1e-3 * median, 1e-5)


def _compute_max_z_score(
    block: Array, errors: Array, fitted: tuple[PCAResidualModel, Scaling], scales: list[Scale]
) -> Array:
    measures = zip((errors, fitted[0](block)), scales, strict=True)
    first, second = ((values - median) / deviation for values, (median, deviation) in measures)
    lower_bound = np.where(fitted[1].is_degenerate(block), BLANK_ROW_SCORE, -np.inf)
    return np.max([first, second, lower_bound], axis=0).astype(np.float32)
