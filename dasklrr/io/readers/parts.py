"""Discovery of the part files of a Parquet directory, and of their Hive partitions."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, compress
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import format_truncated_list, get_natural_sort_key
from dasklrr.io.location import FileInfo
from dasklrr.io.readers.formats import is_parquet

# Table formats whose transaction log lists the live rows: (log directory, pattern of a log file).
_TRANSACTION_LOGS = {
    "a Delta": ("_delta_log", r"_delta_log/"),
    "an Iceberg": ("metadata", r"metadata/[^/]*\.metadata\.json"),
    "a Hudi": (".hoodie", r"\.hoodie[/_]"),
}
_ROOT = "table"
# Names such as README, and Hadoop's directory markers in object storage.
_NON_PART_NAME = re.compile(r"(/[A-Z]+|_\$folder\$)$")


def find_parts(url: str, files: Sequence[FileInfo]) -> dict[str, dict[str, str | None]]:
    """Map each part among `files`, the listing of `url`, to its partitions, in natural order."""
    paths = [file.url[len(url) :] for file in files]
    _reject_logged_table(url, paths)
    names = dict.fromkeys(n for path in paths for n in re.findall(r"/([^/=]+)=[^/]*(?=/)", path))
    schema = pa.schema([(unquote(name), pa.string()) for name in names])
    partitioning = ds.partitioning(schema, flavor="hive")
    file_system = fs.PyFileSystem(_ListingHandler(paths))
    dataset = ds.dataset(_ROOT, schema, "parquet", file_system, partitioning)
    partitions = {
        url + part.path.removeprefix(_ROOT): ds.get_partition_keys(part.partition_expression)
        for part in dataset.get_fragments()
    }
    with ThreadPoolExecutor(8) as pool:
        parts = list(compress(partitions, pool.map(is_parquet, partitions)))
    if not parts:
        raise InputError(f"the directory {url} holds neither zarr nor Parquet files; pass a file")
    _reject_corrupt_parts(url, parts, sorted(partitions.keys() - set(parts)))
    return {part: partitions[part] for part in sorted(parts, key=get_natural_sort_key)}


def _reject_corrupt_parts(url: str, parts: Sequence[str], other_files: Sequence[str]) -> None:
    """Raise `InputError` if one of the non-Parquet `other_files` has a suffix of the `parts`.

    Skipping such a file would silently lose its rows.
    """
    suffixes = set(map(location.get_suffix, parts))
    similar = [name for name in other_files if location.get_suffix(name) in suffixes]
    if corrupt := [name[len(url) + 1 :] for name in similar if not _NON_PART_NAME.search(name)]:
        raise InputError(
            f"{url} holds files that are named like its parts but are damaged or not Parquet: "
            f"{format_truncated_list(corrupt)}; restore them, or move them out if they hold no rows"
        )


def _reject_logged_table(url: str, paths: Sequence[str]) -> None:
    """Raise `InputError` if `url`, which holds `paths`, is in a Delta, Iceberg or Hudi table."""
    for table_format, (log_directory, pattern) in _TRANSACTION_LOGS.items():
        parent_logs = (_list_log_files(table, log_directory) for table in _iter_parent_tables(url))
        if any(re.search(f"/{pattern}", path) for path in chain(paths, *parent_logs)):
            raise InputError(
                f"{url} holds files of {table_format} table, which include deleted and outdated "
                "rows; export the table's current rows to plain Parquet with its own library"
            )


def _iter_parent_tables(url: str) -> Iterator[str]:
    """Yield each ancestor of `url` of which it may be a partition or the `data` directory."""
    while match := re.fullmatch(r"(.*[^:/\\])[/\\](data|[^/\\]+=[^/\\]*)", url):
        yield (url := match[1])


def _list_log_files(table: str, log_directory: str) -> list[str]:
    """Return the paths, relative to `table`, of the files in its `log_directory`."""
    with suppress(InputError):  # read permission may not extend to a parent directory
        return [file.url[len(table) :] for file in location.list_files(f"{table}/{log_directory}")]
    return []


class _ListingHandler(fs.FileSystemHandler):
    """An Arrow file system of the fingerprinted `paths`, used only for dataset discovery."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._files = [fs.FileInfo(_ROOT + path, fs.FileType.File) for path in paths]

    def get_type_name(self) -> str:
        return "listing"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(path, fs.FileType.Directory) for path in paths]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        return self._files


_ListingHandler.__abstractmethods__ = frozenset()  # discovery neither opens nor changes a file
