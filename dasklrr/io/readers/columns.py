"""Assignment of a table's columns to the roles id, label and feature."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasklrr.errors import InputError
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.base import normalize_column_name, warn_user
from dasklrr.types import Array

ID_NAMES = ("id", "ids")
LABEL_NAMES = ("label", "labels")
_ID_PATTERN = re.compile(r"(.*_)?ids?|(sample|row|user|image|uu?)id|index|idx|row|level_\d")
_LABEL_PATTERN = re.compile(r"(.*_)?(labels?|class|target|category)(_?(id|name))?|classes|gnd|y")
_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?")


class ColumnAdvice(NamedTuple):
    """The remedy that an interface suggests for each problem with a table's columns."""

    excluded: str = "pass --label-column or --ignore-columns, or rename a feature"
    several_vectors: str = "name the column of features with --key"
    unused: str = "pass --key to confirm that, or --ignore-columns"
    non_numeric: str = "pass it as --show, --id-column, --label-column or --ignore-columns"
    row_counter: str = "pass --id-column or --ignore-columns"


FILE_ADVICE = ColumnAdvice()


class Roles(NamedTuple):
    """The column indices of a table's ids, labels and features."""

    id: int | None
    label: int | None
    features: list[int]
    #: Whether `features` is a single column with a vector per cell.
    is_vector: bool = False
    #: The columns that a vector column leaves unused.
    beside: Sequence[int] = ()


def find_column(
    names: Sequence[str], requested: str | None, defaults: Sequence[str], url: str
) -> int | None:
    """Return the index in `names` of `requested`, else of the first of `defaults`, else None.

    A missing column is no error: one option names a column for the data and the label file, and
    either may lack it. Raises `InputError` if a name is ambiguous in the table `url`.
    """
    keys = list(map(normalize_column_name, names))
    for name in defaults if requested is None else (requested, *defaults):
        matches = [i for i, key in enumerate(keys) if key == normalize_column_name(name)]
        if len(matches) > 1 and names.count(name) != 1:
            raise InputError(f"{url} has {len(matches)} columns named {name!r}; keep one")
        if matches:
            return matches[0] if len(matches) == 1 else names.index(name)
    return None


def find_passthrough_columns(names: Sequence[str], options: ReadOptions, url: str) -> list[int]:
    """Return the indices in `names` of the columns in `options.show`, skipping missing ones."""
    indices = (find_column(names, name, (), url) for name in options.show)
    return list(dict.fromkeys(i for i in indices if i is not None))


def is_id_like(name: str) -> bool:
    """Return whether the column `name`, such as PatientID, suggests ids."""
    return _ID_PATTERN.fullmatch(_to_snake_case(name)) is not None


def is_label_like(name: str) -> bool:
    """Return whether the column `name`, such as target, suggests labels."""
    return _LABEL_PATTERN.fullmatch(_to_snake_case(name)) is not None


def _find_id_and_label_candidates(
    names: Sequence[str], indices: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return the `indices` whose `names` suggest ids, and those whose `names` suggest labels."""
    keys = [normalize_column_name(name) for name in names]
    coordinates = {"y"} if "x" in keys else set()
    label_like = [i for i in indices if is_label_like(names[i]) and keys[i] not in coordinates]
    id_like = [i for i in indices if is_id_like(names[i]) or _UNNAMED.fullmatch(keys[i])]
    return sorted(set(id_like) - set(label_like)), label_like


def is_role_name(cell: str, options: ReadOptions) -> bool:
    """Return whether `cell` names the id or label column, which marks its row as the header."""
    requested = map(normalize_column_name, filter(None, (options.id_column, options.label_column)))
    return normalize_column_name(cell) in (*ID_NAMES, *LABEL_NAMES, *requested)


def assign_roles(
    names: Sequence[str],
    options: ReadOptions,
    url: str,
    index_names: Collection[str] = (),
    vector_names: Collection[str] = (),
    *,
    needs_ids: bool = True,
    advice: ColumnAdvice = FILE_ADVICE,
) -> Roles:
    """Assign a role to each column of a table, so that no id or label becomes a feature.

    Parameters
    ----------
    names : sequence of str
        The table's column names.
    options : ReadOptions
        The columns that the user has named or ignored.
    url : str
        The table's name in messages.
    index_names : collection of str
        Columns that hold a pandas index. Without an id column, the index or an unnamed first
        column gives the ids.
    vector_names : collection of str
        Columns with a vector per cell. If there are any, one of them holds all the features.
    needs_ids : bool
        If False, rows are identified by index, and no column is inferred as ids from its name.
    advice : ColumnAdvice
        The remedies that messages suggest.

    Returns
    -------
    Roles
        Indices into `names`.

    Raises
    ------
    InputError
        If the id column or the vector column is ambiguous.
    """
    keys = list(map(normalize_column_name, names))
    ignored = set(map(normalize_column_name, options.ignore_columns))
    if unknown := sorted(ignored - set(keys)):
        warn_user(f"{url} has no column {format_truncated_list(unknown)} to ignore")
    masked_names = ["\0" if key in ignored else name for name, key in zip(names, keys, strict=True)]
    default_labels = () if options.label_column else LABEL_NAMES
    label = find_column(masked_names, options.label_column, default_labels, url)
    id_ = find_column(masked_names, options.id_column, ID_NAMES, url)
    remaining = [i for i, key in enumerate(keys) if key not in ignored and i not in (id_, label)]
    passthrough = find_passthrough_columns(names, options, url)
    candidates = [i for i in remaining if names[i] in vector_names and i not in passthrough]
    vector = _select_vector_column(candidates, names, options, url, advice)
    remaining = [i for i in remaining if names[i] not in vector_names]

    index_columns = [
        i for i in remaining if names[i] in index_names or (i == 0 and _UNNAMED.fullmatch(keys[i]))
    ]
    if id_ is None and len(index_columns) == 1:
        id_ = index_columns[0]
    remaining = [i for i in remaining if i not in index_columns]
    id_like, label_like = _find_id_and_label_candidates(names, remaining)
    if needs_ids and id_ is None and vector is not None and len(id_like) == 1 and not index_columns:
        id_ = id_like[0]
        warn_user(f"the ids of {url} are taken from {names[id_]!r}; --id-column names others")
    remaining, id_like, label_like = (
        [i for i in group if i not in passthrough] for group in (remaining, id_like, label_like)
    )
    ambiguous = [names[i] for i in index_columns + id_like if keys[i]]
    if needs_ids and id_ is None and ambiguous:
        raise InputError(
            f"{format_truncated_list(ambiguous)} of {url} may hold ids; "
            "name the ids with --id-column, or pass --ignore-columns"
        )
    excluded = sorted(label_like + id_like)
    remaining = sorted(set(remaining) - set(excluded))
    if vector is not None:
        return Roles(id_, label, [vector], True, [] if options.key else remaining)
    if excluded:
        warn_user(
            f"{format_truncated_list([names[i] for i in excluded])} of {url} may hold ids or "
            f"labels, so it is not among the features; {advice.excluded}"
        )
    return Roles(id_, label, remaining)


def _select_vector_column(
    indices: list[int], names: Sequence[str], options: ReadOptions, url: str, advice: ColumnAdvice
) -> int | None:
    """Return the entry of `indices` that `options.key` names, or else the only entry."""
    candidates = [names[i] for i in indices]
    if options.key is not None and indices:
        if (selected := find_column(candidates, options.key, (), url)) is None:
            raise InputError(f"{url} has no column of vectors {options.key!r}; check --key")
        return indices[selected]
    if len(indices) > 1:
        listing = format_truncated_list(candidates)
        raise InputError(f"{url} has the columns of vectors {listing}; {advice.several_vectors}")
    return indices[0] if indices else None


def warn_of_unused_columns(
    vector_name: str,
    n_features: int,
    head_readers: Mapping[str, Callable[[], list[str]]],
    has_ids: bool,
    url: str,
    advice: ColumnAdvice = FILE_ADVICE,
) -> None:
    """Warn of numeric columns that may be the features or ids, but that `vector_name` displaces.

    `head_readers` maps each such column to a function that returns its first cells as text.
    """
    if len(head_readers) >= n_features:  # the vector may be a bounding box
        warn_user(
            f"the features of {url} are the {n_features:,} values in {vector_name!r}, and not "
            f"{format_truncated_list(list(head_readers))}; {advice.unused}"
        )
    elif not has_ids and (keys := [n for n in head_readers if _is_integer_key(head_readers[n]())]):
        warn_user(
            f"the rows of {url} are numbered from 0; "
            f"if {format_truncated_list(keys)} holds their ids, pass --id-column"
        )


def _is_integer_key(cells: list[str]) -> bool:
    """Return whether `cells` are unique non-negative integers other than 0, 1, 2..."""
    is_counter = cells == list(map(str, range(len(cells))))
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells) and not is_counter


def make_non_numeric_error(
    column: str, content: str, url: str, advice: ColumnAdvice = FILE_ADVICE
) -> InputError:
    """Return the error for the feature `column` of `url`, which holds the described `content`."""
    problem = f"column {column!r} of {url} holds {content}, not numbers"
    return InputError(f"{problem}; {advice.non_numeric}")


def check_not_row_numbers(
    column: str, first_values: Sequence[int], url: str, advice: ColumnAdvice = FILE_ADVICE
) -> None:
    """Raise `InputError` if the `first_values` of the feature `column` increase in steps of 1.

    Call it for the first feature of a table without ids.
    """
    if len(first_values) >= 10 and np.all(np.diff(first_values) == 1):
        raise InputError(f"column {column!r} of {url} counts the rows; {advice.row_counter}")


def as_matrix(batch: pa.RecordBatch) -> Array:
    """Return the numeric `batch` as a Fortran-ordered (n_rows, n_columns) array; null is NaN."""
    if not len(batch):
        return np.empty((0, batch.num_columns))
    if not all(map(_is_tensor_dtype, set(batch.schema.types))):
        columns = [c if _is_tensor_dtype(c.type) else c.cast(pa.float64()) for c in batch.columns]
        batch = pa.record_batch(columns, batch.schema.names)
    try:
        return batch.to_tensor(row_major=False).to_numpy()
    except pa.ArrowTypeError:  # nulls; always passing null_to_nan would cast integers to floats
        return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()


def _to_snake_case(name: str) -> str:
    return re.sub(r"[ .-]|(?<=[a-z])(?=[A-Z])", "_", name.strip()).casefold()


def _is_tensor_dtype(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or dtype in (pa.float32(), pa.float64())
