"""Evaluation of a labelling against the true labels of a random test sample."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.evaluation.certification import (
    certify_threshold,
    compute_exact_interval,
    explain_certification_failure,
    is_accepted,
    validate_precision,
)
from dasklrr.evaluation.sampling import (
    ADVICE,
    check_classes,
    check_confidence,
    check_fraction,
    explain_stale_audit,
    sample_audit_rows,
)
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.classes import NONE_OF_THESE, normalize_class_name
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.types import Array

# The number of unlabelled rows sampled for the candidate thresholds and the bias tests.
REFERENCE_SAMPLE_SIZE = 100_000
MAX_PAIRS = 10


@dataclass(frozen=True)
class Evaluation:
    """Test-set metrics of a labelling, for the rows that had no annotation in the fit.

    Attributes
    ----------
    accuracy : float
        The accuracy on the test sample.
    interval : (float, float)
        Its 95% Clopper-Pearson interval.
    precision : float
        The requested precision.
    threshold : float or None
        With 95% confidence, at least `precision` of the rows at or above this confidence are
        correct. None if no threshold can be certified.
    coverage : float
        The fraction of the unlabelled rows that `threshold` accepts.
    reason : str or None
        Why `threshold` is None, and the remedy.
    n_checked : int
        The size of the test sample.
    n_accepted : int
        The number of rows that `threshold` accepts.
    per_class : list of dict
        Each class's counts, `recall` and `precision` (None if undefined), by increasing F1.
    confused : list of dict
        The most frequent pairs of `true` and `labelled` class, with their `count`.
    set_aside : ndarray of int
        The indices of test rows that were excluded because the fit used them.
    unknown : dict
        The row count of each true class that the model lacks. These rows count as incorrect.

    References
    ----------
    Angelopoulos et al. (2021). Learn then Test. arXiv:2110.01052.
    """

    accuracy: float
    interval: tuple[float, float]
    precision: float
    threshold: float | None
    coverage: float
    reason: str | None
    n_checked: int
    n_accepted: int
    per_class: list[dict[str, Any]] = field(repr=False)
    confused: list[dict[str, Any]] = field(repr=False)
    set_aside: Array = field(repr=False)
    unknown: dict[Any, int] = field(repr=False)


def evaluate_audit(
    probabilities: RowBlocks[Array],
    classes: Sequence[Any],
    answered: Array,
    rows: Array,
    truth: Sequence[Any],
    precision: float,
    ids: Callable[[Array], list[str]] = lambda rows: list(map(str, rows)),
    chosen: Sequence[int] = (),
    skipped: Sequence[int] = (),
) -> Evaluation:
    """Compare the predictions with `truth`, the classes of the distinct `rows`, in two passes.

    `answered` has the sorted indices of the rows annotated in the fit. `ids` formats rows for
    messages. `chosen` has rows known to come from uncertainty sampling. `skipped` has test rows
    left without a label; the threshold holds even if all of those are incorrect.
    """
    validate_precision(precision)
    fitted = np.isin(rows, answered)
    set_aside, rows = rows[fitted], rows[~fitted]
    if len(set_aside):
        detail = f"were used in the fit: {format_truncated_list(ids(set_aside))}"
        if not len(rows):
            raise InputError(f"all {len(set_aside):,} rows to check {detail}; {ADVICE}")
        _emit_warning(
            f"{len(set_aside):,} of the rows to check are set aside, as they {detail}; "
            "if they joined the fit after they were checked, the result is too good"
        )
    if len(blank := np.setdiff1d(np.array(skipped, np.int64), answered)):
        _emit_warning(
            f"{len(blank):,} of the rows to check have no label: "
            f"{format_truncated_list(ids(blank))}; "
            "they are left out of the accuracy, and count as wrong for the threshold"
        )
    codes, names = _encode_classes(list(compress(truth, ~fitted)), classes)
    unknown = _count_unknown_classes(codes, names, len(classes))

    n_rows, n_drawn = len(probabilities), len(rows) + len(blank)
    outcomes, n_unlabelled = probabilities.map(_predict_with_confidence), n_rows - len(answered)
    reference_indices = sample_audit_rows(n_rows, answered, REFERENCE_SAMPLE_SIZE, 2**32)
    predicted, confidence = outcomes.take(np.r_[rows, blank, reference_indices])
    predicted, _, reference_classes = np.split(predicted, [len(rows), n_drawn])
    confidence, reference = np.split(confidence, [n_drawn])
    check_confidence(confidence[: len(rows)], reference)
    check_classes(predicted, reference_classes, classes)
    fraction = np.isin(rows, chosen).mean()
    check_fraction(fraction, len(chosen) / n_unlabelled, len(rows), "came from suggest")

    correct = predicted == codes
    verified = np.r_[correct, np.zeros(len(blank), bool)]
    reason = explain_stale_audit(len(set_aside), n_drawn, len(answered), n_rows)
    threshold = None if reason else certify_threshold(confidence, verified, reference, precision)
    n_accepted = 0
    if threshold is not None:
        indices = outcomes.partition_indices(answered)
        n_accepted = outcomes.reduce(_count_accepted, indices, threshold)
    elif not reason:
        reason = explain_certification_failure(confidence, verified, precision, len(blank))
    return Evaluation(
        accuracy=float(correct.mean()),
        interval=compute_exact_interval(int(correct.sum()), len(correct)),
        precision=float(precision),
        threshold=threshold,
        coverage=n_accepted / n_unlabelled,
        reason=reason,
        n_checked=len(rows),
        n_accepted=n_accepted,
        per_class=_compute_class_metrics(codes, predicted, names),
        confused=_count_confusions(codes, predicted, names),
        set_aside=set_aside,
        unknown=unknown,
    )


def count_reviewed_rows(blank: Array, ids: Callable[[int], Sequence[str]]) -> int:
    """Return the number of rows before the trailing run of `blank`, where the review stopped.

    `ids` returns the ids of the rows from an index on, for the warning.
    """
    count = int(np.flatnonzero(~blank).max(initial=-1)) + 1
    if count < len(blank):
        _emit_warning(
            f"the last {len(blank) - count:,} rows to check have no label, and are set aside as "
            f"not reached: {format_truncated_list(ids(count))}; if they were put last for being "
            "hard, the result is too good"
        )
    return count


def _predict_with_confidence(probabilities: Array) -> tuple[Array, Array]:
    return predict_class_indices(probabilities), probabilities.max(axis=1).astype(np.float32)


def _count_accepted(outcome: tuple[Array, Array], answered: tuple[Array], threshold: float) -> int:
    return int(np.delete(is_accepted(outcome[1], threshold), answered[0]).sum())


def _encode_classes(truth: Sequence[Any], classes: Sequence[Any]) -> tuple[Array, list[Any]]:
    """Return the codes of `truth` and the class list, with unknown classes appended."""
    code = {name: i for i, name in enumerate(dict.fromkeys([*classes, *truth]))}
    return np.array([code[name] for name in truth]), list(code)


def _count_unknown_classes(codes: Array, names: list[Any], n_classes: int) -> dict[Any, int]:
    """Count the rows of classes that the model lacks. Excluding them would bias the accuracy."""
    unknown = Counter(names[code] for code in codes[codes >= n_classes])
    unknown.pop(NONE_OF_THESE, None)
    spelling = {normalize_class_name(str(name)): name for name in names[:n_classes]}
    for name in unknown:
        if (match := spelling.get(normalize_class_name(str(name)))) is not None:
            raise InputError(f"the true class {name!r} is {match!r} in the fit; write them alike")
    listed = format_truncated_list(list(map(str, unknown)))
    if unknown and codes.min() >= n_classes:
        raise InputError(
            f"the model has none of the true classes {listed}; "
            f"its classes are {format_truncated_list(list(map(str, names[:n_classes])))}"
        )
    if unknown:
        _emit_warning(
            f"the model has no class {listed}, so {unknown.total():,} rows count as wrong"
        )
    return dict(unknown)


def _compute_class_metrics(
    codes: Array, predicted: Array, names: list[Any]
) -> list[dict[str, Any]]:
    counted = codes, predicted[predicted >= 0], codes[predicted == codes]
    counts = (np.bincount(values, minlength=len(names)).tolist() for values in counted)
    entries = [
        {
            "class": name,
            "n_true": true,
            "n_labelled": labelled,
            "n_right": correct,
            "recall": correct / true if true else None,
            "precision": correct / labelled if labelled else None,
        }
        for name, true, labelled, correct in zip(names, *counts, strict=True)
    ]
    return sorted(entries, key=lambda e: (e["class"] == NONE_OF_THESE, _compute_smoothed_f1(e)))


def _compute_smoothed_f1(entry: dict[str, Any]) -> float:
    """Return F1 with add-one smoothing, so that one error does not rank a class last."""
    support = entry["n_true"] + entry["n_labelled"]
    return (2 * entry["n_right"] + 2) / (support + 2)


def _count_confusions(codes: Array, predicted: Array, names: list[Any]) -> list[dict[str, Any]]:
    incorrect = (predicted != codes) & (predicted >= 0)
    pairs = Counter(zip(codes[incorrect].tolist(), predicted[incorrect].tolist(), strict=True))
    return [
        {"true": names[true], "labelled": names[prediction], "count": count}
        for (true, prediction), count in pairs.most_common(MAX_PAIRS)
    ]


def _emit_warning(message: str) -> None:
    warnings.warn(message, DasklrrWarning, stacklevel=4)
