"""The private scratch directory of a local cluster."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask.config
import locket

from dasklrr.blocks.dask_config import get_temporary_directory

_PREFIX = "dasklrr-workers-"


@contextmanager
def use_private_scratch_directory() -> Iterator[None]:
    """Set Dask's `temporary-directory` to a new subdirectory of mode 0700, and remove it on exit.

    Dask's default is shared between users, and workers import modules from below it.
    """
    parent = Path(get_temporary_directory())
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True) as directory:
        _remove_stale_directories(parent, Path(directory).stat().st_uid)
        with (
            locket.lock_file(f"{directory}/lock"),
            dask.config.set({"temporary-directory": directory}),
        ):
            yield


def _remove_stale_directories(parent: Path, user_id: int) -> None:
    """Remove the scratch directories in `parent` that killed jobs of `user_id` left unlocked."""
    # Dask creates its subdirectory after the lock is taken, so a job that is starting is skipped.
    for workspace in parent.glob(f"{_PREFIX}*/dask-scratch-space"):
        directory = workspace.parent
        with suppress(OSError, locket.LockError):
            if directory.lstat().st_uid == user_id:
                with locket.lock_file(str(directory / "lock"), timeout=0):
                    shutil.rmtree(directory)
