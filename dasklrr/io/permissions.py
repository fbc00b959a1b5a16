"""POSIX permissions for stores and outputs, derived from those of a job's inputs."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Self

from dasklrr.io.urls import is_remote


@dataclass(frozen=True)
class Permissions:
    """An upper bound on access, applied in addition to the umask.

    `mask` holds the mode bits that may be set. With a `group_id`, group bits may be set only on
    files of that group.
    """

    mask: int = 0o777
    group_id: int | None = None

    @classmethod
    def from_inputs(cls, inputs: Iterable[str], target: str) -> Self:
        """Return the bound for the output `target`: only users who can read it and all `inputs`.

        Remote URLs are ignored. A directory above an input counts unless it holds `target` too.
        """
        group_ids, paths = set(), [url for url in inputs if not is_remote(url)]
        parents = {parent for path in paths for parent in Path(path).resolve().parents}
        parents -= set(Path(target).resolve().parents)
        related_paths = [path for path in (target, *parents) if os.path.exists(path)]
        try:
            for status in chain(map(os.stat, related_paths), _iter_tree_stats(paths)):
                other_bit = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
                if not status.st_mode & other_bit << 3:
                    return cls(0o700)
                if not status.st_mode & other_bit:
                    group_ids.add(status.st_gid)
        except OSError:  # the mode is unknown, so assume the most restrictive one
            return cls(0o700)
        if len(group_ids) > 1:
            return cls(0o700)
        return cls(0o770, group_ids.pop()) if group_ids else cls()

    def make_directory(self, path: str) -> None:
        """Create the directory `path` and its parents. Files created in it inherit its group."""
        os.makedirs(path, self.mask, exist_ok=True)
        self.restrict_tree(path)

    def restrict_tree(self, path: str) -> None:
        """Remove excess access from `path` and, if it had any, from everything below it."""
        if self._restrict_path(path):
            for directory, subdirectories, files in os.walk(path):
                for name in (*subdirectories, *files):
                    # A concurrent job may delete or own an entry; `path` already protects it.
                    with suppress(FileNotFoundError, PermissionError):
                        self._restrict_path(os.path.join(directory, name), follow_symlinks=False)

    def _restrict_path(self, path: str, *, follow_symlinks: bool = True) -> bool:
        """Apply the bound to one file or directory, and return whether that changed it."""
        status = os.stat(path, follow_symlinks=follow_symlinks)
        if stat.S_ISLNK(status.st_mode):
            return False
        old_mode = stat.S_IMODE(status.st_mode)
        mode = old_mode & (self.mask | ~0o777)
        has_wrong_group = bool(mode & 0o070) and self.group_id not in (None, status.st_gid)
        if has_wrong_group:
            assert self.group_id is not None
            try:
                os.chown(path, -1, self.group_id)
                mode |= stat.S_ISGID if stat.S_ISDIR(status.st_mode) else 0
            except OSError:  # this user is not a member of that group
                mode &= ~0o070
        if mode != old_mode:
            os.chmod(path, mode)
        return has_wrong_group or mode != old_mode


def get_inherited_mode(directory: str) -> int:
    """Return the mode for a new entry of `directory`: no access for users who cannot enter it."""
    mode = os.stat(directory).st_mode
    return 0o700 | (0o070 if mode & stat.S_IXGRP else 0) | (0o007 if mode & stat.S_IXOTH else 0)


def create_file(path: str) -> IO[bytes]:
    """Create and open the new file `path`, with the mode inherited from its directory."""
    mode = get_inherited_mode(os.path.dirname(path)) & 0o666
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))


def _iter_tree_stats(paths: Iterable[str]) -> Iterator[os.stat_result]:
    """Yield the status of each existing path and of everything below it."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield (status := os.stat(path))
            if stat.S_ISDIR(status.st_mode):
                yield from _iter_tree_stats(f"{path}/{name}" for name in os.listdir(path))
