"""Readers of feature vectors. Each format's library is imported on first use."""

from collections.abc import Collection

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.readers.base import (
    MAX_FEATURES,
    Batch,
    Source,
    compute_source_fingerprint,
    normalize_column_name,
    warn_user,
)
from dasklrr.io.readers.containers import OPENERS
from dasklrr.io.readers.delimited import TEXT_SUFFIXES
from dasklrr.io.readers.formats import COLUMNAR_FORMATS, find_format
from dasklrr.io.readers.matrix import MatrixSource
from dasklrr.io.readers.matrix_keys import match_key
from dasklrr.io.readers.text import TextSource

__all__ = ["MAX_FEATURES", "Batch", "ReadOptions", "Source", "find_format", "open_features"]

# A zarr directory can also have no suffix.
_ANNDATA_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".zarr", "")


def open_features(
    data: Location,
    options: ReadOptions | None = None,
    *,
    optional_columns: Collection[str] = (),
    fitted_features: Collection[str] = (),
) -> Source:
    """Inspect a file or directory of feature vectors, reading as little as its format allows.

    Parameters
    ----------
    data : str or path-like
        A local path or URL.
    options : ReadOptions, optional
        Column roles, array key and parsing options. Unset options are inferred.
    optional_columns : collection of str
        Columns of `options.show` whose absence is a warning instead of an error.
    fitted_features : collection of str
        Columns that are features even if they are Hive partitions or ignored genes.

    Returns
    -------
    Source
        A picklable reader of the (n_rows, n_features) matrix and of its ids and labels.

    Raises
    ------
    InputError
        If `data` is unreadable, empty, ambiguous or inconsistent with `options`.
    LimitError
        If the number of features or the length of a line exceeds its limit.
    """
    url, options = location.resolve_location(data), options or ReadOptions()
    files, file_format = find_format(url)
    with location.translate_io_errors(url):
        if file_format == ".csv":
            source = TextSource(url, options)
        elif file_format in COLUMNAR_FORMATS:
            from dasklrr.io.readers.parquet import ParquetSource

            source = ParquetSource(url, options, files, file_format, fitted_features)
        elif file_format in OPENERS:
            source = MatrixSource(url, options, file_format, fitted_features)
        else:
            suffixes = ", ".join(sorted({*OPENERS, *TEXT_SUFFIXES, *COLUMNAR_FORMATS}))
            raise InputError(f"{url} is not in a format for features; save it as one of {suffixes}")
    if options.samples == "columns" and not isinstance(source, MatrixSource):
        raise InputError(f"{url} is a table, whose samples must be rows; drop --samples columns")
    if source.n_rows == 0:
        raise InputError(f"{url} has no rows of data")
    available = set(map(normalize_column_name, source.passthrough_columns))
    if missing := [name for name in options.show if normalize_column_name(name) not in available]:
        message = f"{url} has no column {format_truncated_list(missing)} to show"
        if set(missing) - set(optional_columns):
            raise InputError(f"{message}; check --show, or --batch")
        warn_user(message)
    source.text_bytes = source.measure_text_bytes() if source.passthrough_columns else 0
    source.version = location.compute_fingerprint(files)
    extra = [*source.interpreted_columns, *source.dependencies.values()]
    source.fingerprint = compute_source_fingerprint(files, options, extra)
    return source


def is_key_applicable(key: str, fitted_url: str, url: str) -> bool:
    """Return whether `key`, the --key of a run fitted on `fitted_url`, also applies to `url`.

    It applies between tables, between AnnData files, and to any file with an array of that name.
    `fitted_url` may no longer exist, so only its suffix is used.
    """
    fitted_suffix, (_, file_format) = location.get_suffix(fitted_url), find_format(url)
    if fitted_suffix and fitted_suffix == location.get_suffix(url):
        return True
    if file_format not in OPENERS:
        return fitted_suffix not in OPENERS and (bool(fitted_suffix) or "/" not in key)
    if file_format in (".npy", ".mtx"):  # these hold one matrix
        return False
    with location.translate_io_errors(url), OPENERS[file_format](url) as container:
        are_anndata = container.obs_names_key is not None and fitted_suffix in _ANNDATA_SUFFIXES
        return are_anndata or bool(match_key(container.list_keys(), key))
