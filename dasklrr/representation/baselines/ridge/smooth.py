"""SMR by preconditioned conjugate gradients on the null space of the constraints.

The Hessian is T -> (L + 0.01 I) T + lam T B B'. With a diagonal in place of L it is inverted row
by row. L's own diagonal gives the preconditioner. Zero gives a lower bound of the Hessian, which
turns the residual into a bound on the distance from the optimum.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import IterationContext, iter_tiles
from dasklrr.config import RepresentationConfig
from dasklrr.linalg.convergence import Convergence, estimate_progress
from dasklrr.linalg.svd import compute_svd_from_gram
from dasklrr.representation.baselines.ridge.row_problem import (
    RidgeProblem,
    make_free_index,
    solve_ridge_rows,
)
from dasklrr.types import Array

LAPLACIAN_SHIFT = 0.01


class GroupSpectrum(NamedTuple):
    """The eigenpairs of lam B B' within the constraints of one label group.

    `rows` indexes the group's rows and `free` masks its columns of T. `normal` has one column, the
    affine constraint's unit normal, or none.
    """

    rows: Array
    free: Array
    normal: Array
    values: Array
    vectors: Array

    @classmethod
    def from_problem(cls, ridge: RidgeProblem, codes: Array, code: int) -> GroupSpectrum:
        free = ridge.find_free_columns(code)
        B, ones = np.split(ridge.B[free], [ridge.n_features], axis=1)
        normal = ones / np.linalg.norm(ones, axis=0)
        B = B - normal @ (normal.T @ B)
        s, V = compute_svd_from_gram(B.T @ B)
        return cls(np.flatnonzero(codes == code), free, normal, ridge.lam * s**2, B @ (V / s))


def _apply_preconditioner(
    residual: Array, spectra: list[GroupSpectrum], diagonal: Array
) -> tuple[Array, float]:
    """Return the preconditioned `residual`, and a bound on the objective's suboptimality."""
    step, excess = np.zeros_like(residual), 0.0
    for rows, free, normal, values, vectors in spectra:
        for tile in iter_tiles(len(rows)):
            index, weights = make_free_index(rows[tile], free), diagonal[rows[tile], None]
            complement = residual[index]
            complement -= complement @ normal @ normal.T
            projection = complement @ vectors
            complement -= projection @ vectors.T
            step[index] = complement / weights + (projection / (weights + values)) @ vectors.T
            term = np.vdot(projection, projection / (LAPLACIAN_SHIFT + values))
            excess += np.vdot(complement, complement) / LAPLACIAN_SHIFT + term
    return step, excess / 2


def solve_smr(
    A: Array, codes: Array, ridge: RidgeProblem, L: sp.csr_array, config: RepresentationConfig
) -> tuple[Array, float, Convergence]:
    """Return T, its objective and the convergence status. All rows are in this process."""
    shifted_L = L + LAPLACIAN_SHIFT * sp.eye_array(len(A))
    diagonal, B = shifted_L.diagonal(), ridge.B[:, : ridge.n_features]
    context = IterationContext("solver")
    spectra = [GroupSpectrum.from_problem(ridge, codes, code) for code in np.unique(codes)]
    mean_problem = replace(ridge, lam=ridge.lam / diagonal.mean())
    T = solve_ridge_rows(A, None, codes, mean_problem.build_solver)
    E, LT = A[:, : ridge.n_features] - T @ B, shifted_L @ T
    objective = (np.vdot(T, LT) + ridge.lam * np.vdot(E, E)) / 2
    residual, direction, previous_product = E @ (ridge.lam * B.T) - LT, np.zeros_like(T), 1.0
    for n_iter in range(config.max_iter + 1):
        step, excess = _apply_preconditioner(residual, spectra, diagonal)
        gap = float(min(excess / objective, 1))
        if gap <= config.tol or n_iter == config.max_iter:
            break
        product = np.vdot(residual, step)
        direction, previous_product = step + product / previous_product * direction, product
        curvature = shifted_L @ direction + direction @ B @ (ridge.lam * B.T)
        step_size = product / np.vdot(direction, curvature)
        T += step_size * direction
        residual -= step_size * curvature
        objective -= step_size * product / 2
        context.progress(estimate_progress(gap, config.tol), f"iteration {n_iter + 1}")
    return T, float(objective), Convergence(gap <= config.tol, n_iter, gap, "relative gap")
