"""C = T U' for models that treat C's columns alike: the basis U, and the fit built from T.

Let U_g be an orthonormal basis of the columns of one label group's rows (with a column of ones
if affine). Projecting C's rows on blockdiag(U_g) keeps C X and every constraint, and raises
neither |C|_*, |C|_F nor tr C'LC. So some optimum is T U', with T of R columns.
"""

from dataclasses import dataclass

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, require_memory
from dasklrr.labels import Labels
from dasklrr.linalg.svd import SVDResult, compute_column_means, compute_exact_svd
from dasklrr.preprocessing.features import LinearMap
from dasklrr.representation.coefficients import LowRankFactors
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

# Singular values of the data below this fraction of the largest are rounding error.
RANK_TOL = 1e-6
# Singular values of C below this fraction of the largest are left out of the embedding.
EMBEDDING_TOL = 0.01


@dataclass(frozen=True)
class GroupBasis:
    """The factorisation A = U B. `classes` holds the group of each row of B; -1 is unlabelled."""

    U: RowBlocks[Array]
    B: Array
    classes: Array

    @classmethod
    def from_rows(
        cls, A: RowBlocks[Array], codes: RowBlocks[Array], labels: Labels | None, n_copies: int
    ) -> GroupBasis:
        """Factorise `A`, whose rows have the class `codes`, in two passes.

        Raises `LimitError` unless the workers can hold `n_copies` float64 arrays shaped like T.
        """
        sizes = np.bincount(labels.codes) if labels else np.empty(0, int)
        R = int(np.minimum(np.r_[len(A) - sizes.sum(), sizes], A.n_columns).sum())
        description = f"a solver state of {len(A):,} x {R:,}"
        advice = "use fewer labels or directions, or lrr with its default error and solver"
        require_memory(8 * n_copies * len(A) * R, description, advice, pooled=True)
        require_memory(48 * R**2, description, advice)
        svds = {-1: compute_exact_svd(A.map(_mask_labelled_rows, codes))}
        if labels:
            labelled = A.take(labels.rows).astype(np.float64)
            for group in np.flatnonzero(sizes):
                _, s, Vt = np.linalg.svd(labelled[labels.codes == group], full_matrices=False)
                svds[int(group)] = SVDResult(s, Vt.T)
        parts = [(s[:, None] * V.T)[s > RANK_TOL * s.max(initial=0)] for s, V in svds.values()]
        B, classes = np.vstack(parts), np.repeat(list(svds), [len(part) for part in parts])
        return cls(A.map(_compute_basis_block, codes, broadcast_value(B), classes), B, classes)


def _mask_labelled_rows(A: Array, codes: Array) -> Array:
    return A if (codes < 0).all() else A * (codes < 0)[:, None]


def _compute_basis_block(A: Array, codes: Array, B: Array, classes: Array) -> Array:
    U = np.zeros((len(A), len(B)), A.dtype)
    for group in np.unique(codes):
        rows, columns = codes == group, classes == group
        U[np.ix_(rows, columns)] = A[rows] @ B[columns].T / (B[columns] ** 2).sum(axis=1)
    return U


def augment_features(block: Array, scale: float, affine: bool, dtype: type) -> Array:
    """Return A = [block / scale, 1 if affine]. Reconstructing the ones makes C's rows sum to 1."""
    A = np.ones((len(block), block.shape[1] + affine), dtype)
    A[:, : block.shape[1]] = block / scale
    return A


def build_factored_fit(
    features: RowBlocks[Array],
    T: RowBlocks[Array],
    U: RowBlocks[Array],
    affine: bool,
    rank: int | None = None,
) -> RepresentationFit:
    """Return the fit for C = T U': its embedding, and the least-squares map from `features` to it.

    The embedding has at most `rank` columns. With `affine`, the map has an intercept.
    """
    values, vectors = compute_exact_svd(T)
    rank = min(
        len(values), int((values > EMBEDDING_TOL * values[:1]).sum()) if rank is None else rank
    )
    embedding = T.map(_embed_block, vectors[:, :rank] / np.sqrt(values[:rank])).persist()
    center = compute_column_means(features) * affine
    s, V = compute_exact_svd(features, center)
    inverse = (V / s)[:, s > 100 * RANK_TOL * s[:1]]
    matrix = inverse @ (inverse.T @ features.reduce(_compute_cross_product, center, embedding))
    offset = compute_column_means(embedding) * affine - center @ matrix
    coefficients = LowRankFactors.from_unpacked(T, U, T.n_columns)
    return RepresentationFit(embedding, LinearMap(matrix, offset), coefficients, rank=rank)


def _embed_block(T: Array, matrix: Array) -> Array:
    return (T @ matrix.astype(T.dtype)).astype(np.float32)


def _compute_cross_product(X: Array, center: Array, embedding: Array) -> Array:
    return (X - center).T @ embedding
