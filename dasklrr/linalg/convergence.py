"""Convergence reporting for iterative solvers."""

import math
import warnings
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Convergence:
    """The termination status of an iterative solver.

    Attributes
    ----------
    converged : bool
        Whether `gap` reached the tolerance.
    n_iter : int
        The number of iterations.
    gap : float
        The final value of the stopping criterion.
    measure : str
        The name of the stopping criterion.
    history : list of [iteration, value]
        A cheaper measure of progress, for plotting.
    """

    converged: bool
    n_iter: int
    gap: float
    measure: str = "relative duality gap"
    history: list[list[float]] = field(default_factory=list)

    def warn_if_unconverged(self, solver: str) -> None:
        """Issue a `ConvergenceWarning` that names `solver`, unless it converged."""
        if not self.converged:
            from sklearn.exceptions import ConvergenceWarning

            warnings.warn(
                f"{solver} stopped after {self.n_iter} iterations with a {self.measure} of "
                f"{self.gap:.2g}",
                ConvergenceWarning,
                stacklevel=2,
            )


def estimate_progress(value: float, target: float) -> float:
    """Return the log-scale fraction of the way from 1 to `target` of the relative error `value`."""
    return math.log(max(value, target)) / math.log(target)
