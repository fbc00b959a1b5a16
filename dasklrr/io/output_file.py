"""A validated `--out`, and the replacement of its content by a single file."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.overwriting import OverwriteGuard, compute_checksum
from dasklrr.io.permissions import Permissions, create_file, get_inherited_mode
from dasklrr.io.staging import create_staging_directory, remove_abandoned_staging
from dasklrr.io.table_parts import delete_files, list_parts, replace_path


class Output:
    """The resolved output `url` of a job on `inputs`. Construction validates it.

    It must be writable, distinct from every input, and absent or unedited. `options` are those
    with which the job reads label files.
    """

    def __init__(self, url: str, inputs: Iterable[Location | None], options: ReadOptions) -> None:
        sources = [location.resolve_location(path) for path in inputs if path is not None]
        for source in sources:
            if location.is_overlapping(url, source):
                raise InputError(
                    f"writing {url} would change the input {source}; choose another --out"
                )
        self.url, self.permissions = url, Permissions.from_inputs(sources, url)
        self.guard = OverwriteGuard(url, options, self.permissions)
        remove_abandoned_staging(url)
        location.check_writable(url, allow_directory=bool(self._list_parts()))
        self.guard.check_replaceable()

    @contextmanager
    def open_writer(self) -> Iterator[IO[bytes]]:
        """Yield a file that replaces the output if the block succeeds and the guard permits."""
        if location.is_remote(self.url):
            with location.open_atomic_writer(self.url) as file:
                yield file
                self.guard.prepare_replacement([compute_checksum(file)])
                old_parts = self._list_parts()
            delete_files(self.url, old_parts)  # the new object already shadows them
            return
        with (
            create_staging_directory(self.url, self.permissions) as directory,
            location.translate_write_errors(self.url),
        ):
            with create_file(path := f"{directory}/output") as file:
                with suppress(FileNotFoundError):  # keep the old mode, within the bound
                    old_mode = stat.S_IMODE(os.stat(self.url).st_mode)
                    os.chmod(path, old_mode & 0o666 & get_inherited_mode(directory))
                yield file
                file.flush()
                os.fsync(file.fileno())
                checksum = compute_checksum(file)
            self._list_parts()  # raises if other files have been added
            self.guard.prepare_replacement([checksum])
            replace_path(path, self.url, f"{directory}/replaced")

    def _list_parts(self) -> list[str]:
        return list_parts(self.url) if location.get_suffix(self.url) == ".parquet" else []
