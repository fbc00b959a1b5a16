"""The problem in T: minimise |T|_* + beta penalty(T) + lam error(A - T B)."""

from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, broadcast_value, make_even_bounds
from dasklrr.blocks.fusion import Broadcast
from dasklrr.config import RepresentationConfig
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.representation.coefficients import SparseCoefficients
from dasklrr.representation.lrr.splitting.initialization import fit_initial_filter
from dasklrr.representation.lrr.splitting.reduction import Rotation
from dasklrr.representation.result import RepresentationFit
from dasklrr.representation.span import GroupBasis, augment_features, build_factored_fit
from dasklrr.representation.terms import (
    Terms,
    build_laplacian,
    compute_row_scale,
    find_forbidden_pairs,
    get_label_codes,
    shrink_error,
)
from dasklrr.types import Array

# The maximum rows per block where T is the n x n matrix C itself.
DENSE_BLOCK_ROWS = 2048

#: A block of A and its rows' class codes.
type DataBlock = tuple[Array, Array]
#: A block of a solver's state. It is a plain tuple because checkpoints restore it as one.
type State = tuple[Array, Array, Array, Array]
#: Blocks of a feasible T and of the error norms.
type Solution = RowBlocks[tuple[Array, Array]]


class Subdifferential(NamedTuple):
    """The interval of subgradients, at zero, of the penalty and constraints on each entry of T."""

    low: Array | float
    high: Array | float

    def scale_by(self, step: Array | float) -> Subdifferential:
        return Subdifferential(self.low * step, self.high * step)

    def apply_prox(self, V: Array) -> Array:
        """Return the proximal point of `V`: soft thresholding by this interval."""
        inside = np.clip(V, self.low, self.high)
        return np.subtract(V, inside, out=inside)


@dataclass(frozen=True)
class Problem:
    """The data that all blocks share.

    `classes` holds the label group of each row of B, and L is the matrix of the penalty tr T'LT.
    """

    B: Array
    classes: Array
    terms: Terms
    lam: float
    L: sp.csr_array | None

    @property
    def n_features(self) -> int:
        """The number of columns of A, excluding the affine constraint's, which has no error."""
        return self.B.shape[1] - self.terms.affine

    @property
    def error_weight(self) -> float:
        """The weight of |A - T B - E|^2 against |T|^2 at which steps on E and on T balance."""
        return self.lam * (self.n_features**0.5 / 2 if self.terms.error == "entries" else 1)

    def compute_entry_weights(self, A: Array) -> Array | float:
        """Return the weight of each |T_ij| in the objective, for a block of rows `A`."""
        if self.terms.penalty != "local":
            return self.terms.beta * self.terms.entrywise
        B = self.B.astype(A.dtype, copy=False)
        squares = compute_squared_norms(A)[:, None] + compute_squared_norms(B) - 2 * A @ B.T
        return self.terms.beta * np.sqrt(np.maximum(squares, 0))

    def compute_subdifferential(self, A: Array, codes: Array) -> Subdifferential:
        """Return the subdifferential at zero for a block of rows `A` with the class `codes`."""
        high = self.compute_entry_weights(A)
        if (codes >= 0).any():
            high = np.where(find_forbidden_pairs(codes, self.classes), np.inf, high).astype(A.dtype)
        return Subdifferential(-np.inf if self.terms.nonnegative else -high, high)

    def compute_gradient(self, T: Array) -> Array:
        """Return the gradient of beta tr T'LT; `T` holds all rows."""
        return 2 * self.terms.beta * (self.L @ T)

    def shrink_error(self, V: Array, step: float) -> Array:
        """Return the proximal point of `V` for the error term; the affine column is zero."""
        E, d = np.zeros_like(V), self.n_features
        E[:, :d] = shrink_error(V[:, :d], step * self.lam, self.terms.error)
        return E


@dataclass(frozen=True)
class SolverInput:
    """A problem and its `data`, with what is needed to convert its solution to a fit."""

    problem: Problem
    broadcast_problem: Broadcast[Problem]
    data: RowBlocks[DataBlock]
    features: RowBlocks[Array]
    scale: float
    U: RowBlocks[Array] | None

    def build_fit(
        self, solution: Solution, objective: float, rank: int, convergence: Convergence, method: str
    ) -> RepresentationFit:
        """Return the fit for `solution`, in the units of the features."""
        solution = solution.rechunk(self.features.bounds).persist()
        T = solution.get_field(0)
        if self.U is None:
            coefficients = SparseCoefficients.from_csr(T.map(sp.csr_array))
            fit = RepresentationFit(self.features, coefficients=coefficients, rank=rank)
        else:
            fit = build_factored_fit(self.features, T, self.U, self.problem.terms.affine, rank)
        return replace(
            fit,
            errors=solution.get_field(1).map(np.multiply, self.scale),
            lam=self.problem.lam / self.scale,
            objective=objective,
            convergence=convergence,
            method=method,
        )


def prepare_input(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> SolverInput:
    """Scale the rows to a mean squared norm of 1, and reduce C to T if `terms` allow."""
    scale, codes = compute_row_scale(features), get_label_codes(features, labels)
    dtype = np.float32 if config.tol >= 1e-4 and config.solver == "auto" else np.float64
    A = features.map(augment_features, scale, terms.affine, dtype).persist()
    lam = _resolve_lam(features, config, terms, scale)
    bounds, L = A.bounds, None
    if terms.entrywise:
        U, B, classes = None, A.gather(), codes.gather()
        bounds = make_even_bounds(len(A), ceil(len(A) / ceil(len(A) / DENSE_BLOCK_ROWS)))
    else:
        basis = GroupBasis.from_rows(A, codes, labels, n_copies=6)
        U, B, classes = basis.U, basis.B.astype(dtype), basis.classes
    if terms.penalty in ("smooth", "manifold"):
        build_matrix = build_laplacian if terms.penalty == "smooth" else _build_manifold_penalty
        bounds, L = [0, len(A)], build_matrix(features, terms, config).astype(dtype)
    if terms.penalty == "local":
        terms = replace(terms, beta=terms.beta * scale)
    data = A.zip(codes).rechunk(bounds).persist()
    problem = Problem(B, classes, terms, lam, L)
    return SolverInput(problem, broadcast_value(problem), data, features, scale, U)


def _build_manifold_penalty(
    features: RowBlocks[Array], terms: Terms, config: RepresentationConfig
) -> sp.csr_array:
    """Return (I - W)'(I - W), where W has each row's sparse affine code over its neighbours."""
    from dasklrr.representation.baselines.sparse_coding.solver import solve_codes

    code_terms = Terms("squared", affine=True, neighbors=terms.neighbors)
    code_config = RepresentationConfig(recall=config.recall, seed=config.seed)
    W = solve_codes(features, None, code_config, code_terms).coefficients
    assert isinstance(W, SparseCoefficients)
    difference = sp.eye_array(len(features)) - W.to_csr().gather()
    return sp.csr_array(difference.T @ difference)


def _resolve_lam(
    features: RowBlocks[Array], config: RepresentationConfig, terms: Terms, scale: float
) -> float:
    """Return lam for the rows divided by `scale`.

    With an entrywise penalty the default is 1: above that, each row's optimum is to represent
    itself. Otherwise it is LRR's lam for `config.rank`. The l1 error divides it by
    sqrt(n_features), the norm of a row of signs.
    """
    if config.lam:
        return config.lam * scale
    lam = 1.0
    if not terms.entrywise:
        rotation = Rotation.fit(features, terms.affine)
        lam = fit_initial_filter(features, rotation, config, np.float32)[1]
        lam *= scale / rotation.scale
    return lam / features.n_columns**0.5 if terms.error == "entries" else lam
