"""A working-set method: solve each row over a few atoms, then add the KKT violators."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.representation.baselines.sparse_coding.codes import SparseCoder
from dasklrr.types import Array

INITIAL_ATOMS = 48
MIN_NEW_ATOMS = 24
# Inactive atoms are dropped only in the first iterations, so that a working set cannot cycle.
PRUNING_ITERATIONS = 8


class SparseCodes(NamedTuple):
    """The codes and error norms of some rows, their total objective, and its lower bound."""

    coefficients: sp.csr_array
    errors: Array
    objective: float
    bound: float
    n_iter: int


def _compute_scores(Y: Array, atoms: Array, candidates: Array | None) -> Array:
    """Return <a, y> for each row's y and each of its candidate atoms."""
    Y = Y.astype(atoms.dtype)
    if candidates is None:
        return Y @ atoms.T
    if 32 * candidates.shape[1] > len(atoms):  # one product is faster than many gathers
        return np.take_along_axis(Y @ atoms.T, candidates, axis=1)
    return np.array([atoms[indices] @ y for indices, y in zip(candidates, Y, strict=True)])


def _select_largest(values: Array, k: int, threshold: float) -> Array:
    """Return the indices of the `k` largest `values` above `threshold`, or of fewer."""
    above = np.flatnonzero(values > threshold)
    return above if len(above) <= k else above[np.argpartition(values[above], -k)[-k:]]


def _update_working_set(
    scores: Array, working_set: Array, c: Array, coder: SparseCoder, prune: bool
) -> Array | None:
    """Return the next working set, or None if no other atom would lower the objective."""
    if coder.affine and len(working_set):
        scores = scores + (1 - scores[working_set].max())
    correlations = scores.copy() if coder.nonnegative else np.abs(scores)
    kept = working_set[(c != 0) | (correlations[working_set] > 0.97)] if prune else working_set
    correlations[working_set] = 0
    if not len(working_set):
        new = _select_largest(correlations, INITIAL_ATOMS, -np.inf)
    else:
        new = _select_largest(correlations, max(MIN_NEW_ATOMS, int(np.count_nonzero(c)) // 2), 1)
    return np.r_[kept, new] if len(new) else None


def encode_rows(
    X: Array, atoms: Array, candidates: Array | None, excluded: Array, coder: SparseCoder
) -> SparseCodes:
    """Encode each row of `X` over `atoms`, to a relative duality gap of `coder.tol`.

    Row i may use the atoms `candidates[i]` (all, if None), except where `excluded[i]` is set. A
    row with no usable atom has the code 0. An iteration costs one product of the unconverged rows
    with their candidates.
    """
    X = X.astype(np.float64)
    Y, errors = X.copy(), np.linalg.norm(X, axis=1)
    working_sets, codes = [np.empty(0, np.intp)] * len(X), [np.empty(0)] * len(X)
    columns = working_sets.copy()
    objectives = np.array([coder.compute_objective(np.empty(0), x) for x in X])
    bounds = np.where(excluded.all(axis=1), objectives, 0)
    active, n_iter = np.flatnonzero(~excluded.all(axis=1)), 0
    while len(active):
        active_candidates = None if candidates is None else candidates[active]
        scores = _compute_scores(Y[active], atoms, active_candidates)
        scores[excluded[active]] = np.nan  # fails every comparison
        lows = np.fmin.reduce(scores, axis=1).tolist()
        highs = np.fmax.reduce(scores, axis=1).tolist()
        updated, prune = [], n_iter < PRUNING_ITERATIONS
        for i, row_scores, low, high in zip(active, scores, lows, highs, strict=True):
            if n_iter:
                bounds[i] = coder.compute_lower_bound(X[i], Y[i], low, high)
                if bounds[i] >= (1 - coder.tol) * objectives[i] or n_iter >= coder.max_iter:
                    continue
            indices = _update_working_set(row_scores, working_sets[i], codes[i], coder, prune)
            if indices is None:
                continue
            working_sets[i] = indices
            columns[i] = indices if candidates is None else candidates[i, indices]
            A = atoms[columns[i]].astype(np.float64)
            codes[i], Y[i] = coder(A, X[i])
            e = X[i] - codes[i] @ A
            objectives[i], errors[i] = coder.compute_objective(codes[i], e), np.sqrt(e @ e)
            updated.append(i)
        active, n_iter = np.array(updated, int), n_iter + bool(updated)
    indptr = np.cumsum([0, *map(len, codes)])
    C = sp.csr_array((np.concatenate(codes), np.concatenate(columns), indptr), (len(X), len(atoms)))
    C.eliminate_zeros()
    return SparseCodes(C, errors, float(objectives.sum()), float(bounds.sum()), n_iter)
