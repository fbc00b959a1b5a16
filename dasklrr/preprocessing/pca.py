"""Principal component analysis (PCA) of scaled rows, fitted on a sample."""

from dataclasses import dataclass

import numpy as np

from dasklrr.blocks import as_row_blocks, iter_tiles, use_local_executor
from dasklrr.config import ModelConfig
from dasklrr.linalg.distances import normalize_rows
from dasklrr.linalg.svd import compute_truncated_svd
from dasklrr.preprocessing.features import LinearMap
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.types import Array

MAX_COMPONENTS = 256


@dataclass(frozen=True)
class PCATransform:
    """The map from a block of raw rows to their principal component scores.

    Attributes
    ----------
    scaling : Scaling
        Applied first.
    axes : LinearMap
        Centres the scaled rows and projects them on the principal axes.
    unit : bool
        Whether the scores are L2-normalised.
    """

    scaling: Scaling
    axes: LinearMap
    unit: bool

    @classmethod
    def fit(cls, sample: Array, config: ModelConfig, n_components: int) -> PCATransform:
        """Fit the scaling and the principal axes in this process.

        Parameters
        ----------
        sample : ndarray of shape (n_samples, n_features)
            Raw rows.
        config : ModelConfig
            Supplies `scaling` and `seed`.
        n_components : int
            The maximum number of components.
        """
        with use_local_executor():
            rows, seed = as_row_blocks(sample), config.seed
            scaling = Scaling.fit(rows, config.scaling, np.float32, recenter=True, seed=seed)
            scaled = rows.map(scaling).gather()
            mean = scaled.mean(axis=0)
            V = compute_truncated_svd(as_row_blocks(scaled - mean), n_components, seed=seed).vectors
        V = (V if V.size else np.eye(len(mean), 1)).astype(np.float32)
        return cls(scaling, LinearMap(V, -mean @ V), scaling.normalizes_rows and V.shape[1] > 8)

    def __call__(self, block: Array) -> Array:
        tiles = iter_tiles(len(block) or 1)
        return np.concatenate([self._transform_tile(block[tile]) for tile in tiles])

    def _transform_tile(self, raw: Array) -> Array:
        scores = self.axes(self.scaling(raw))
        return normalize_rows(scores) if self.unit else scores
