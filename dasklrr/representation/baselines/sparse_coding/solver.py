"""Sparse coding of all rows, in one pass."""

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import IterationContext, MaxAccumulator, RowBlocks, iter_tiles
from dasklrr.blocks.all_gather import all_gather
from dasklrr.blocks.reductions import stack_blocks
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.neighbors import find_exact_neighbors, find_row_neighbors
from dasklrr.representation.baselines.sparse_coding.codes import SparseCoder
from dasklrr.representation.baselines.sparse_coding.trace_lasso import encode_rows_by_trace_lasso
from dasklrr.representation.baselines.sparse_coding.working_set import INITIAL_ATOMS, encode_rows
from dasklrr.representation.coefficients import SparseCoefficients
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.terms import (
    Terms,
    compute_row_scale,
    find_forbidden_pairs,
    get_label_codes,
)
from dasklrr.types import Array

# With more rows, a row's candidate atoms are its nearest neighbours, for a near-linear cost.
MAX_EXACT_ROWS = 20_000
# The same for the trace lasso, whose cost for a row is cubic in its atoms.
MAX_EXACT_TRACE_ROWS = 128
TILE_ROWS = 128

#: All rows, which are the atoms, and their class codes.
type Dictionary = tuple[Array, Array]


def _make_coder(
    terms: Terms, config: RepresentationConfig, scale: float, n_features: int
) -> SparseCoder:
    """Return the model's coder for rows of root mean square norm `scale`."""
    lam = 50 / scale**2 if terms.error == "squared" else 8 / (scale * np.sqrt(n_features))
    if terms.penalty == "trace":  # which, unlike |c|_1, grows with the rows' norm
        lam *= scale
    lam, tol = config.lam or float(lam), config.tol
    return SparseCoder(lam, terms.error, terms.nonnegative, terms.affine, tol, config.max_iter)


def _count_candidates(terms: Terms, n_rows: int) -> int:
    limit = MAX_EXACT_TRACE_ROWS if terms.penalty == "trace" else MAX_EXACT_ROWS
    return terms.neighbors or (INITIAL_ATOMS if n_rows > limit else n_rows)


def _get_row_encoder(terms: Terms):
    return encode_rows_by_trace_lasso if terms.penalty == "trace" else encode_rows


def solve_codes(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Encode every row over all other rows, or over its `terms.neighbors` nearest neighbours."""
    features, n_rows = features.persist(), len(features)
    coder = _make_coder(terms, config, compute_row_scale(features), features.n_columns)
    n_candidates, candidates = _count_candidates(terms, n_rows), None
    if n_candidates < n_rows - 1:
        candidates = find_row_neighbors(features, n_candidates, config.recall, config.seed)[0]
    IterationContext("codes").progress(0, "sparse coding")
    codes = get_label_codes(features, labels)
    dictionary = all_gather(features.zip(codes), features)
    spans = features.get_row_ranges()
    solution, sums = spans.map_reduce(_encode_block, dictionary, candidates, coder, terms)
    objective, bound, n_iter, nnz = sums
    gap = max(1 - bound / objective, 0.0)
    method = "reweighted least squares" if terms.penalty == "trace" else "working sets"
    scope = "all rows" if candidates is None else f"{n_candidates:,} nearest rows"
    return RepresentationFit(
        embedding=features,
        coefficients=SparseCoefficients.from_csr(solution.get_field(0)),
        errors=solution.get_field(1),
        lam=coder.lam,
        rank=None if nnz else 0,
        objective=objective,
        convergence=Convergence(gap <= config.tol, int(n_iter), gap),
        method=f"{method} over {scope}",
    )


def _encode_block(
    span: range, dictionary: Dictionary, candidates: Array | None, coder: SparseCoder, terms: Terms
) -> tuple[tuple[sp.csr_array, Array], tuple[float, float, MaxAccumulator, int]]:
    """Encode the rows `span` of `dictionary` over its other rows.

    Returns (C, error norms) and (objective, lower bound, iterations, nonzero count).
    """
    atoms, classes = dictionary
    parts, encode = [], _get_row_encoder(terms)
    for tile in iter_tiles(len(span), TILE_ROWS):
        rows = np.arange(span.start, span.stop)[tile]
        if candidates is None:
            indices, excluded = None, find_forbidden_pairs(classes[rows], classes)
            excluded[np.arange(len(rows)), rows] = True
        else:
            indices = candidates[tile]
            excluded = find_forbidden_pairs(classes[rows], classes[indices]) | (indices < 0)
        parts.append(encode(atoms[rows], atoms, indices, excluded, coder))
    codes, errors, objectives, bounds, iterations = zip(*parts, strict=True)
    C = stack_blocks(codes)
    sums = sum(objectives), sum(bounds), MaxAccumulator(max(iterations)), C.nnz
    return (C, stack_blocks(errors)), sums


def encode_new_rows(
    X: Array, atoms: Array, terms: Terms, config: RepresentationConfig
) -> sp.csr_array:
    """Encode rows that were not fitted over rows that were.

    Parameters
    ----------
    X : ndarray of shape (n_rows, n_features)
        The features of the new rows.
    atoms : ndarray of shape (n_atoms, n_features)
        The features of fitted rows.
    terms : Terms
        The error norm, the constraints and the number of candidate atoms.
    config : RepresentationConfig
        Supplies `lam`, `tol` and `max_iter`.

    Returns
    -------
    csr_array of shape (n_rows, n_atoms)
    """
    scale = float(np.linalg.norm(atoms)) / np.sqrt(len(atoms))
    coder = _make_coder(terms, config, scale, atoms.shape[1])
    n_candidates, encode = _count_candidates(terms, len(atoms)), _get_row_encoder(terms)
    candidates, parts = None, []
    if n_candidates < len(atoms):
        candidates = find_exact_neighbors(X, atoms, n_candidates)[0]
    for tile in iter_tiles(len(X), TILE_ROWS):
        indices = None if candidates is None else candidates[tile]
        excluded = np.zeros((len(X[tile]), min(n_candidates, len(atoms))), bool)
        parts.append(encode(X[tile], atoms, indices, excluded, coder))
    return stack_blocks([part.coefficients for part in parts])
