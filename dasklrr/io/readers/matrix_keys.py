"""Selection of the feature matrix and the per-sample vectors among a container's arrays."""

from collections.abc import Mapping

from dasklrr.errors import InputError
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.arrays import LazyArray, as_vector
from dasklrr.io.readers.base import normalize_column_name

type ArraysByKey = Mapping[str, LazyArray]

_DEFAULT_MATRIX_KEYS = ("x", "fea", "features", "data", "embedding", "embeddings")
_FEATURE_AXIS_PREFIXES = ("var/", "varm/", "raw/var/", "raw/varm/")


def get_basename(key: str) -> str:
    """Return the last component of `key`. A column of `obs` can have a slash in its name."""
    return key.removeprefix("obs/") if key.startswith("obs/") else key.rpartition("/")[2]


def normalize_basename(key: str) -> str:
    return normalize_column_name(get_basename(key))


def match_key(keys: list[str], requested: str) -> list[str]:
    """Return the `keys` that equal `requested`, a value of --key, or else whose basename does."""
    exact = [key for key in keys if key == requested.strip("/")]
    return exact or [key for key in keys if get_basename(key) == requested]


def find_sample_vectors(arrays: ArraysByKey, options: ReadOptions, is_anndata: bool) -> ArraysByKey:
    """Return the vectors among `arrays` that may have a value for each sample.

    In AnnData, a column of `obs` shadows others of its name, unless `options` has their full key.
    """
    obs_names = {normalize_basename(key) for key in arrays if is_anndata and key[:4] == "obs/"}
    requested = {options.id_column, options.label_column, *options.show}
    return {
        key: vector
        for key, array in arrays.items()
        if not key.startswith(_FEATURE_AXIS_PREFIXES)
        if key.startswith("obs/") or key in requested or normalize_basename(key) not in obs_names
        if (vector := as_vector(array)) is not None
    }


def select_matrix(arrays: ArraysByKey, requested: str | None, url: str) -> str:
    """Return the key in `arrays` of the matrix `requested`, or else of the only plausible one.

    Raises `InputError` unless exactly one array of `url` matches, and it is a real matrix.
    """
    keys = list(arrays)
    if requested is None:
        matrices = [key for key in keys if len(arrays[key].shape) >= 2 and _is_real(arrays[key])]
        keys = [key for key in matrices if min(arrays[key].shape) > 1] or matrices or keys
        defaults = [key for key in keys if normalize_column_name(key) in _DEFAULT_MATRIX_KEYS]
        matches = defaults if len(defaults) == 1 else keys
    else:
        matches = match_key(keys, requested)
    if len(matches) != 1:
        expected = "feature matrix" if requested is None else f"array {requested!r}"
        advice = f"name one of {format_truncated_list(keys, 12)} with --key" if keys else None
        raise InputError(f"{url} has no single {expected}; {advice or 'it has no arrays'}")
    matrix = arrays[matches[0]]
    subject = url if len(arrays) == 1 else f"{matches[0]!r} in {url}"
    if not _is_real(matrix):
        content = "pickled objects" if matrix.dtype == object else f"{matrix.dtype} values"
        advice = "save it with .astype(float)"
        raise InputError(f"{subject} holds {content}, not real numbers; {advice}")
    if len(matrix.shape) != 2:
        raise InputError(
            f"{subject} has the shape {tuple(matrix.shape)}, not (samples, features); "
            "save it with .reshape(len(X), -1)"
        )
    return matches[0]


def _is_real(array: LazyArray) -> bool:
    return array.dtype.kind in "biuf"
