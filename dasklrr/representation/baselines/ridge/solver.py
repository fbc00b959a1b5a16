"""The entry point for LSR, SMR and CIL2."""

from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks, broadcast_value, require_memory
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.representation.baselines.ridge.correntropy import solve_cil2
from dasklrr.representation.baselines.ridge.row_problem import RidgeProblem, solve_ridge_rows
from dasklrr.representation.baselines.ridge.smooth import solve_smr
from dasklrr.representation.lrr.splitting.initialization import DEFAULT_RANK
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.span import RANK_TOL, GroupBasis, augment_features, build_factored_fit
from dasklrr.representation.terms import Terms, build_laplacian, compute_row_scale, get_label_codes
from dasklrr.types import Array


def _solve_lsr_block(
    A: Array, codes: Array, ridge: RidgeProblem
) -> tuple[tuple[Array, Array], Array]:
    """Return (T, error norms) and [|T|_F^2, |E|_F^2]."""
    T = solve_ridge_rows(A, None, codes, ridge.build_solver)
    errors = ridge.compute_errors(A, T)
    return (T.astype(A.dtype), errors), np.array([np.vdot(T, T), errors @ errors])


def solve_ridge(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Solve LSR in closed form, CIL2 from there, or SMR in this process.

    By default, lam is such that LSR's filter s^2 / (s^2 + 1 / lam) is 1/2 at singular value number
    `config.rank`. CIL2's width is 2 `config.bandwidth` times the RMS entry of LSR's error.
    """
    scale, codes = compute_row_scale(features), get_label_codes(features, labels)
    dtype = np.float32 if config.tol >= 1e-4 else np.float64
    A = features.map(augment_features, scale, terms.affine, dtype).persist()
    basis = GroupBasis.from_rows(A, codes, labels, n_copies=8 if terms.penalty else 1)
    if config.lam:
        lam = config.lam * scale**2
    else:
        s = np.linalg.svd(basis.B[:, : features.n_columns], compute_uv=False)
        lam = float(s[s > 1e-4 * s[0]][: config.rank or DEFAULT_RANK][-1] ** -2)
    ridge = RidgeProblem(basis.B, basis.classes, lam, terms.affine)
    if terms.penalty:
        n_bytes = 64 * len(A) * len(basis.B) + ridge.estimate_solver_bytes()
        require_memory(n_bytes, "smr", "use fewer labels or directions, or lsr")
        all_rows = A.gather().astype(np.float64)
        L = build_laplacian(features, terms, config)
        T, objective, convergence = solve_smr(all_rows, codes.gather(), ridge, L, config)
        slices = (slice(span.start, span.stop) for span in A.spans)
        errors, method = ridge.compute_errors(all_rows, T), "conjugate gradients"
        solution = A.with_blocks([(T[rows].astype(dtype), errors[rows]) for rows in slices])
    else:
        solution, sums = A.map_reduce(_solve_lsr_block, codes, broadcast_value(ridge))
        penalty, squared_error = sums
        objective = float(penalty + lam * squared_error) / 2
        convergence, method = None, "closed form"
        if terms.error == "correntropy":
            rms_error = max((squared_error / len(A) / ridge.n_features) ** 0.5, RANK_TOL)
            width, method = 2 * config.bandwidth * rms_error, "half-quadratic steps"
            solution, objective, convergence = solve_cil2(A, codes, ridge, width, config)
    return replace(
        build_factored_fit(features, solution.get_field(0), basis.U, terms.affine),
        errors=solution.get_field(1).map(np.multiply, scale),
        lam=lam / scale**2,
        objective=objective,
        convergence=convergence,
        method=method,
    )
