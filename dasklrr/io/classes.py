"""Validation and normalisation of class names, from a label file or an estimator's `y`."""

import re
import shlex
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io.arrow import format_truncated_list, is_list

#: The annotation of an out-of-class row, which belongs to no known class.
NONE_OF_THESE = "none of these"


class MarkerAdvice(NamedTuple):
    """Remedies for a label that may be a missing-label marker, as parts of an error message.

    `if_marker` says how to declare the label a marker, with {} for the label. `if_class` says how
    to declare it a class.
    """

    if_marker: str
    if_class: str


_MARKER = re.compile(
    r"-(1|100|9{2,})|n/?a|<na>|nan|none|null|\?|-|unknown|missing|tbd|no[ _-]?(label|class)"
    r"|(un|not)[ _-]?(labell?ed|assigned|annotated|classified|categori[sz]ed|determined|defined"
    r"|identified|specified)"
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL)!)")
# The repr of a list. Brackets around two numbers are more often an interval, as from pandas.cut.
_LIST = re.compile(r"""[\[({]\s*(['"]).*\1[\s,]+['"].*[\])}]|\[\d+(,? \d+|,\d+){2,}\]""")


def validate_class_names(classes: Sequence[str], source: str, advice: MarkerAdvice) -> None:
    """Reject class names that are probably errors in the labels.

    Parameters
    ----------
    classes : sequence of str
        The distinct class names.
    source : str
        The file or parameter that holds the labels, for error messages.
    advice : MarkerAdvice
        The caller's remedies, for error messages.

    Raises
    ------
    InputError
        If two names are equal after `normalize_class_name`, or a name is a spreadsheet error
        value or a list of classes.
    """
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(normalize_class_name(name), name)) != name:
            raise InputError(
                f"the classes {format_truncated_list([first, name])} in {source} differ only "
                "in case, width, spacing or a final point; write them alike, or rename one"
            )
        if _SPREADSHEET_ERROR.fullmatch(name):
            raise InputError(
                f"{source} has the spreadsheet error {name} as a label; "
                f"correct it, or {advice.if_marker.format(shlex.quote(name))}"
            )
    single_labels = {name.strip("[]'\"") for name in spellings}
    for name in classes:
        items = {normalize_class_name(item) for item in re.split("[,;|]", name.strip("[]"))}
        if _LIST.fullmatch(name) or (len(items) > 1 and items <= single_labels):
            raise make_multilabel_error(source, f"such as {name[:40]!r}")


def validate_single_label(data_type: pa.DataType, column: str, source: str) -> None:
    """Raise `InputError` if `data_type`, of the label `column` in `source`, is a list type."""
    if is_list(getattr(data_type, "storage_type", data_type)):
        raise make_multilabel_error(source, f"as lists in the column {column!r}")


def make_multilabel_error(source: str, detail: str) -> InputError:
    """Return the error for multi-label input in `source`; `detail` states the evidence."""
    return InputError(
        f"{source} has several labels on a row ({detail}), and multi-label data is not supported; "
        "give each row one class, or run one job for each label"
    )


def are_signed_classes(names: Iterable[str]) -> bool:
    """Return whether the labels `names` are -1 and 1, the convention for binary classes."""
    return {normalize_integer_text(name).removeprefix("+") for name in names} == {"-1", "1"}


def check_unlabelled_marker(
    counts: dict[str, int], n_rows: int, source: str, advice: MarkerAdvice, *, strict: bool = True
) -> None:
    """Detect a class that is probably a missing-label marker, such as -1 or "unknown".

    A common marker name is an error if it labels the majority of rows, or if every row is
    labelled. If every row is labelled, any other majority class among three or more gives a
    warning.

    Parameters
    ----------
    counts : dict of str to int
        The number of labels of each class.
    n_rows : int
        The number of samples, labelled or not.
    source, advice
        As in `validate_class_names`.
    strict : bool
        If False, a marker name on a minority of rows gives only a warning. Use this for callers
        that have no option to declare a marker.

    Raises
    ------
    InputError
        If a class is probably a marker.
    """
    if are_signed_classes(counts):
        return
    is_fully_labelled = sum(counts.values()) == n_rows
    for name, count in counts.items():
        is_majority = 2 * count > n_rows
        is_marker = _MARKER.fullmatch(normalize_class_name(name))
        message = (
            f"{count:,} of the {n_rows:,} samples have the label {name!r} in {source}; "
            f"{advice.if_marker.format(shlex.quote(name))} if that means no label, "
            f"or {advice.if_class} if it is a class"
        )
        if is_marker and (is_majority or (is_fully_labelled and strict)):
            raise InputError(message)
        if is_fully_labelled and (is_marker or (is_majority and len(counts) > 2)):
            warnings.warn(message, DasklrrWarning, stacklevel=4)


def normalize_integer_text(text: str) -> str:
    """Return "7" for "7.0" or the "7.000e+00" of `numpy.savetxt`, and other `text` unchanged."""
    if re.fullmatch(r"[+-]?(\d{1,15}\.0+|\d\.\d+[eE][+-]?[01]\d)", text) and float(text) % 1 == 0:
        return str(int(float(text)))
    return text


def normalize_label(name: str) -> str:
    """Return `NONE_OF_THESE` for any spelling of it, and any other `name` unchanged."""
    return NONE_OF_THESE if normalize_class_name(name) == NONE_OF_THESE else name


def normalize_class_name(name: str) -> str:
    """Return a comparison key for `name`: NFKC, case-folded, single-spaced, no trailing dot."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return normalize_integer_text(" ".join(words)).removesuffix(".")
