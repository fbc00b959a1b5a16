"""Random test samples, and tests that reject a sample that is not random."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dasklrr.errors import InputError
from dasklrr.types import Array

# A test rejects a random sample with at most this probability, and only for a gap over MIN_GAP.
FALSE_POSITIVE_RATE, MIN_GAP = 1e-6, 0.1
# The p-value of the overlap with the training rows below which no threshold is certified.
OVERLAP_P_VALUE = 0.01
ADVICE = "label the rows of suggest --audit, or in Python of suggest(count, audit=True)"


def sample_audit_rows(n_rows: int, answered: Array, count: int, seed: int) -> Array:
    """Return `count` random indices outside the sorted `answered`; any prefix is random too.

    The draw depends on `answered`, so each round has its own. A larger `count` extends a smaller.
    """
    rng = np.random.default_rng([seed, len(answered), int(answered.sum()), 1])
    n_unlabelled = n_rows - len(answered)
    indices = _sample_permutation_prefix(n_unlabelled, min(count, n_unlabelled), rng)
    return indices + np.searchsorted(answered - np.arange(len(answered)), indices, side="right")


def _sample_permutation_prefix(n: int, count: int, rng: np.random.Generator) -> Array:
    """Take the first steps of a Fisher-Yates shuffle of `range(n)`, in memory for `count`."""
    moved: dict[int, int] = {}
    indices = []
    for step, other in enumerate(rng.integers(np.arange(count), n).tolist()):
        indices.append(moved.get(other, other))
        moved[other] = moved.get(step, step)
    return np.array(indices, np.int64)


def explain_stale_audit(n_fitted: int, n_others: int, n_answered: int, n_rows: int) -> str | None:
    """Return a message if the test rows overlap the training rows more than a random draw would.

    The overlap may then be an earlier model's errors, which leaves only easy test rows. An overlap
    is expected if the test labels cover nearly all rows, or most rows and all training rows.
    """
    covered, count = n_others / (n_rows - n_answered), n_fitted + n_others
    if not n_fitted or covered >= 0.9 or (covered > 0.5 and n_fitted == n_answered):
        return None
    from scipy.stats import hypergeom  # slow to import, and seldom needed

    if hypergeom.sf(n_fitted - 1, n_rows, n_answered, count) >= OVERLAP_P_VALUE:
        return None
    return (
        f"{n_fitted:,} of the {count:,} rows to check were used in the fit, where chance explains "
        f"about {count * n_answered / n_rows:,.0f}, so the rest are no fair sample and their "
        f"accuracy may be too high; this model needs a new audit: {ADVICE}"
    )


def check_fraction(
    fraction: float, reference: float, count: int, predicate: str, n_tests: int = 1
) -> None:
    """Raise `InputError` if `fraction` of `count` rows differs significantly from `reference`.

    The bound is Hoeffding's. By the Dvoretzky-Kiefer-Wolfowitz inequality it also holds for the
    largest gap between two distribution functions. `predicate` completes the message.
    """
    limit = math.sqrt(math.log(2 * n_tests / FALSE_POSITIVE_RATE) / (2 * count))
    if abs(fraction - reference) > max(limit, MIN_GAP):
        raise InputError(
            f"the rows to check are not a random sample: {fraction:.0%} of them {predicate}, "
            f"against {reference:.0%} of all unlabelled rows; {ADVICE}"
        )


def check_confidence(confidence: Array, reference: Array) -> None:
    """Raise `InputError` if the distributions of `confidence` and `reference` differ."""
    levels = np.unique(np.r_[confidence, reference])
    samples = confidence, reference
    observed, expected = (np.searchsorted(np.sort(v), levels) / len(v) for v in samples)
    worst = np.abs(observed - expected).argmax()
    predicate = f"have a confidence under {levels[worst]:.3g}"
    check_fraction(observed[worst], expected[worst], len(confidence), predicate)


def check_classes(predicted: Array, reference: Array, classes: Sequence[Any]) -> None:
    """Raise `InputError` if a class frequency differs between `predicted` and `reference`."""
    samples = predicted, reference
    observed, expected = (np.bincount(v[v >= 0], minlength=len(classes)) / len(v) for v in samples)
    worst = int(np.abs(observed - expected).argmax())
    predicate = f"were labelled {classes[worst]!r}"
    check_fraction(observed[worst], expected[worst], len(predicted), predicate, len(classes))
