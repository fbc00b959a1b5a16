"""The exact reduction of the n x n coefficients to n x R.

Rotate the rows to their singular basis, A = [X V, 1 if affine], with X centred if affine, so
that A'A = diag(values^2). Factorise each label group's rows of A / values as U_g Q_g with U_g
orthonormal, the unlabelled rows being one group. Projecting C's rows on blockdiag(U_g) keeps
every constraint and cannot raise the nuclear norm, so some optimum is C = T blockdiag(U_g)'.
The stacked Q_g form an R x D matrix Q with orthonormal columns, C A = T Q diag(values), and the
label constraint says that a labelled row of T is zero on the other classes' blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import RowBlocks, iter_tiles, require_memory
from dasklrr.errors import InputError
from dasklrr.linalg.svd import compute_column_means, compute_exact_svd
from dasklrr.representation.lrr.splitting.row_step import TAU
from dasklrr.types import Array


@dataclass(frozen=True)
class Rotation:
    """The map from features to A, scaled so that rows have a mean squared norm of 1.

    `basis` is V / `scale`, and `values` holds the column norms of A. `center` is set if affine.
    """

    center: Array | None
    basis: Array
    values: Array
    scale: float

    @classmethod
    def fit(cls, features: RowBlocks[Array], affine: bool, dtype: type = np.float64) -> Rotation:
        """Compute the SVD of `features` in `dtype`; raise `InputError` if their rank is zero."""
        center = compute_column_means(features) if affine else None
        values, vectors = compute_exact_svd(features, center, dtype)
        if not len(values):
            cause = "identical" if affine else "zero"
            raise InputError(f"all rows (n_samples={len(features)}) are {cause} once scaled")
        scale = float(np.linalg.norm(values) / np.sqrt(len(features)))
        ones = [np.sqrt(len(features))] * affine
        return cls(center, vectors / scale, np.r_[values / scale, ones], scale)

    def __call__(self, block: Array, dtype: type) -> Array:
        # Rotating in float32 would lose components far smaller than the largest.
        is_ill_conditioned = self.values.min() < 1e-3 * self.values[0]
        precision = np.float64 if is_ill_conditioned or not 1e-10 < self.scale < 1e10 else dtype
        basis = self.basis.astype(precision)
        A = np.ones((len(block), len(self.values)), dtype)
        for tile in iter_tiles(len(block), 2048):
            rows = block[tile] if self.center is None else block[tile] - self.center
            A[tile, : basis.shape[1]] = rows.astype(precision, copy=False) @ basis
        return A


class DataBlock(NamedTuple):
    """A block of A: the unlabelled rows, and the labelled ones sorted by class.

    `codes` has the labelled rows' classes. `order` has each row's index in the input block,
    unlabelled rows first.
    """

    unlabelled: Array
    labelled: Array
    codes: Array
    order: Array

    def get_class_slices(self) -> list[tuple[int, slice]]:
        """Return each class code with its slice of `labelled`."""
        codes, starts, counts = np.unique(self.codes, return_index=True, return_counts=True)
        return [(int(g), slice(a, a + n)) for g, a, n in zip(codes, starts, counts, strict=True)]

    def iter_groups(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield each label group's code (-1 first), rows of A, and indices in the input block."""
        n_unlabelled = len(self.unlabelled)
        yield -1, self.unlabelled, self.order[:n_unlabelled]
        for code, rows in self.get_class_slices():
            yield code, self.labelled[rows], self.order[n_unlabelled:][rows]


def make_data_block(features: Array, codes: Array, rotation: Rotation, dtype: type) -> DataBlock:
    """Rotate a block of `features` and sort its rows by their class `codes`."""
    A, n_unlabelled = rotation(features, dtype), int((codes < 0).sum())
    order = np.argsort(codes, kind="stable").astype(np.int32)
    A = A if n_unlabelled == len(A) else A[order]
    return DataBlock(A[:n_unlabelled], A[n_unlabelled:], codes[order[n_unlabelled:]], order)


class TSQRFactor:
    """The R factor of some rows, as a partial result: adding two factorises their stack (TSQR)."""

    def __init__(self, rows: Array) -> None:
        self.rows = np.linalg.qr(rows, mode="r") if len(rows) > rows.shape[1] else rows

    def __add__(self, other: TSQRFactor) -> TSQRFactor:
        return TSQRFactor(np.r_[self.rows, other.rows])


def _factorize_groups(block: DataBlock, values: Array) -> dict[int, TSQRFactor]:
    return {code: TSQRFactor(A / values) for code, A, _ in block.iter_groups() if len(A)}


class ClassStep(NamedTuple):
    """The row step of one class, diagonalised.

    With B the rows `free` of Q diag(values), B @ basis = dictionary and
    tau dictionary' dictionary = diag(w). If affine, the last column stays the constraint's.
    """

    free: Array
    basis: Array
    dictionary: Array
    w: Array


def _build_class_step(free: Array, B: Array, affine: bool) -> ClassStep:
    n_features = B.shape[1] - affine
    basis = np.eye(B.shape[1], n_features)
    if affine:  # eliminate the free multiplier: make the other columns orthogonal to the last
        basis[-1] = -(B[:, -1] @ B[:, :-1]) / (B[:, -1] @ B[:, -1])
    _, s, Vt = np.linalg.svd(B @ basis, full_matrices=False)
    basis = np.c_[basis @ Vt[s > 1e-9 * s[0]].T, np.eye(B.shape[1])[:, n_features:]]
    dictionary = B @ basis
    return ClassStep(free, basis, dictionary, TAU * (dictionary**2).sum(axis=0))


@dataclass(frozen=True)
class Problem:
    """The data of the reduced problem that all blocks share.

    Group g (-1 for the unlabelled) has the columns `offsets[g + 1] : offsets[g + 2]` of T. Without
    labels Q is the identity and is left out.
    """

    values: Array
    lam: float
    affine: bool
    Q: Array | None
    offsets: Array
    steps: dict[int, ClassStep]

    @property
    def n_columns(self) -> int:
        """R, the number of columns of T."""
        return int(self.offsets[-1])


def reduce_problem(
    data: RowBlocks[DataBlock], values: Array, lam: float, affine: bool, class_sizes: Array
) -> Problem:
    """Return the reduced problem; with labels this takes one pass."""
    n_dims = len(values)
    if not class_sizes.any():
        return Problem(values, lam, affine, None, np.array([0, n_dims]), {})
    R = n_dims + int(np.minimum(class_sizes, n_dims).sum())
    n_bytes = 48 * R**2 + 24 * len(class_sizes) * n_dims**2
    advice = "use fewer labels or directions, or drop the label constraint"
    require_memory(n_bytes, f"the label constraint with {R:,} reduced columns", advice)
    require_memory(8 * R * int(class_sizes.sum()), "the labelled state", advice, pooled=True)

    factors = data.reduce(_factorize_groups, values)
    parts = []
    for group in range(-1, len(class_sizes)):
        rows = factors[group].rows if group in factors else np.empty((0, n_dims))
        _, s, Vt = np.linalg.svd(rows, full_matrices=False)
        parts.append((s[:, None] * Vt)[s > 1e-6 * s.max(initial=0)])
    Q, offsets = np.vstack(parts), np.cumsum([0, *map(len, parts)])
    steps = {}
    for group in factors.keys() - {-1}:
        free = np.r_[: offsets[1], offsets[group + 1] : offsets[group + 2]]
        steps[group] = _build_class_step(free, Q[free] * values, affine)
    return Problem(values, lam, affine, Q, offsets, steps)
