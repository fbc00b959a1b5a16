"""A table as a directory of Parquet parts, which tasks write to staging before a commit.

Parts are identified by name. No other file is ever deleted or moved.
"""

import os
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dasklrr.errors import DasklrrError, InputError
from dasklrr.io import location
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.overwriting import CONCURRENT_REQUESTS, UNFINISHED_MARKER, OverwriteGuard
from dasklrr.io.permissions import Permissions
from dasklrr.io.staging import create_staging_directory

_PART_NAME = re.compile(rf"dasklrr-[0-9a-f]{{12}}-\d+\.parquet|{re.escape(UNFINISHED_MARKER)}")


def list_parts(url: str) -> list[str]:
    """Return the names of the parts at `url`. Any other file there raises `InputError`."""
    names = []
    if location.is_remote(url):
        names = [file.url[len(url) + 1 :] for file in location.list_files(url)]
    elif os.path.isdir(url):
        with location.translate_io_errors(url):
            names = [name for name in os.listdir(url) if not location.is_ignored_file(name)]
        if not os.access(url, os.W_OK | os.X_OK):
            raise InputError(f"{url} is read-only; choose another --out")
    if foreign_names := sorted(name for name in names if name and not _PART_NAME.fullmatch(name)):
        raise InputError(
            f"{url} is a directory with files that dasklrr did not write: "
            f"{format_truncated_list(foreign_names)}; choose another --out, or move them"
        )
    return list(filter(None, names))


@dataclass(frozen=True)
class PartStaging:
    """The staging `directory` for the new parts of the table `url`. Tasks can pickle it.

    `token` is random, and makes the part names unique to this job.
    """

    url: str
    directory: str
    token: str

    def get_part_url(self, index: int) -> str:
        """Return the staging URL of part `index`. Part names sort by index."""
        if not (location.is_remote(self.url) or os.path.isdir(self.directory)):
            raise InputError(f"a worker cannot access the directory of {self.url}; mount it on all")
        return f"{self.directory}/{self._get_part_name(index)}"

    def write_probe(self) -> str | None:
        """Write a probe file from this process; return its name, or None on failure."""
        with suppress(DasklrrError):
            url = self.get_part_url(secrets.randbits(48))
            with location.open_atomic_writer(url) as file:
                file.write(b"probe")
            return url.rpartition("/")[2]
        return None

    def verify_probes(self, probe_names: Collection[str | None]) -> bool:
        """Delete the probe files; return whether that worked and all `probe_names` existed."""
        with suppress(DasklrrError):
            staged_names = StorageDirectory(self.directory).list_names()
            delete_files(self.directory, staged_names)
            return set(probe_names) <= set(staged_names)
        return False

    def commit_parts(self, checksums: Sequence[str], guard: OverwriteGuard) -> None:
        """Replace the table by the parts with these `checksums`, if `guard` permits."""
        names = list(map(self._get_part_name, range(len(checksums))))
        staged_names = set(StorageDirectory(self.directory).list_names())
        if missing := format_truncated_list([name for name in names if name not in staged_names]):
            raise InputError(f"cannot write {self.url}: the staged parts {missing} are missing")
        with location.translate_io_errors(self.url, "write"):
            list_parts(self.url)  # raises if other files have been added
            guard.prepare_replacement(checksums)
            if location.is_remote(self.url):
                self._copy_remote_parts(names)
            else:  # a killed worker leaves an incomplete part
                delete_files(self.directory, set(os.listdir(self.directory)) - set(names))
                replace_path(self.directory, self.url, f"{self.directory}.replaced")

    def _copy_remote_parts(self, names: Sequence[str]) -> None:
        bucket, key = location.get_bucket(self.url)
        _, source = location.get_bucket(self.directory)
        old_names = set(list_parts(self.url))  # listed first, to exclude another job's new parts
        notice = b"This table is being replaced, or its job has failed.\n"
        bucket.put(f"{key}/{UNFINISHED_MARKER}", notice)
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            list(pool.map(lambda name: bucket.copy(f"{source}/{name}", f"{key}/{name}"), names))
        with suppress(FileNotFoundError):
            bucket.delete(key)  # a single-file table would shadow the directory
        delete_files(self.url, old_names - {UNFINISHED_MARKER})
        if set(list_parts(self.url)) - {UNFINISHED_MARKER} != set(names):
            raise InputError(f"another job is writing {self.url}; give each job its own --out")
        delete_files(self.url, [UNFINISHED_MARKER])

    def _get_part_name(self, index: int) -> str:
        return f"dasklrr-{self.token}-{index:08}.parquet"


@contextmanager
def open_part_staging(url: str, permissions: Permissions) -> Iterator[PartStaging]:
    """Yield an empty directory beside the table `url`, with access bounded by `permissions`."""
    with create_staging_directory(url, permissions) as directory:
        yield PartStaging(url, directory, secrets.token_hex(6))


def replace_path(source: str, target: str, backup_path: str) -> None:
    """Rename the file or directory `source` to `target`, following a symbolic link there.

    Only a file replaces a file atomically. Otherwise `target` is first renamed to `backup_path`.
    """
    target = os.path.realpath(target)
    if not (os.path.isdir(source) or os.path.isdir(target)):
        os.replace(source, target)
        return
    try:
        with suppress(FileNotFoundError):
            os.rename(target, backup_path)
        os.rename(source, target)
    except BaseException:
        with suppress(OSError):
            os.rename(backup_path, target)
        raise


def delete_files(directory: str, names: Collection[str]) -> None:
    """Delete the files `names` from `directory`."""
    with location.translate_io_errors(directory, "delete from"):
        if not location.is_remote(directory):
            for name in names:
                os.unlink(f"{directory}/{name}")
        elif names:
            bucket, key = location.get_bucket(directory)
            bucket.delete([f"{key}/{name}" for name in names])
