"""Ridge regression of each row on B, under the label and affine constraints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.representation.terms import find_forbidden_pairs
from dasklrr.types import Array


class GroupSolver(NamedTuple):
    """A label group's mask of free columns of T, their rows of B, and the map a - v B -> t - v."""

    free: Array
    B: Array
    matrix: Array


@dataclass(frozen=True)
class RidgeProblem:
    """The row problem: minimise |t - v|^2 + lam |a - t B|^2 under the constraints.

    `classes` holds the label group of each row of B. With `affine`, the last column of B is that of
    the sum-to-one constraint, and is reconstructed exactly.
    """

    B: Array
    classes: Array
    lam: float
    affine: bool

    @property
    def n_features(self) -> int:
        """The number of columns of B, excluding the affine constraint's."""
        return self.B.shape[1] - self.affine

    def find_free_columns(self, code: int) -> Array:
        """Return the mask of the columns of T that may be nonzero in class `code` (-1: all)."""
        return ~find_forbidden_pairs(np.array([code]), self.classes)[0]

    def build_solver(self, code: int) -> GroupSolver:
        """Solve the normal equations for the rows of class `code`."""
        free = self.find_free_columns(code)
        B = self.B[free]
        regularization = np.r_[np.full(self.n_features, 1 / self.lam), [0.0] * self.affine]
        return GroupSolver(free, B, np.linalg.solve(B.T @ B + np.diag(regularization), B.T))

    def estimate_solver_bytes(self) -> int:
        """Return the memory of the solvers of all label groups together."""
        n_free = sum(self.find_free_columns(code).sum() for code in np.unique(self.classes))
        return 16 * self.B.shape[1] * n_free

    def compute_errors(self, A: Array, T: Array) -> Array:
        """Return the norm of each row of A - T B."""
        return np.sqrt(compute_squared_norms((A - T @ self.B)[:, : self.n_features]))


def make_free_index(rows: Array, free: Array) -> Array | tuple[Array, ...]:
    """Return the index of the `free` columns of `rows`. Indexing whole rows is much faster."""
    return rows if free.all() else np.ix_(rows, free)


def solve_ridge_rows(
    A: Array, V: Array | None, codes: Array, get_solver: Callable[[int], GroupSolver]
) -> Array:
    """Solve the row problem for each row of `A` and of `V`, which is zero if None."""
    T = None
    for code in np.unique(codes):
        free, B, matrix = get_solver(code)
        T = np.zeros((len(A), len(free))) if T is None else T
        rows, index = codes == code, make_free_index(codes == code, free)
        T[index] = A[rows] @ matrix if V is None else V[index] + (A[rows] - V[index] @ B) @ matrix
    assert T is not None
    return T
