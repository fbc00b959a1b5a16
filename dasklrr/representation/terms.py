"""The terms of the models' objectives, and the label constraint that every model supports."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks
from dasklrr.config import RepresentationConfig
from dasklrr.errors import InputError
from dasklrr.labels import Labels, get_block_codes
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_row_neighbors
from dasklrr.representation.coefficients import from_padded
from dasklrr.types import Array


@dataclass(frozen=True)
class Terms:
    """The terms and constraints that a model adds to its family's penalty on C.

    Attributes
    ----------
    error : str
        "rows" (sum_i |E_i|), "entries" (|E|_1), "squared" (|E|_F^2 / 2) or "correntropy".
    penalty : str or None
        "sparse" (|C|_1), "local" (sum_ij |x_i - x_j| |C_ij|), "smooth" (tr C'LC) or "manifold"
        (|C - W C|_F^2). In sparse coding, "trace" replaces |C|_1 by the trace lasso.
    beta : float
        The weight of `penalty`.
    nonnegative, affine : bool
        Whether C >= 0, and whether each row of C sums to 1.
    neighbors : int or None
        The number of neighbours in the graph of L or W, or of candidate atoms in sparse coding.
    """

    error: str = "rows"
    penalty: str | None = None
    beta: float = 0.0
    nonnegative: bool = False
    affine: bool = False
    neighbors: int | None = None

    @property
    def entrywise(self) -> bool:
        """Whether the penalty acts on single entries of C, which rules out a factored C."""
        return self.penalty in ("sparse", "local")


def get_label_codes(like: RowBlocks[Array], labels: Labels | None) -> RowBlocks[Array]:
    """Return each row's class code in `labels`, or -1, partitioned as `like` is."""
    labels = labels or Labels(np.empty(0, np.int64), np.empty(0, np.int32), 0)
    block_labels = like.partition_indices(labels.rows, labels.codes)
    return like.get_row_ranges().map(get_block_codes, block_labels)


def find_forbidden_pairs(row_codes: Array, column_codes: Array) -> Array:
    """Return the mask of the entries whose row and column are labelled with different classes.

    `row_codes` has shape (n,), and `column_codes` (k,) or (n, k). The mask has shape (n, k).
    """
    return (row_codes[:, None] >= 0) & (column_codes >= 0) & (row_codes[:, None] != column_codes)


def compute_magnitudes(E: Array, error: str) -> Array:
    """Return the row norms of `E` if `error` is "rows", else its absolute entries.

    Their sum is the error norm (l2,1 or l1), and their maximum is its dual norm.
    """
    return np.sqrt(compute_squared_norms(E)) if error == "rows" else np.abs(E)


def shrink_error(E: Array, step: float, error: str) -> Array:
    """Return argmin_F step |F| + |F - E|_F^2 / 2 for the `error` norm, by soft thresholding."""
    if error == "entries":
        return E - np.clip(E, -step, step)
    return E * (1 - step / np.maximum(np.sqrt(compute_squared_norms(E)), step))[:, None]


def compute_row_scale(features: RowBlocks[Array]) -> float:
    """Return the root mean square row norm of `features`; raise `InputError` if it is zero."""
    scale = float(np.sqrt(features.reduce(_sum_squares) / len(features)))
    if not scale:
        raise InputError(f"all rows (n_samples={len(features)}) are zero once scaled")
    return scale


def _sum_squares(block: Array) -> float:
    return float(np.einsum("ij,ij->", block, block, dtype=np.float64))


def build_laplacian(
    features: RowBlocks[Array], terms: Terms, config: RepresentationConfig
) -> sp.csr_array:
    """Return, in this process, the Laplacian L = D - W of the symmetrised 0/1 k-NN graph."""
    k = terms.neighbors or 1
    neighbors = find_row_neighbors(features, k, config.recall, config.seed)[0].gather()
    A = from_padded(neighbors, np.ones(neighbors.shape), len(neighbors))
    W = A.maximum(A.T)
    return sp.csr_array(sp.diags_array(W.sum(axis=1)) - W)
