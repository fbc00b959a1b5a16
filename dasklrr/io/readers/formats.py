"""Detection of a file's or directory's format from its suffix, listing or magic bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.location import FileInfo
from dasklrr.io.readers.containers import OPENERS
from dasklrr.io.readers.delimited import COMPRESSIONS, TEXT_SUFFIXES
from dasklrr.io.readers.tenx import MATRIX_FILE

COLUMNAR_FORMATS = (".parquet", ".arrow")
_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")


def find_format(url: str) -> tuple[list[FileInfo], str]:
    """Detect the format of a file or directory.

    Parameters
    ----------
    url : str
        A resolved local path or URL.

    Returns
    -------
    files : list of FileInfo
        The file at `url`, or all files below it.
    file_format : str
        The canonical suffix of the format, ".csv" for all delimited text, or the suffix of `url`
        if the format is unknown.

    Raises
    ------
    InputError
        If `url` does not exist or is empty.
    """
    files = location.list_files(url)
    if not files:
        raise InputError(f"{url} does not exist or is an empty directory; check the name")
    if files[0].url != url:
        return files, _find_directory_format({file.url[len(url) + 1 :] for file in files})
    if not files[0].size:
        raise InputError(f"{url} is empty")
    suffix = location.get_suffix(url)
    inner_suffix = location.get_suffix(url[: -len(suffix)]) if suffix in COMPRESSIONS else suffix
    if inner_suffix in (*TEXT_SUFFIXES, ".mtx"):
        return files, ".csv" if inner_suffix in TEXT_SUFFIXES else inner_suffix
    if suffix in _ARROW_SUFFIXES:
        return files, ".arrow"
    is_known = suffix in (*OPENERS, ".xlsx")
    return files, ".parquet" if not is_known and is_parquet(url) else suffix


@contextmanager
def open_input(url: str) -> Iterator[tuple[list[FileInfo], str]]:
    """Yield `find_format(url)`; raise `InputError` if the block fails to read or `url` changes."""
    files, file_format = find_format(url)
    fingerprint = location.compute_fingerprint(files)
    with location.require_unchanged(url, fingerprint), location.translate_io_errors(url):
        yield files, file_format


def _find_directory_format(paths: set[str]) -> str:
    """Return the format of a directory whose files have the relative `paths`."""
    if paths & {"zarr.json", ".zarray", ".zgroup"}:
        return ".zarr"
    if "dataset_dict.json" in paths or paths >= {"state.json", "dataset_info.json"}:
        return ".arrow"
    return ".mtx" if any(map(MATRIX_FILE.fullmatch, paths)) else ".parquet"


def is_parquet(url: str) -> bool:
    """Check the suffix of `url` or, since Hive and Athena write none, its magic bytes."""
    if location.get_suffix(url) in (".parquet", ".pq", ".parq"):
        return True
    with location.translate_io_errors(url), location.open_file(url) as file:
        return file.read(4) == b"PAR1"
