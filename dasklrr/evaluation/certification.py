"""Exact confidence bounds on accuracy, and certified confidence thresholds.

With 95% confidence, at least `precision` of the unlabelled rows at or above the threshold are
correct. The method is Learn then Test (Angelopoulos et al. 2021). Each percentile of the confidence
is a candidate threshold, with an exact binomial test of the null hypothesis that its precision is
too low. Rows of equal confidence are accepted or rejected together.

Multi-start fixed-sequence testing controls the family-wise error rate. The candidates are tested in
decreasing order, and a few starts divide `ALPHA` among them. A rejection passes its level to the
next test; any other outcome loses it. Before the first false rejection, each start's level reaches
only one true null, so precision need not be monotone in confidence. Neither the candidates nor the
starts depend on the true labels.
"""

import math
from numbers import Real

import numpy as np
from scipy.special import bdtr, betaincinv

from dasklrr.errors import InputError
from dasklrr.types import Array

ALPHA = 0.05
N_CANDIDATES = 100
# The starts, as expected error counts at exactly the requested precision. Below the default, one or
# two errors end the sequence. The strict start is for weak models.
DEFAULT_START, STRICT_START, STRICT_FRACTION = 11, 6, 0.1


def validate_precision(precision: float) -> None:
    if not isinstance(precision, Real) or not 0 < precision < 1:
        raise InputError(f"precision must be above 0 and below 1, such as 0.95, not {precision!r}")


def is_accepted(confidence: Array, threshold: float | None) -> Array:
    """Compare `confidence` with `threshold` in float32, the dtype of the output tables."""
    return confidence.astype(np.float32) >= np.float32(np.inf if threshold is None else threshold)


def compute_exact_interval(n_correct: int, count: int) -> tuple[float, float]:
    """Return the two-sided 95% Clopper-Pearson interval of `n_correct / count`."""
    low = betaincinv(n_correct, count - n_correct + 1, ALPHA / 2) if n_correct else 0
    high = betaincinv(n_correct + 1, count - n_correct, 1 - ALPHA / 2) if n_correct < count else 1
    return float(low), float(high)


def certify_threshold(
    confidence: Array, correct: Array, reference: Array, precision: float
) -> float | None:
    """Return the lowest certified threshold, or None.

    `confidence` and `correct` describe the test rows. `reference` is the confidence of a sample of
    all unlabelled rows.
    """
    ranked = np.sort(reference)
    candidates = np.unique(ranked[np.arange(N_CANDIDATES) * len(ranked) // N_CANDIDATES])[::-1]
    candidates = candidates[candidates > 0]  # an unreached row has no class to accept
    if not len(candidates):
        return None

    def count_accepted(values: Array) -> Array:
        return len(values) - np.searchsorted(np.sort(values), candidates)

    n_errors = count_accepted(confidence[~correct])
    p_values = bdtr(n_errors, count_accepted(confidence), 1 - precision)
    expected = count_accepted(reference) / len(reference) * len(correct)
    fractions = _allocate_alpha(expected, precision)
    threshold, level = None, 0.0
    for candidate, p_value, fraction in zip(candidates, p_values, fractions, strict=True):
        level += ALPHA * fraction
        if p_value < level:
            threshold = float(str(candidate))  # the digits that a CSV table shows
        else:
            level = 0.0
    return threshold


def _allocate_alpha(expected: Array, precision: float) -> Array:
    """Return each candidate's fraction of `ALPHA`, given its `expected` accepted test rows."""
    error_rate, min_rows = 1 - precision, 1.25 * _compute_min_rows(precision)
    sizes = [max(min(DEFAULT_START / error_rate, expected[-1] / 2), min_rows)]
    while 3 * sizes[-1] <= expected[-1]:
        sizes.append(3 * sizes[-1])
    starts = np.searchsorted(expected, [min(STRICT_START / error_rate, sizes[0]), *sizes])
    fractions = [STRICT_FRACTION, *[(1 - STRICT_FRACTION) / len(sizes)] * len(sizes)]
    return np.bincount(np.minimum(starts, len(expected) - 1), fractions, len(expected))


def _compute_min_rows(precision: float) -> int:
    """Return the smallest error-free sample that certifies `precision`."""
    return math.ceil(math.log(ALPHA) / math.log(precision))


def explain_certification_failure(
    confidence: Array, correct: Array, precision: float, n_skipped: int = 0
) -> str:
    """Return why no threshold passed, and the remedy. `correct` is false for skipped rows."""
    target, extend = f"{100 * precision:g}%", "extend the audit with a larger count"
    top_half = correct[confidence >= np.median(confidence)]
    summary = f"{top_half.sum():,} of the {len(top_half):,} most confident rows checked are right"
    if len(correct) < (min_rows := _compute_min_rows(precision)):
        reason = (
            f"{correct.sum():,} of {len(correct):,} are right, too few rows to be sure of "
            f"{target}, which takes at least {min_rows:,} rows with no mistake; {extend}"
        )
    elif n_skipped:
        reason = (
            f"{summary}, which does not show {target}; the {n_skipped:,} skipped rows count as "
            "wrong, so label them first"
        )
    elif top_half.mean() > precision:
        reason = f"{summary}, too few rows to be sure of {target}; {extend}, or lower the precision"
    else:
        is_significant = compute_exact_interval(int(top_half.sum()), len(top_half))[1] < precision
        reason = (
            f"only {summary}, so the model is {'' if is_significant else 'probably '}not good "
            f"enough for {target}; label more rows and draw a new audit, or lower the precision"
        )
    return f"{reason} (each further look at this model weakens the 95% confidence)"
