"""Feature scaling: column standardisation, soft clipping of outliers and row normalisation."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, iter_tiles
from dasklrr.blocks.unwritten import MAX_LOW_DIMENSION
from dasklrr.linalg.distances import compute_squared_norms, normalize_rows
from dasklrr.types import Array

# A scaling is fitted on at most this many rows, and about this many values.
SCALING_SAMPLE_SIZE = 2048
SCALING_SAMPLE_VALUES = 2**22
# An outlier's distance from the centre exceeds this multiple of the distances' 95th percentile.
OUTLIER_RADIUS_FACTOR = 20
# A column whose dispersion exceeds this multiple of the median is assumed to be in other units.
LARGE_SCALE_FACTOR = 8
# This quantile estimates a column's minimum robustly.
FLOOR_QUANTILE = 0.002


@dataclass(frozen=True)
class Scaling:
    """The map from a block of raw rows to scaled rows. A step whose field is None is skipped.

    The columns are clipped to `limits` and standardised by `center` and `scale`. The rows are then
    soft-clipped at `radius` or L2-normalised, the latter after signed square roots if `name` ends
    in "root". Finally `mean` is subtracted.

    Attributes
    ----------
    name : str
        The value of the setting `scaling`.
    dtype : str
        The precision of the result.
    center, scale, mean : ndarray of shape (n_features,), optional
    radius : float, optional
        The standardised norm above which a row is an outlier. Soft clipping maps larger norms
        monotonically to at most a few times this.
    limits : ndarray of shape (2, n_features), optional
        Lower and upper bounds that exclude sentinel values.
    zero_is_missing : bool
        Whether a zero vector is missing data, which is excluded from the fit and stays zero.
    """

    name: str
    dtype: str
    center: Array | None = None
    scale: Array | None = None
    radius: float | None = None
    mean: Array | None = None
    limits: Array | None = None
    zero_is_missing: bool = False

    @classmethod
    def fit(
        cls, X: RowBlocks[Array], name: str, dtype: type, recenter: bool, seed: int = 0
    ) -> Scaling:
        """Fit a scaling on a sample of rows; "standard" takes one more pass over all rows.

        Parameters
        ----------
        X : RowBlocks of shape (n_rows, n_features)
            Raw rows.
        name : str
            The value of the setting `scaling`.
        dtype : type
            The precision of the scaled rows.
        recenter : bool
            Whether "none" centres the columns and divides them by one common factor, which avoids
            cancellation in float32.
        seed : int
            Seed of the sample.
        """
        scaling = cls(name, np.dtype(dtype).name)
        is_identity = name == "none" and not recenter
        is_stateless = is_identity or name in ("unit", "root", "projected-unit")
        if is_stateless and X.n_columns <= MAX_LOW_DIMENSION:
            return scaling
        sample_size = np.clip(SCALING_SAMPLE_VALUES // X.n_columns, 256, SCALING_SAMPLE_SIZE)
        rows = X.sample(int(sample_size), seed)
        rows = rows.astype(np.result_type(rows.dtype, np.float32), copy=False)
        scaling = replace(scaling, zero_is_missing=_is_origin_excluded(rows))
        if is_stateless:
            return scaling
        rows = rows[~scaling.is_missing(rows)]
        median = np.median(rows, axis=0)
        if name.startswith("robust") and (limits := find_sentinel_bounds(rows, median)) is not None:
            scaling, rows = replace(scaling, limits=limits), rows.clip(*limits)
        units = estimate_column_scales(rows)
        units = np.full(X.n_columns, units.min()) if name == "none" else units
        robust = cls("robust", "float64", median, units, zero_is_missing=scaling.zero_is_missing)
        robust = robust._fit_radius(rows)
        rows = rows[~robust.is_outlier(rows)]
        if name == "standard":
            center, scale = _compute_inlier_moments(X, robust)
        else:
            if name == "robust-root":
                center = np.quantile(rows, FLOOR_QUANTILE, axis=0, method="higher")
            else:
                center = rows.mean(axis=0, dtype=float)
            rms_norm = np.sqrt(compute_squared_norms(robust.standardize_columns(rows)).mean())
            precision = np.result_type(rows.dtype, dtype)
            center, scale = center.astype(precision), (units * (rms_norm or 1.0)).astype(precision)
        fitted = replace(scaling, center=center, scale=scale)._fit_radius(rows)
        return replace(fitted, mean=fitted(rows).mean(axis=0)) if name == "robust-root" else fitted

    @property
    def normalizes_rows(self) -> bool:
        """Whether rows are L2-normalised, so that only their directions matter."""
        return self.name.endswith(("unit", "root"))

    def _fit_radius(self, rows: Array) -> Scaling:
        norms = _compute_norms(self.standardize_columns(rows))
        norms = norms[norms > 0]
        percentile = float(np.quantile(norms, 0.95, method="lower")) if len(norms) else np.inf
        return replace(self, radius=OUTLIER_RADIUS_FACTOR * percentile)

    def standardize_columns(self, block: Array) -> Array:
        """Return the raw `block` clipped to `limits`, minus `center`, divided by `scale`."""
        if self.center is None:
            return block.astype(np.result_type(block.dtype, self.dtype), copy=False)
        block = block if self.limits is None else block.clip(*self.limits)
        with np.errstate(over="ignore"):
            block = (block - self.center) / self.scale
        bound = np.sqrt(np.finfo(block.dtype).max / block.shape[1]) / 2  # keeps the norms finite
        return np.clip(block, -bound, bound, out=block)

    def is_outlier(self, block: Array) -> Array:
        """Return the mask of the raw rows of `block` whose standardised norm exceeds `radius`."""
        if not self.radius:
            return np.zeros(len(block), bool)
        return _compute_norms(self.standardize_columns(block)) > self.radius

    def drop_outliers(self, rows: Array) -> Array:
        """Return the raw `rows` without outliers, unless those are enough to form a cluster."""
        outliers = self.is_outlier(rows)
        return rows[~outliers] if outliers.sum() <= 1 + FLOOR_QUANTILE * len(rows) else rows

    def is_missing(self, block: Array) -> Array:
        """Return the mask of the rows of `block` that are zero vectors, if those are missing."""
        if not self.zero_is_missing:
            return np.zeros(len(block), bool)
        mask = block[:, 0] == 0  # in dense data, this avoids reading the other columns
        mask[mask] = ~block[mask].any(axis=1)
        return mask

    def is_degenerate(self, block: Array) -> Array:
        """Return the mask of the rows of `block` that are missing or cannot be L2-normalised."""
        if not self.normalizes_rows:
            return self.is_missing(block)
        has_direction = (block != (0 if self.center is None else self.center)).any(axis=1)
        return self.is_missing(block) | ~has_direction

    def __call__(self, raw: Array) -> Array:
        block = self.standardize_columns(raw)
        if self.radius and not self.normalizes_rows:
            block *= _compute_clip_factors(block, self.radius)
        if self.name.endswith("root"):
            block = np.copysign(np.sqrt(np.abs(block)), block)
        if self.normalizes_rows:
            block = normalize_rows(block)
        if self.name != "none" or self.center is not None:
            block = block.astype(self.dtype, copy=False)
        block = block if self.mean is None else block - self.mean
        if self.center is not None:  # otherwise a zero vector is still zero
            block[self.is_missing(raw)] = 0
        return block

    def inverse_transform(self, scaled: Array, raw: Array) -> Array:
        """Map rows back to the units of the input.

        Parameters
        ----------
        scaled : ndarray of shape (n_rows, n_features)
            Rows in the scaled space, such as reconstructions of the scaled `raw`.
        raw : ndarray of shape (n_rows, n_features)
            The matching raw rows. They supply the norms that normalisation or clipping discarded.

        Returns
        -------
        ndarray of shape (n_rows, n_features)
        """
        standardized = self.standardize_columns(raw)
        block = scaled if self.mean is None else scaled + self.mean
        if self.name.endswith("root"):
            block = block * np.abs(block) * np.abs(standardized).sum(axis=1, keepdims=True)
        elif self.normalizes_rows:
            block = block * np.vecdot(standardized, normalize_rows(standardized))[:, None]
        elif self.radius:
            block = block / _compute_clip_factors(standardized, self.radius)
        if self.center is None or self.scale is None:
            return block
        block = block * np.where(np.isfinite(self.scale), self.scale, 0) + self.center
        block[self.is_missing(raw)] = 0
        return block


def _is_origin_excluded(sample: Array) -> bool:
    """Return whether a zero vector cannot be an observation of the data that `sample` is from.

    It cannot if nearly all other rows have many nonzero values, as embeddings do. In binary data
    it is always an observation: that of no attribute being present.
    """
    nonzero_counts = np.count_nonzero(sample, axis=1)
    nonzero_counts = nonzero_counts[nonzero_counts > 0]
    if nonzero_counts.sum() == np.count_nonzero(sample == 1):
        return False
    return bool(np.quantile(nonzero_counts, FLOOR_QUANTILE, method="higher") > MAX_LOW_DIMENSION)


def _compute_clip_factors(rows: Array, radius: float) -> Array:
    """Return the factor that soft-clips each of `rows`; it is 1 for norms up to `radius`."""
    excess = np.maximum(_compute_norms(rows) / radius, 1)
    return ((1 + np.log1p(np.log(excess))) / excess)[:, None]


def find_sentinel_bounds(rows: Array, median: Array) -> Array | None:
    """Return column bounds of shape (2, n_features) that exclude sentinels such as -9999, or None.

    A sentinel is a column's minimum or maximum in `rows`, if it repeats and lies far beyond all
    other values, relative to their distance from the `median`. Other bounds are infinite.
    """
    limits = np.full((2, rows.shape[1]), np.inf, rows.dtype)
    for limit, signed, center in zip(limits, (-rows, rows), (-median, median), strict=True):
        extreme = signed.max(axis=0)
        is_extreme = signed == extreme
        bound = np.where(is_extreme, center, signed).max(axis=0)
        # Dividing before subtracting avoids overflow.
        gap = extreme / OUTLIER_RADIUS_FACTOR - bound / OUTLIER_RADIUS_FACTOR
        has_sentinel = (bound > center) & (gap > bound - center) & (is_extreme.sum(axis=0) > 1)
        limit[has_sentinel] = bound[has_sentinel]
    limits[0] *= -1
    return limits if np.isfinite(limits).any() else None


def estimate_column_scales(rows: Array) -> Array:
    """Return each column's scale: the median dispersion, or its own if that is far larger.

    A column's dispersion is the lower quartile of the nonzero absolute differences between random
    pairs of `rows`. It is robust to outliers, and mostly measures the variation within clusters.
    """
    n_rows, n_features = rows.shape
    permutation = np.random.default_rng(0).permutation(n_rows)
    differences = np.sort(np.abs(rows - rows[permutation]), axis=0)
    n_zeros = (differences == 0).sum(axis=0)
    quartile_indices = np.minimum(n_zeros + (n_rows - n_zeros) // 4, n_rows - 1)
    dispersion = differences[quartile_indices, range(n_features)]
    if not dispersion.any():
        return np.ones(n_features)
    median = np.quantile(dispersion[dispersion > 0], 0.5, method="lower")
    # The rare values of a mostly constant column are poor evidence of its units.
    is_large_scale = (dispersion > LARGE_SCALE_FACTOR * median) & (2 * n_zeros < n_rows)
    return np.where(is_large_scale, dispersion, median).astype(np.float64)


def _compute_norms(rows: Array) -> Array:
    return np.sqrt(compute_squared_norms(rows))


def _compute_inlier_moments(X: RowBlocks[Array], robust: Scaling) -> tuple[Array, Array]:
    """Return the column means and standard deviations of the inliers of `X` under `robust`.

    A constant column gets an infinite standard deviation, which scales it to zero.
    """
    n_rows, sums, squares = X.reduce(_sum_inlier_powers, robust)
    variance = np.maximum(squares / n_rows - (sums / n_rows) ** 2, 0)
    assert robust.center is not None
    mean = robust.center + robust.scale * sums / n_rows
    std = robust.scale * np.sqrt(variance)
    return mean, np.where(std > 1e-12 * np.abs(mean), std, np.inf)


def _sum_inlier_powers(block: Array, robust: Scaling) -> tuple[int, Array, Array]:
    """Return the count, the column sums and the sums of squares of the standardised inliers."""
    n_rows, sums, squares = 0, np.zeros(block.shape[1]), np.zeros(block.shape[1])
    for tile in iter_tiles(len(block)):
        rows = robust.standardize_columns(block[tile])
        rows = rows[(_compute_norms(rows) <= robust.radius) & ~robust.is_missing(block[tile])]
        n_rows, sums = n_rows + len(rows), sums + rows.sum(axis=0)
        squares += np.einsum("ij,ij->j", rows, rows)
    return n_rows, sums, squares
