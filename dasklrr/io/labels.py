"""Joining labels to the rows of the data by id, and encoding class names as integers."""

import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.annotations import RANDOM, SKIPPED, TYPICAL, UNCERTAIN, Annotations
from dasklrr.io.arrow import (
    as_text,
    format_truncated_list,
    from_numpy,
    get_natural_sort_key,
    is_empty,
    to_numpy,
    to_string_array,
)
from dasklrr.io.classes import (
    MarkerAdvice,
    check_unlabelled_marker,
    normalize_integer_text,
    normalize_label,
    validate_class_names,
)
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.label_file import LabelFile
from dasklrr.io.readers.label_file import read_labels as read_labels
from dasklrr.types import Array

MAX_CLASSES = 10_000
_ADVICE = MarkerAdvice("pass --unlabelled={}", "--unlabelled=")


class _IdMatches(NamedTuple):
    """The result of looking up ids in the data."""

    #: The row index of each id, or -1.
    rows: Array
    #: A description of the data's ids, for error messages.
    description: str
    #: The number of unmatched ids that would match with leading zeros.
    n_unpadded: int = 0


def join_labels(
    file: LabelFile, data_ids: Iterable[pa.Array] | None, n_rows: int, *, allow_empty: bool = False
) -> Annotations:
    """Join a label file to the data by id, in one pass over the data's ids.

    Memory is proportional to the number of labels. Unknown and duplicate ids give a warning.

    Parameters
    ----------
    file : LabelFile
        The labels. Without ids, it must have one entry for each row.
    data_ids : iterable of pyarrow.Array, or None
        The data's ids, in chunks. None means that the ids are the row indices, from 0.
    n_rows : int
        The number of rows of the data.
    allow_empty : bool
        If True, a file without labels gives a warning instead of an error.

    Returns
    -------
    Annotations
        With the classes in natural sort order.

    Raises
    ------
    InputError
        If an id has conflicting labels or matches several rows, no id matches, the file has no
        labels, or the class names are invalid.
    LimitError
        If there are more than `MAX_CLASSES` classes.
    """
    if allow_empty and not pc.any(is_given(file.labels, file.options)).as_py():
        _emit_warning(f"{file.url} has no labels")
        if file.ids is None or not len(_select_annotated_entries(file, file.ids)[0]):
            return Annotations.from_codes(np.empty(0, np.int64), np.empty(0, np.int32), [])
    if file.ids is None:
        nonempty_rows = np.flatnonzero(~to_numpy(is_empty(file.labels)))
        if len(file.labels) < n_rows or np.any(nonempty_rows >= n_rows):
            raise InputError(
                f"{file.url} has {len(file.labels):,} labels and no ids, for {n_rows:,} samples; "
                "give one for each sample, or use the columns id,label"
            )
        return read_column_labels([file.labels[:n_rows]], file.url, file.options)
    ids, labels = _select_annotated_entries(file, file.ids)
    codes, classes = _encode_labels(labels, file.url, allow_empty)
    if n_empty := pc.sum(is_empty(ids)).as_py():
        raise InputError(f"{n_empty:,} of the labels in {file.url} have no id; fill the ids in")
    keys = _normalize_ids(ids) if data_ids is not None else _normalize_row_numbers(ids)
    first = _deduplicate_ids(keys, ids, codes, file.url)
    keys, ids, codes = keys.take(from_numpy(first)), ids.take(from_numpy(first)), codes[first]
    rows, description, n_unpadded = _match_ids(keys, ids, data_ids, n_rows, file.url)
    hint = ""
    if n_unpadded:
        hint = (
            f"; {n_unpadded:,} would match with leading zeros, which a spreadsheet drops from CSV "
            "files: restore them, or use .xlsx"
        )
    if len(unknown := ids.filter(from_numpy(rows < 0))):
        message = f"{len(unknown):,} of the {len(ids):,} ids in {file.url} are not in the data"
        examples = format_truncated_list(unknown)
        if len(unknown) == len(ids):
            hint = hint or ", so check --id-column"
            raise InputError(f"{message}: {examples}; the data's ids are {description}{hint}")
        _emit_warning(f"{message} and are left out: {examples}{hint}")
    order = np.argsort(rows)[len(unknown) :]
    return _build_annotations(rows[order], codes[order], classes, n_rows, file.url, file.options)


def find_rows_by_id(
    ids: pa.Array, data_ids: Iterable[pa.Array] | None, n_rows: int, url: str
) -> Array:
    """Return the row index of each of `ids`, which were read from `url`.

    `data_ids` and `n_rows` are as in `join_labels`. An unknown id raises `InputError`.
    """
    keys = _normalize_ids(ids) if data_ids is not None else _normalize_row_numbers(ids)
    rows, description, _ = _match_ids(keys, ids, data_ids, n_rows, url)
    if len(unknown := ids.filter(from_numpy(rows < 0))):
        raise InputError(
            f"{len(unknown):,} of the {len(ids):,} ids in {url} are not in the data: "
            f"{format_truncated_list(unknown)}; the data's ids are {description}"
        )
    return rows


def read_column_labels(
    chunks: Iterable[pa.Array], url: str, options: ReadOptions | None = None
) -> Annotations:
    """Encode a label column that has one entry for each row of the data.

    Parameters
    ----------
    chunks : iterable of pyarrow.Array
        The column, in row order. Null, NaN and empty entries are unlabelled.
    url : str
        The file that holds the column, for error messages.
    options : ReadOptions, optional
        Its `unlabelled` is another value that marks an unlabelled row.

    Returns
    -------
    Annotations
        With the classes in natural sort order.

    Raises
    ------
    InputError, LimitError
        If there are no labels, invalid class names, or more than `MAX_CLASSES` classes.
    """
    options = options or ReadOptions()
    rows, labels, n_rows = [np.empty(0, np.int64)], [to_string_array([])], 0
    for chunk in map(as_text, chunks):
        is_labelled = is_given(chunk, options)
        rows.append(n_rows + np.flatnonzero(to_numpy(is_labelled)))
        labels.append(chunk.filter(is_labelled))
        n_rows += len(chunk)
    codes, classes = _encode_labels(pa.concat_arrays(labels), url)
    return _build_annotations(np.concatenate(rows), codes, classes, n_rows, url, options)


def merge_labels(
    parts: Sequence[Annotations],
    urls: Sequence[str],
    get_ids: Callable[[Array], list[str]] = lambda rows: list(map(str, rows)),
) -> Annotations:
    """Merge the annotations of several files. A later file overrides an earlier, with a warning.

    Parameters
    ----------
    parts : sequence of Annotations
        One for each file. A skipped row overrides nothing.
    urls : sequence of str
        The files, for messages.
    get_ids : callable
        Maps row indices to the ids that the warning quotes.

    Returns
    -------
    Annotations

    Raises
    ------
    InputError, LimitError
        As `read_column_labels`, for the merged labels.
    """
    if len(parts) == 1:
        return parts[0]
    rows, texts = parts[0].annotated_indices, parts[0].get_label_texts()
    for part, url in zip(parts[1:], urls[1:], strict=True):
        new_rows, new_texts = part.annotated_indices, part.get_label_texts()
        common_rows, old, new = np.intersect1d(rows, new_rows, return_indices=True)
        if len(corrected := common_rows[texts[old] != new_texts[new]]):
            message = f"{url} corrects {len(corrected):,} of the labels in earlier files"
            _emit_warning(f"{message}: {format_truncated_list(get_ids(corrected))}")
        rows, texts = np.r_[np.delete(rows, old), new_rows], np.r_[np.delete(texts, old), new_texts]
    skipped = np.setdiff1d(np.concatenate([part.skipped for part in parts]), rows)
    labels = to_string_array([*texts, *[SKIPPED] * len(skipped)])
    codes, names = _encode_labels(labels, " and ".join(urls))
    order = np.argsort(rows := np.r_[rows, skipped])
    return Annotations.from_codes(rows[order], codes[order], names)


def _select_annotated_entries(file: LabelFile, ids: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the ids and labels of the labelled entries of `file` and its skipped suggestions."""
    mask = is_labelled = is_given(file.labels, file.options)
    if file.picked is not None:
        is_suggested = pc.is_in(file.picked, to_string_array([TYPICAL, UNCERTAIN, RANDOM]))
        excluded_ids = pa.concat_arrays([to_string_array([""]), ids.filter(is_labelled)])
        mask = pc.or_(is_labelled, pc.and_not(is_suggested, pc.is_in(ids, excluded_ids)))
    labels = pc.if_else(is_labelled, file.labels, to_string_array([SKIPPED])[0])
    return ids.filter(mask), labels.filter(mask)


def is_given(labels: pa.Array, options: ReadOptions) -> pa.Array:
    """Return a mask of the `labels` that are neither empty nor `options.unlabelled`."""
    return pc.invert(pc.is_in(labels, to_string_array(["", options.unlabelled or ""])))


def _encode_labels(
    labels: pa.Array, url: str, allow_empty: bool = False
) -> tuple[Array, list[str]]:
    """Return the int32 code of each of `labels`, and the validated, sorted class names."""
    if not allow_empty and (not len(labels) or pc.all(is_empty(labels)).as_py()):
        raise InputError(f"{url} has no labels; label at least one sample of each class")
    encoded = labels.dictionary_encode()
    if len(encoded.dictionary) > MAX_CLASSES:
        raise LimitError(
            f"{url} has {len(encoded.dictionary):,} classes and the limit is {MAX_CLASSES:,}; "
            "check --label-column"
        )
    raw_names = encoded.dictionary.to_pylist()
    names = [normalize_label(unicodedata.normalize("NFC", name)) for name in raw_names]
    classes = sorted(set(names), key=get_natural_sort_key)
    validate_class_names(classes, url, _ADVICE)
    codes = {name: i for i, name in enumerate(classes)}
    return np.array([codes[name] for name in names], np.int32)[to_numpy(encoded.indices)], classes


def _build_annotations(
    rows: Array, codes: Array, classes: list[str], n_rows: int, url: str, options: ReadOptions
) -> Annotations:
    """Build the annotations, and check for an unlabelled marker unless `options` declares one."""
    annotations = Annotations.from_codes(rows, codes, classes)
    if options.unlabelled is None:
        counts = dict(zip(annotations.classes, annotations.counts.tolist(), strict=True))
        check_unlabelled_marker(counts, n_rows, url, _ADVICE)
    return annotations


def _normalize_ids(ids: pa.Array) -> pa.Array:
    """Return `ids` as strings in Unicode NFD, so that equivalent accented letters match."""
    ids = ids.cast(pa.string())
    return ids if pc.all(pc.string_is_ascii(ids)).as_py() else pc.utf8_normalize(ids, "NFD")


def _normalize_row_numbers(ids: pa.Array) -> pa.Array:
    """Return `ids` with the row numbers 007, 7.0 and 7.0e+00 all written as 7."""
    if pc.any(pc.match_substring(ids, "e+", ignore_case=True)).as_py():
        ids = to_string_array(map(normalize_integer_text, ids.to_pylist()))
    return pc.replace_substring_regex(ids, r"^0*(\d+?)([.,]0+)?$", r"\1")


def _deduplicate_ids(keys: pa.Array, ids: pa.Array, codes: Array, url: str) -> Array:
    """Return the index of the first occurrence of each of `keys`; conflicting `codes` raise."""
    group = to_numpy(keys.dictionary_encode().indices)
    _, first, counts = np.unique(group, return_index=True, return_counts=True)
    if len(conflicts := np.unique(group[codes != codes[first][group]])):
        raise InputError(
            f"{len(conflicts):,} of the ids in {url} have conflicting labels: "
            f"{format_truncated_list(ids.take(from_numpy(first[conflicts])))}; "
            "give each id one label, as several labels on a row are not supported"
        )
    if len(repeated := ids.take(from_numpy(first[counts > 1]))):
        _emit_warning(
            f"{len(repeated):,} of the ids in {url} are repeated with the same label and "
            f"count once: {format_truncated_list(repeated)}"
        )
    return first


def _parse_row_indices(keys: pa.Array, n_rows: int, url: str) -> Array:
    """Parse `keys` as row indices below `n_rows`, with -1 for an invalid key."""
    is_number = pc.match_substring_regex(keys, r"^\d{1,18}$")
    rows = to_numpy(pc.if_else(is_number, keys, to_string_array(["-1"])[0]).cast(pa.int64()))
    if rows.max() == n_rows and rows.min() > 0:
        raise InputError(
            f"the ids in {url} reach {n_rows} and so seem to count from 1, but data without ids "
            f"has the ids 0 to {n_rows - 1}; subtract 1 from them"
        )
    return np.where(rows < n_rows, rows, -1)


def _match_ids(
    keys: pa.Array, ids: pa.Array, data_ids: Iterable[pa.Array] | None, n_rows: int, url: str
) -> _IdMatches:
    """Look up `keys`, the normalised `ids`, in `data_ids`, or else parse them as row indices."""
    if data_ids is None:
        return _IdMatches(_parse_row_indices(keys, n_rows, url), f"0 to {n_rows - 1}")
    rows, match_counts = np.full(len(keys), -1), np.zeros(len(keys), np.int64)
    start, description, is_unpadded = 0, "", np.zeros(len(keys), bool)
    # Each lookup rebuilds the hash table of `keys`, so chunks of at least that size amortise it.
    for chunk in _merge_small_chunks(data_ids, max(len(keys), 1 << 18)):
        key_indices = pc.index_in(data_keys := _normalize_ids(chunk), keys)
        if len(padded := data_keys.filter(pc.starts_with(data_keys, "0"))):
            unpadded = pc.replace_substring_regex(padded, r"^0+(.)", r"\1")
            is_unpadded |= to_numpy(pc.is_in(keys, unpadded))
        matches = to_numpy(key_indices.drop_null())
        rows[matches] = start + np.flatnonzero(to_numpy(key_indices.is_valid()))
        np.add.at(match_counts, matches, 1)
        start += len(chunk)
        description = description or f"like {format_truncated_list(chunk[:3].cast(pa.string()))}"
    if len(ambiguous := ids.filter(from_numpy(match_counts > 1))):
        raise InputError(
            f"{len(ambiguous):,} of the labelled ids are repeated in the data: "
            f"{format_truncated_list(ambiguous)}; make the data's ids unique, or name others with "
            "--id-column"
        )
    return _IdMatches(rows, description, int(np.count_nonzero(is_unpadded & (rows < 0))))


def _merge_small_chunks(chunks: Iterable[pa.Array], min_size: int) -> Iterator[pa.Array]:
    """Concatenate consecutive `chunks`, so that all but the last have at least `min_size` items."""
    pending, n_pending = [], 0
    for chunk in chunks:
        pending.append(chunk)
        if (n_pending := n_pending + len(chunk)) >= min_size:
            yield pa.concat_arrays(pending)
            pending, n_pending = [], 0
    if n_pending:
        yield pa.concat_arrays(pending)


def _emit_warning(message: str) -> None:
    warnings.warn(message, DasklrrWarning, stacklevel=3)
