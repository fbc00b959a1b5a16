"""The map from raw rows to a model's features: scaling, a kernel feature map, a projection."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, iter_tiles
from dasklrr.config import RepresentationConfig
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.linalg.svd import compute_gram, compute_svd_from_gram, compute_truncated_svd
from dasklrr.preprocessing.kernels import Nystrom, compute_manifold_warp
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.types import Array

# With more rows and more columns than this, a full SVD is too expensive, so the setting
# `directions` defaults to DEFAULT_WIDE_COMPONENTS.
MAX_FULL_SVD_SIZE = 8192
DEFAULT_WIDE_COMPONENTS = 512


@dataclass(frozen=True)
class LinearMap:
    """The affine map `block @ matrix + offset`, in the block's precision but at least float32."""

    matrix: Array
    offset: Array

    def __call__(self, block: Array) -> Array:
        dtype = np.result_type(block.dtype, np.float32)
        return block @ self.matrix.astype(dtype, copy=False) + self.offset.astype(dtype)


@dataclass(frozen=True)
class FeatureMap:
    """The map from a block of raw rows to features. A step that is None is skipped.

    Attributes
    ----------
    scaling : Scaling
        The first step.
    nystrom : Nystrom, optional
        The kernel feature map.
    warp : ndarray, optional
        A right factor: MKLRR's manifold warp, the factor for `kernel_error="matrix"`, or both.
    axes : ndarray, optional
        The leading right singular vectors, on which the features are projected.
    """

    scaling: Scaling
    nystrom: Nystrom | None = None
    warp: Array | None = None
    axes: Array | None = None

    def apply_kernel(self, scaled: Array) -> Array:
        """Return the kernel features of `scaled` rows, or those rows if there is no kernel."""
        return self.nystrom(scaled)[0] if self.nystrom else scaled

    def _transform_tile(self, raw: Array) -> tuple[Array, Array]:
        F, residuals = self.scaling(raw), np.zeros(len(raw))
        if self.nystrom:
            F, diagonal = self.nystrom(F)
            residuals += diagonal - compute_squared_norms(F)
        if self.warp is not None:
            F = F @ self.warp.astype(F.dtype, copy=False)
        if self.axes is not None:
            residuals += compute_squared_norms(F)
            F = F @ self.axes.astype(F.dtype, copy=False)
            residuals -= compute_squared_norms(F)
        return F, np.maximum(residuals, 0)

    def transform_with_residual(self, block: Array) -> tuple[Array, Array]:
        """Return the features of `block`, and each row's squared approximation error."""
        tiles = (self._transform_tile(block[tile]) for tile in iter_tiles(len(block) or 1, 1024))
        features, residuals = zip(*tiles, strict=True)
        return np.concatenate(features), np.concatenate(residuals)

    def __call__(self, block: Array) -> Array:
        return self.transform_with_residual(block)[0]

    def transform_blocks(self, X: RowBlocks[Array]) -> RowBlocks[Array]:
        """Return the features of the raw rows `X`, lazily."""
        return X.map_broadcast(self)


def fit_features(X: RowBlocks[Array], config: RepresentationConfig) -> FeatureMap:
    """Fit the map from raw rows to the features of the configured model.

    Parameters
    ----------
    X : RowBlocks of shape (n_rows, n_features)
        Raw rows.
    config : RepresentationConfig
        Selects the scaling, the kernel (for KLRR and MKLRR) and the number of `directions`.

    Returns
    -------
    FeatureMap
        It computes in float64 if `tol` is below 1e-4 or the kernel is exact, else in float32.
    """
    kernel = config.kernel if config.model in ("klrr", "mklrr") else None
    is_exact_kernel = kernel is not None and len(X) <= config.landmarks
    dtype = np.float64 if config.tol < 1e-4 or is_exact_kernel else np.float32
    recenter = kernel == "gaussian" or (config.model == "neighbors" and not config.antipodal)
    features = FeatureMap(Scaling.fit(X, config.scaling, dtype, recenter, config.seed))
    scaled = features.transform_blocks(X)
    if kernel not in (None, "linear"):
        landmarks = scaled.sample(config.landmarks, config.seed)
        features = replace(features, nystrom=Nystrom.fit(landmarks, config, dtype))
    if config.model == "mklrr":
        warp = compute_manifold_warp(scaled, features.apply_kernel, config)
        features = replace(features, warp=warp)
    if kernel and config.kernel_error == "matrix":
        # The rows of K = F F' and of F (F'F)^(1/2) differ by a rotation.
        values, vectors = compute_svd_from_gram(compute_gram(features.transform_blocks(X)))
        root = vectors * values
        features = replace(features, warp=root if features.warp is None else features.warp @ root)
    F = features.transform_blocks(X)
    max_rank = min(len(X), F.n_columns)
    default_components = DEFAULT_WIDE_COMPONENTS if max_rank > MAX_FULL_SVD_SIZE else max_rank
    if (n_components := config.directions or default_components) >= max_rank:
        return features
    return replace(features, axes=compute_truncated_svd(F, n_components, seed=config.seed).vectors)
