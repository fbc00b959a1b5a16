"""CASS: minimise |Diag(c) A|_* + lam |x - c A|^2 / 2 for each row x, over its atoms A.

This trace lasso is |c|_1 for orthonormal atoms and |c|_2 for identical ones. It is solved by
reweighted least squares (Grave, Obozinski and Bach 2011): with S = (A' Diag(c)^2 A)^(1/2), the
next c is a ridge regression with the weight a S^-1 a' on each atom a. Then W = Diag(c) A S^-1 and
the residual meet the equations of the dual problem, and scaling W to norm 1 gives a lower bound.
"""

import numpy as np
import scipy.sparse as sp

from dasklrr.linalg.svd import compute_svd_from_gram
from dasklrr.representation.baselines.sparse_coding.codes import SparseCoder
from dasklrr.representation.baselines.sparse_coding.working_set import SparseCodes
from dasklrr.types import Array

CERTIFY_EVERY = 5
# Singular values of Diag(c) A are clipped below at this fraction of the largest.
SMOOTHING = 1e-6


def encode_rows_by_trace_lasso(
    X: Array, atoms: Array, candidates: Array | None, excluded: Array, coder: SparseCoder
) -> SparseCodes:
    """Like `encode_rows`, with the trace lasso. An iteration over k atoms costs k^3."""
    C, errors = sp.lil_array((len(X), len(atoms))), np.zeros(len(X))
    objective, bound, n_iter = 0.0, 0.0, 0
    for i, x in enumerate(X.astype(np.float64)):
        allowed = ~excluded[i]
        columns = np.flatnonzero(allowed) if candidates is None else candidates[i, allowed]
        A = atoms[columns].astype(np.float64)
        c, row_objective, row_bound, row_iter = _solve_trace_lasso(A, x, coder)
        C[i, columns], errors[i] = c, np.linalg.norm(x - c @ A)
        objective, bound = objective + row_objective, bound + row_bound
        n_iter = max(n_iter, row_iter)
    return SparseCodes(sp.csr_array(C), errors, objective, bound, n_iter)


def _solve_trace_lasso(A: Array, x: Array, coder: SparseCoder) -> tuple[Array, float, float, int]:
    """Return c, its objective, a lower bound of the optimum, and the iterations taken."""
    lam, gram, k = coder.lam, A @ A.T, len(A)
    if not gram.any():
        objective = float(lam * (x @ x) / 2)
        return np.full(k, coder.affine / max(k, 1)), objective, objective, 0
    values, vectors = compute_svd_from_gram(gram)
    R, c = vectors * values, np.ones(k)  # R is A in as few columns as it needs
    targets = np.c_[lam * A @ x, np.ones(k)]
    for n_iter in range(1, coder.max_iter + 1):
        squares, V = np.linalg.eigh((R.T * c**2) @ R)
        s, P = np.sqrt(np.maximum(squares, SMOOTHING**2 * squares[-1] + 1e-100)), R @ V
        weights = (P * P / s).sum(axis=1)
        weights += 1e-12 * weights.max()  # for zero atoms
        c, affine_direction = np.linalg.solve(lam * gram + np.diag(weights), targets).T
        # The multiplier of the affine constraint:
        shift = coder.affine * (1 - c.sum()) / affine_direction.sum()
        c = c + shift * affine_direction
        if n_iter % CERTIFY_EVERY == 0 or n_iter == coder.max_iter:
            e = x - c @ A
            misfit = lam * (e @ e) / 2
            objective = np.linalg.norm(c[:, None] * R, "nuc") + misfit
            t = 1 / max(float(np.linalg.norm(c[:, None] * P / s, 2)), 1)
            bound = t * (lam * (e @ x) + shift) - t * t * misfit
            if bound >= (1 - coder.tol) * objective:
                break
    return c, float(objective), float(bound), n_iter
