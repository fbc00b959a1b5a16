"""The guard that keeps a job from replacing a file that a user may have edited.

Each output has a hidden checksum file beside it, with the SHA-256 of every file that dasklrr wrote
there. It is written before the output is replaced and lists both the old and the new content, so
it is valid wherever a crash interrupts the replacement.
"""

import hashlib
import os
import re
import secrets
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io import location, remote
from dasklrr.io.annotations import PICKED_AS
from dasklrr.io.arrow import is_empty, to_numpy
from dasklrr.io.location import FileInfo
from dasklrr.io.options import ReadOptions
from dasklrr.io.permissions import Permissions, create_file
from dasklrr.io.readers import find_format
from dasklrr.io.readers.base import normalize_column_name
from dasklrr.io.readers.containers import open_hdf5_root
from dasklrr.io.readers.label_file import open_table
from dasklrr.io.staging import create_staging_directory, get_parent

# Object storage cannot rename a directory. While its parts change, this file makes readers fail.
UNFINISHED_MARKER = "dasklrr-unfinished.parquet"
CONCURRENT_REQUESTS = 16
_RESULT_COLUMNS = {"id", "label", "confidence", "status"}
_CHUNK_BYTES = 4 << 20


def compute_checksum(file: IO[bytes]) -> str:
    """Return the SHA-256 of the whole content of the seekable `file`, in hexadecimal."""
    file.seek(0)
    checksum = hashlib.sha256()
    while chunk := file.read(_CHUNK_BYTES):  # `hashlib.file_digest` would make small requests
        checksum.update(chunk)
    return checksum.hexdigest()


class OverwriteGuard:
    """Decides whether the output `url` may be replaced. Any failure to check raises `InputError`.

    `options` name the label column of a table of suggestions. `permissions` bound the access to
    the checksum file.
    """

    def __init__(self, url: str, options: ReadOptions, permissions: Permissions) -> None:
        self.url, self.options, self.permissions = url, options, permissions
        self._target = url if location.is_remote(url) else os.path.realpath(url)
        self._checksum_url = f"{get_parent(url)}/.{os.path.basename(self._target)}.dasklrr"
        self._checksums: dict[FileInfo, str] = {}

    def check_replaceable(self) -> set[str] | None:
        """Return the checksums of the existing output, or None if it needs a backup.

        That is the case if it has the layout of an output but no checksum file.
        """
        if not (files := self._list_files()):
            return set()
        if not (recorded := self._read_recorded_checksums()):
            if self._has_output_layout(files):
                return None
            raise self._make_error("exists, is not an output of dasklrr and may hold labels")
        unread = [file for file in files if file not in self._checksums]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            self._checksums |= zip(unread, pool.map(_read_checksum, unread), strict=True)
        checksums = {self._checksums[file] for file in files}
        if not checksums <= recorded or self._list_files() != files:
            raise self._make_error("was modified after dasklrr wrote it and may hold labels")
        return checksums

    def prepare_replacement(self, new_checksums: Collection[str]) -> None:
        """Check the output again and record `new_checksums`. Call it just before replacing."""
        if (old_checksums := self.check_replaceable()) is None:
            self._move_to_backup()
        self._record_checksums({*(old_checksums or ()), *new_checksums})
        self.check_replaceable()  # recording may be slow; this reads only files that have changed

    def has_result_table(self) -> bool:
        """Return whether the existing table is a result, as opposed to suggestions or nothing."""
        if not self._list_files():
            return False
        with location.translate_io_errors(self.url), warnings.catch_warnings(action="ignore"):
            table = open_table(self.url, self.options, *find_format(self.url))
            names = set(map(normalize_column_name, table.names))
        return names >= _RESULT_COLUMNS and PICKED_AS not in names

    def _record_checksums(self, checksums: Collection[str]) -> None:
        content = "".join(f"{checksum}\n" for checksum in sorted(checksums)).encode()
        with location.translate_io_errors(self._checksum_url, "write"):
            if location.is_remote(self.url):
                remote.put_object(self._checksum_url, content)
                return
            with create_staging_directory(self.url, self.permissions) as directory:
                with create_file(path := f"{directory}/checksums") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(path, self._checksum_url)

    def _list_files(self) -> list[FileInfo]:
        """Return the output's files that are not empty."""
        if not location.is_remote(self.url):
            with location.translate_io_errors(self.url), suppress(FileNotFoundError):
                os.stat(self.url)  # `list_files` omits a file whose status cannot be read
        files = location.list_files(self.url)
        marker_url = f"{self.url}/{UNFINISHED_MARKER}"
        return [file for file in files if file.size and file.url != marker_url]

    def _read_recorded_checksums(self) -> set[str]:
        with location.translate_io_errors(self._checksum_url), suppress(FileNotFoundError):
            with location.open_file(self._checksum_url) as file:
                content = file.read().decode(errors="replace")
            return set(re.findall("[0-9a-f]{64}", content))
        return set()

    def _has_output_layout(self, files: list[FileInfo]) -> bool:
        """Return whether `files` resemble an output, which selects a backup instead of an error.

        Neither destroys data, so a heuristic suffices.
        """
        suffix = location.get_suffix(self.url)
        with location.translate_io_errors(self.url), location.open_file(files[0].url) as file:
            head = file.read(_CHUNK_BYTES)
        if files[0].url != self.url:  # `list_parts` accepts only parts that dasklrr has named
            return suffix == ".parquet"
        if suffix in (".html", ".htm"):
            return b"<p>dasklrr report</p>" in head
        # A file that cannot be parsed is not an output.
        with suppress(InputError), location.translate_io_errors(self.url):
            if suffix == ".h5ad":
                with open_hdf5_root(self.url) as root:
                    return "uns/dasklrr_classes" in root
            if self.has_result_table():
                return True
            with warnings.catch_warnings(action="ignore"):
                table = open_table(self.url, self.options, *find_format(self.url))
                if PICKED_AS not in (names := list(map(normalize_column_name, table.names))):
                    return False
                label_column = normalize_column_name(self.options.label_column or "label")
                (labels,) = table.read([names.index(label_column)])
                return bool(to_numpy(is_empty(labels)).all())
        return False

    def _move_to_backup(self) -> None:
        stem, suffix = os.path.splitext(self._target)
        backup_url = f"{stem}.backup-{secrets.token_hex(4)}{suffix}"
        with location.translate_io_errors(backup_url, "write"):
            if location.is_remote(self.url):
                bucket, key = location.get_bucket(self.url)
                _, backup_key = location.get_bucket(backup_url)
                for file in self._list_files():
                    name = file.url.removeprefix(self.url)
                    bucket.rename(key + name, backup_key + name)
            else:
                os.rename(self._target, backup_url)
        warnings.warn(
            f"{self.url} has no recorded checksum, so edits cannot be ruled out; it was moved to "
            f"{backup_url}",
            DasklrrWarning,
            stacklevel=2,
        )

    def _make_error(self, reason: str) -> InputError:
        advice = "choose another --out"
        if location.get_suffix(self.url) in (".csv", ".parquet", ".xlsx"):
            advice = (
                "pass it as --labels with another --out (in a result table, first set the status "
                "of each corrected row to 'given', or the correction is ignored)"
            )
        return InputError(f"{self.url} {reason} or notes; {advice}, or remove it")


def _read_checksum(file: FileInfo) -> str:
    with location.translate_io_errors(file.url), location.open_file(file.url) as content:
        return compute_checksum(content)
