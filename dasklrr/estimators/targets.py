"""Label encoding: between `Labels` and a user's `y`, with its classes and unlabelled marker."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import column_or_1d

from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.evaluation.audit import count_reviewed_rows
from dasklrr.io.classes import (
    NONE_OF_THESE,
    MarkerAdvice,
    are_signed_classes,
    check_unlabelled_marker,
    make_multilabel_error,
    normalize_label,
    validate_class_names,
)
from dasklrr.labels import NamedLabels
from dasklrr.preprocessing.batch_correction import Batches
from dasklrr.types import Array

_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
_ADVICE = MarkerAdvice("put None or NaN in place of {}", "rename it")


def as_vector(y: Any, n_rows: int) -> Array:
    """Return `y` with shape (n_rows,). Numbers and NaN in a list are not coerced to strings."""
    if y is None:
        raise InputError("this requires y to be passed, but the target y is None")
    if isinstance(y, list | tuple):
        _reject_collections(y)
    values = np.asarray(y)
    if len(shape := np.shape(y) if issparse(y) else values.shape) == 2 and min(shape) > 1:
        raise make_multilabel_error("y", f"it has the shape {shape}")
    if values.dtype == object:
        _reject_collections(values.ravel())
    if values.dtype.kind == "U" and isinstance(y, list | tuple):
        mixed = np.array(y, object)
        values = values if all(isinstance(value, str) for value in mixed.flat) else mixed
    if values.ndim != 1:
        values = column_or_1d(values, warn=True)
    if len(values) != n_rows:
        raise InputError(
            f"y has {len(values):,} entries for {n_rows:,} rows; give one for each row, "
            "with -1, None or NaN where it is unlabelled"
        )
    return values


def as_row_indices(rows: Any, n_rows: int, name: str) -> Array:
    """Return the argument `name`, which holds row indices or a mask, as validated indices."""
    rows = np.asarray(sorted(rows) if isinstance(rows, set | frozenset) else rows)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a list of row indices, not {rows.dtype} of {rows.shape}")
    if len(invalid := rows[(rows < 0) | (rows >= n_rows)]):
        raise InputError(f"{name} has {invalid[0]}, but row indices range from 0 to {n_rows - 1}")
    return rows.astype(np.int64)


def read_test_labels(
    rows: Any, labels: Any, n_rows: int, classes: Sequence[Any]
) -> tuple[Array, list[Any], Array]:
    """Return the distinct `rows` that have a label, those labels, and the skipped rows."""
    rows = as_row_indices(rows, n_rows, "rows")
    labels = as_vector(labels, len(rows))
    blank, truth = _is_marked(labels, classes), dict[int, Any]()
    for row, label in zip(rows[~blank].tolist(), labels[~blank].tolist(), strict=True):
        label = normalize_label(label) if isinstance(label, str) else label
        if truth.setdefault(row, label) != label:
            raise InputError(f"row {row} has the labels {truth[row]!r} and {label!r}; give it one")
    if not truth:
        raise InputError("no row to check has a label, so there is nothing to evaluate")
    reviewed = rows[: count_reviewed_rows(blank, lambda start: list(map(str, rows[start:])))]
    return np.array(list(truth)), list(truth.values()), np.setdiff1d(reviewed, list(truth))


def read_batches(batch: Any, n_rows: int) -> Batches:
    """Encode the values of `batch`, of shape (n_rows,), as batch indices."""
    if (values := np.asarray(batch)).shape != (n_rows,):
        raise InputError(
            f"batch has the shape {values.shape}; give one for each of {n_rows:,} rows"
        )
    texts = np.where(_is_blank(values), "", values.astype(str))
    names, codes = np.unique(texts, return_inverse=True)
    return Batches(codes, names.tolist())


def _is_out_of_class(y: Array, blank: Array) -> Array:
    """Return the mask of the entries of `y` that spell "none of these"."""
    mask = np.zeros(len(y), bool)
    if y.dtype.kind in "UOT":
        texts = list(map(str, y[~blank].tolist()))
        spellings = {text for text in set(texts) if normalize_label(text) == NONE_OF_THESE}
        mask[~blank] = [text in spellings for text in texts]
    return mask


def _reject_collections(entries: Iterable[Any]) -> None:
    """Raise `InputError` if one of `entries` is a collection of several labels."""
    for entry in entries:
        if isinstance(entry, _COLLECTIONS) and (getattr(entry, "size", None) or len(entry)) > 1:
            raise make_multilabel_error("y", f"such as {str(entry)[:40]}")


def _is_blank(y: Array) -> Array:
    """Return the mask of None, NaN and empty strings in `y`."""
    if y.dtype.kind in "US":
        return np.char.str_len(np.char.strip(y)) == 0
    if y.dtype.kind == "T":  # StringDType, whose missing value may be None, NaN or pd.NA
        y = y.astype(object)
    if y.dtype.kind != "O":
        return y != y
    pandas = sys.modules.get("pandas")
    blank = pandas.isna(y) if pandas else np.equal(y, np.array(None)) | (y != y)
    blank[~blank] = [isinstance(value, str) and not value.strip() for value in y[~blank]]
    return blank


def is_unlabelled(y: Array, classes: Sequence[Any] = ()) -> Array:
    """Return the mask of unlabelled entries. Raise `InputError` for an unsupported marker."""
    blank, class_names = _is_marked(y, classes), set(map(str, classes))
    counts = Counter(map(str, y[~blank & ~_is_out_of_class(y, blank)].tolist()))
    unknown = {name: count for name, count in counts.items() if name not in class_names}
    check_unlabelled_marker(unknown, len(y), "y", _ADVICE, strict=False)
    return blank


def is_partly_labelled(y: Array) -> bool:
    """Return whether `y` has unlabelled rows, for a caller that also accepts a complete `y`.

    None, NaN and empty text are unambiguous. As in a label file, -1 may be a class unless most
    rows have it, and always is if 1 is the only other value. Such a `y` counts as fully labelled,
    with a warning.
    """
    unlabelled = is_unlabelled(y)
    if not (count := np.count_nonzero(unlabelled)) or _is_blank(y).any():
        return bool(count)
    if 2 * count > len(y) and not are_signed_classes(set(map(str, y.tolist()))):
        return True
    message = (
        f"y is ignored: -1, on {count:,} of its {len(y):,} rows, may be a class, and every row is "
        "then labelled; to guide the clusters, mark unlabelled rows with None or NaN"
    )
    warnings.warn(message, DasklrrWarning, stacklevel=3)
    return False


def _is_marked(y: Array, classes: Sequence[Any]) -> Array:
    """Return the mask of the blank entries and -1 in `y`.

    The text "-1", and -1.0, are classes only where something else marks more rows as unlabelled,
    or where they are among the known `classes`.
    """
    blank = _is_blank(y)
    if {-1, "-1"} & set(classes):
        return blank
    if y.dtype.kind in "iO":
        blank[~blank] = y[~blank] == -1
    if y.dtype.kind == "f" and not blank.any():
        return y == -1
    n_ambiguous = np.count_nonzero(y[~blank] == {"f": -1, "S": b"-1"}.get(y.dtype.kind, "-1"))
    if n_ambiguous > np.count_nonzero(blank):
        value = "-1.0 beside NaN" if y.dtype.kind == "f" else 'the text "-1"'
        raise InputError(
            f"y has {value} in {n_ambiguous:,} rows, which could be a class or mean unlabelled; "
            "mark all unlabelled rows with None or NaN, or rename the class"
        )
    return blank


@dataclass(frozen=True)
class Targets:
    """The encoding of a `y`, with which class indices are decoded to its values."""

    #: The sorted classes.
    classes: Array
    #: The classes, followed by the unlabelled marker if `y` has one.
    values: Array
    #: The sorted indices of the rows in no labelled class, and their entries of `y`.
    out_of_class_indices: Array
    out_of_class_values: Array

    @classmethod
    def read(cls, y: Any, n_rows: int, none_of_these: Any = None) -> tuple[Self, NamedLabels]:
        """Validate and encode `y`. `none_of_these` holds further out-of-class row indices."""
        y = as_vector(y, n_rows)
        blank = is_unlabelled(y)
        is_out_of_class = _is_out_of_class(y, blank)
        rows = np.flatnonzero(~blank & ~is_out_of_class)
        listed = () if none_of_these is None else none_of_these
        listed = as_row_indices(listed, n_rows, "none_of_these")
        if len(overlap := np.intersect1d(listed, rows)):
            raise InputError(
                f"row {overlap[0]} is in none_of_these and has a class in y; mark it unlabelled"
            )
        out_of_class = np.union1d(listed, np.flatnonzero(is_out_of_class))
        try:
            classes, codes = np.unique(y[rows], return_inverse=True)
        except TypeError:
            raise InputError("y mixes numbers and text as classes; use one kind") from None
        typed = np.array(classes.tolist())
        if typed.dtype.kind == "f" and not (np.isfinite(typed) & (typed == typed.round())).all():
            raise InputError("Unknown label type: y is continuous; give classes, not measurements")
        marker = y[np.r_[np.flatnonzero(blank), out_of_class][:1]]
        values = np.concatenate([classes, marker])
        labels = NamedLabels(rows, codes.astype(np.int32), len(classes), list(map(str, classes)))
        validate_class_names(labels.classes, "y", _ADVICE)
        return cls(classes, values, out_of_class, y[out_of_class]), labels

    def decode_codes(self, codes: Array) -> Array:
        """Return the class of each code, or the marker for -1.

        If y had no marker, it is -1 among integers, NaN among floats, and otherwise None. The
        result has a wider dtype than y only if it holds a marker that y's dtype cannot.
        """
        if len(self.values) > len(self.classes) or (codes >= 0).all():
            return self.values[codes]
        kind = self.classes.dtype.kind
        if kind == "u" and self.classes.max() <= np.iinfo(np.int64).max:
            return np.append(self.classes.astype(np.int64), -1)[codes]
        if kind in "if":
            marker = np.array(-1 if kind == "i" else np.nan, self.classes.dtype)
            return np.append(self.classes, marker)[codes]
        return np.append(self.classes.astype(object), np.array([None]))[codes]

    def decode_fitted(self, codes: Array) -> Array:
        """Decode the `codes` of all fitted rows. Out-of-class rows keep their entries of `y`."""
        decoded = self.decode_codes(codes)
        decoded[self.out_of_class_indices] = self.out_of_class_values
        return decoded
