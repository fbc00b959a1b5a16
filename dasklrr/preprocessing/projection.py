"""Scaling and PCA of wide sparse rows, without densifying them."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.sparse import PROJECTION_COMPONENTS, to_canonical_csr
from dasklrr.errors import InputError
from dasklrr.linalg.svd import compute_sparse_svd
from dasklrr.types import Array

if TYPE_CHECKING:
    import scipy.sparse as sp

# The `scaling` of rows that a `SparseProjection` has transformed.
PROJECTED_SCALING = "projected-unit"
# PCA is fitted on a sample with at most this many rows, and about this many nonzero values.
PROJECTION_SAMPLE_SIZE = 2**16
PROJECTION_SAMPLE_VALUES = 2**23
MAX_COLUMNS = 2**16
# A component of L2-normalised rows with a smaller standard deviation is rounding error.
MIN_COMPONENT_STD = 1e-5


@dataclass(frozen=True)
class SparseProjection:
    """The map from a block of raw rows, sparse or dense, to principal component scores.

    It selects `columns`, takes signed square roots, applies `weights`, L2-normalises the rows and
    projects them. A row that is zero in all `columns` maps to the zero vector, which later stages
    treat as a row without a direction.

    Attributes
    ----------
    columns : ndarray of shape (n_columns,)
        The indices of the selected columns.
    weights : ndarray of shape (n_columns,)
    axes : ndarray of shape (n_columns, n_components)
        The principal axes, in float16 because they are the largest array of a small store.
    offset : ndarray of shape (n_components,)
        Added to the scores to centre them.
    """

    columns: Array
    weights: Array
    axes: Array
    offset: Array

    @classmethod
    def fit(cls, X: RowBlocks[Array], seed: int) -> SparseProjection:
        """Fit an approximate PCA on a sample, in the columns that are nonzero in two or more rows.

        A column's noise grows as the square root of its document frequency (its number of nonzero
        rows), so it is divided by that root; otherwise frequent columns would dominate. The mean
        frequency is added to each, so that rare columns do not dominate either.

        Parameters
        ----------
        X : RowBlocks of shape (n_rows, n_features)
            Raw rows, sparse or dense.
        seed : int
            Seed of the sample and of the randomized SVD.

        Raises
        ------
        InputError
            If no component has a variance above rounding error.
        """
        rows = X.map(_to_float_csr)
        nnz_per_row = max(rows.reduce(attrgetter("nnz")) / len(rows), 1)
        sample_size = min(int(PROJECTION_SAMPLE_VALUES / nnz_per_row), PROJECTION_SAMPLE_SIZE)
        sample = rows.sample(sample_size, seed)
        counts = np.bincount(sample.indices)
        n_columns = min((counts > 1).sum(), MAX_COLUMNS)
        columns = np.sort(np.argsort(-counts, kind="stable")[:n_columns])
        weights = (counts[columns] + counts[columns].sum() / max(len(columns), 1)) ** -0.5
        sample = _scale_rows(sample[:, columns], weights)
        center = (sample.astype(np.float64).sum(axis=0) / sample.shape[0]).astype(np.float32)
        svd = compute_sparse_svd(sample, center, PROJECTION_COMPONENTS, seed)
        axes = svd.vectors[:, svd.values > MIN_COMPONENT_STD * sample.shape[0] ** 0.5]
        if not axes.size:
            raise InputError(
                "the rows are all alike, or no two have a value in the same column, so they have "
                "no principal component; check the features"
            )
        axes = axes.astype(np.float16, order="C")
        return cls(columns, weights, axes, -center @ axes.astype(np.float32))

    @cached_property
    def _float32_axes(self) -> Array:
        return self.axes.astype(np.float32)

    def __call__(self, block: Array | sp.csr_array) -> Array:
        rows = _scale_rows(_to_float_csr(block)[:, self.columns], self.weights)
        scores = rows @ self._float32_axes
        scores[np.diff(rows.indptr) > 0] += self.offset
        return scores


def _to_float_csr(block: Array | sp.csr_array) -> sp.csr_array:
    return to_canonical_csr(block.astype(np.result_type(block.dtype, np.float32), copy=False))


def _scale_rows(rows: sp.csr_array, weights: Array) -> sp.csr_array:
    """Replace `rows`, in place, by their weighted, L2-normalised signed square roots in float32."""
    squares = np.abs(rows.data) * weights[rows.indices] ** 2
    row_indices = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    squares /= np.bincount(row_indices, squares)[row_indices]
    rows.data = np.copysign(np.sqrt(squares), rows.data).astype(np.float32)
    return rows
