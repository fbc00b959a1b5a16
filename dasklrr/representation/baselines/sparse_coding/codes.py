"""The sparse code of one row x: minimise |c|_1 + lam error(x - c A), in float64.

A holds k atoms of d features. Both solvers return c and the multipliers y of x = c A + e.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs
from scipy.optimize import nnls

from dasklrr.types import Array


@dataclass(frozen=True)
class SparseCoder:
    """The problem for one row, and the stopping rule of the solvers that iterate on it.

    `error` is "squared" (|e|^2 / 2) or "entries" (|e|_1). `tol` is a relative duality gap.
    """

    lam: float
    error: str
    nonnegative: bool
    affine: bool
    tol: float
    max_iter: int

    def __call__(self, A: Array, x: Array) -> tuple[Array, Array]:
        """Return c and y. The sum-to-one constraint is an extra feature with a large weight."""
        solve = _solve_lasso if self.error == "squared" else _solve_lad
        if not len(A):
            return np.empty(0), self.lam * (x if self.error == "squared" else np.sign(x))
        if not self.affine:
            return solve(A, x, self.lam, self.nonnegative)
        if self.error == "squared":  # leaves the sum about 1e-6 from 1
            weight = np.sqrt(1e6 / self.lam + 1e4 * ((A - x) ** 2).sum(axis=1).min())
        else:  # above the constraint's multiplier, so the penalty is exact
            weight = 2 * (1 / self.lam + np.abs(A - x).sum(axis=1).max())
        augmented = np.c_[A - x, np.full(len(A), weight)]
        c, y = solve(augmented, np.r_[0 * x, weight], self.lam, self.nonnegative)
        return c / c.sum(), y[:-1]

    def compute_objective(self, c: Array, e: Array) -> float:
        error = e @ e / 2 if self.error == "squared" else np.abs(e).sum()
        return float(np.abs(c).sum() + self.lam * error)

    def compute_lower_bound(self, x: Array, y: Array, min_score: float, max_score: float) -> float:
        """Return a lower bound of the optimum over all atoms, from the range of their <a, y>.

        That is <y, x> + shift - error*(y), once y is scaled so that no atom's <a, y> + shift
        exceeds 1 in magnitude (if nonnegative, in value). The shift is the multiplier of the
        sum-to-one constraint.
        """
        if self.affine:
            excess = 1 if self.nonnegative else (max_score - min_score) / 2
        else:
            excess = max_score if self.nonnegative else max(max_score, -min_score)
        t = 1 / max(excess, 1)
        conjugate = t * t * (y @ y) / (2 * self.lam) if self.error == "squared" else 0
        return float(t * (x @ y) - conjugate + (1 - t * max_score if self.affine else 0))


def _compute_cholesky(gram: Array) -> Array:
    """Return the upper factor of `gram`, after adding jitter in place for dependent atoms."""
    gram.flat[:: len(gram) + 1] += 1e-14 * gram.trace() + 1e-300
    return dpotrf(gram)[0]


def _solve_lasso(A: Array, x: Array, lam: float, nonnegative: bool) -> tuple[Array, Array]:
    """Solve exactly, as one non-negative least-squares problem.

    The residual is the point nearest x with |A r| <= 1 / lam: least-distance programming
    (Lawson and Hanson 1974, chapter 23), which needs only a factor of A A'.
    """
    k, scale = len(A), x @ x or 1.0
    R, b, cost = _compute_cholesky(A @ A.T / scale), A @ x / scale, 1 / (lam * scale)
    system = np.empty((k + 1, k if nonnegative else 2 * k))
    system[:k, :k], system[k, :k] = R, b - cost
    if not nonnegative:
        system[:k, k:], system[k, k:] = -R, -b - cost
    target = np.zeros(k + 1)
    target[k] = 1
    u = nnls(system, target, maxiter=100 * k)[0]
    c = (u if nonnegative else u[:k] - u[k:]) / (1 - system[k] @ u)
    return c, lam * (x - c @ A)


def _solve_lad(A: Array, x: Array, lam: float, nonnegative: bool) -> tuple[Array, Array]:
    """Solve the least absolute deviations (LAD) problem through its dual linear program.

    That is max <x, y> over |y| <= lam and |A y| <= 1 entrywise. It is solved by Mehrotra's
    predictor-corrector interior-point method on z = (y, A y), as in Portnoy and Koenker (1997).
    `slack` and `dual` have the upper bounds in row 0 and the lower bounds in row 1.
    """
    k, d = A.shape
    slack = np.ones((2, d + k))
    slack[:, :d] = lam
    if nonnegative:  # a bound that A y cannot reach
        slack[1, d:] += lam * np.abs(A).sum(axis=1)
    signs, scale = np.array([[-1.0], [1.0]]), lam * np.abs(x).sum()
    dual = scale / (d + k) / slack
    c = dual[0, d:] - dual[1, d:]  # invariant: dual[0] - dual[1] = (x - c A, c)
    dual[:, :d] += np.maximum(-signs * (x - c @ A), 0)
    for _ in range(60):
        gap = np.vdot(slack, dual)
        if gap <= 1e-7 * scale:
            break
        theta = 1 / (dual / slack).sum(axis=0)
        scaled = A * np.sqrt(theta[:d])
        factor = _compute_cholesky(scaled @ scaled.T + np.diag(theta[d:]))
        rhs = -dual
        for corrector in (False, True):
            g = theta * (rhs[1] - rhs[0])
            dc = dpotrs(factor, A @ g[:d] - g[d:])[0]
            dy = g[:d] - theta[:d] * (dc @ A)
            dslack = signs * np.r_[dy, A @ dy]
            ddual = rhs - dual * dslack / slack
            a, b = _find_max_step(slack, dslack), _find_max_step(dual, ddual)  # step sizes
            if not corrector:
                gap_ratio = np.vdot(slack + a * dslack, dual + b * ddual) / gap
                rhs = (gap_ratio**3 * gap / slack.size - dslack * ddual) / slack - dual
        slack, dual, c = slack + a * dslack, dual + b * ddual, c + b * dc
    unused = np.abs(c) < 1e-2 * slack[:, d:].min(axis=0)
    return np.where(unused | (nonnegative & (c < 0)), 0, c), lam - slack[0, :d]


def _find_max_step(values: Array, change: Array) -> float:
    """Return the step along `change`, at most 1, that keeps `values` strictly positive."""
    return 1 / max(-(change / values).min() / 0.999, 1)
