"""Hidden directories beside an output, for data that is incomplete or temporary.

A killed job cannot clean up, so later jobs that write to the same directory delete its staging.
On disk the owner holds a file lock, which the kernel releases when it dies. Object storage has no
locks, so there the directory's name identifies the owner's host and process.
"""

import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import locket
import psutil

from dasklrr.errors import DasklrrError
from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.permissions import Permissions, get_inherited_mode

# A job on another host counts as dead after this long without a write. It exceeds the 12 hours
# for which deploy/slurm.py waits for workers.
REMOTE_EXPIRY_SECONDS = 24 * 3600
_LOCAL_NAME = re.compile(r"\.dasklrr-[0-9a-f]{12}\.partial")
_REMOTE_PARENT = ".dasklrr.partial"
_REMOTE_NAME = re.compile(r"(?P<host_id>[0-9a-f]{12})-(?P<pid>\d+)-[0-9a-f]{12}")


@contextmanager
def create_staging_directory(url: str, permissions: Permissions) -> Iterator[str]:
    """Yield an empty directory beside `url`, bounded by `permissions`, and delete it afterwards.

    On disk it is on the file system of `url`, so that it or its files can be renamed to `url`.
    """
    parent, token = get_parent(url), secrets.token_hex(6)
    with ExitStack() as cleanup:
        if location.is_remote(url):
            directory = f"{parent}/{_REMOTE_PARENT}/{_get_host_id()}-{os.getpid()}-{token}"
            cleanup.callback(_remove_remote_directory, directory)
        else:
            root = f"{parent}/.dasklrr-{token}.partial"
            cleanup.callback(shutil.rmtree, root, ignore_errors=True)
            with location.translate_io_errors(url, "write"):
                permissions.make_directory(root)
                with suppress(OSError):  # without lock support, no other job deletes it either
                    cleanup.enter_context(locket.lock_file(f"{root}/lock"))
                os.mkdir(directory := f"{root}/data", get_inherited_mode(root))
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)  # before unlocking
        yield directory


def remove_abandoned_staging(url: str) -> None:
    """Delete the staging directories of dead jobs beside `url`, ignoring errors."""
    parent = get_parent(url)
    with suppress(DasklrrError, OSError):
        if location.is_remote(url):
            _remove_abandoned_remote(f"{parent}/{_REMOTE_PARENT}")
            return
        for name in filter(_LOCAL_NAME.fullmatch, os.listdir(parent)):
            root = f"{parent}/{name}"
            # The owner creates "data" after it has acquired the lock.
            if os.path.isdir(f"{root}/data") and not os.path.islink(root):
                with suppress(locket.LockError, OSError):
                    with locket.lock_file(f"{root}/lock", timeout=0):
                        shutil.rmtree(f"{root}/data")
                    shutil.rmtree(root)


def get_parent(url: str) -> str:
    """Return the directory that holds `url`, after following symbolic links."""
    if location.is_remote(url):
        return url.rpartition("/")[0]
    return os.path.dirname(os.path.realpath(url))


def _remove_abandoned_remote(parent: str) -> None:
    last_write_ns = defaultdict[str, int](int)
    for file in location.list_files(parent):
        name = file.url.removeprefix(f"{parent}/").partition("/")[0]
        last_write_ns[name] = max(last_write_ns[name], file.mtime_ns)
    for name, mtime_ns in last_write_ns.items():
        if not (match := _REMOTE_NAME.fullmatch(name)):
            continue
        if match["host_id"] == _get_host_id():
            is_abandoned = not _is_running(int(match["pid"]))
        else:
            is_abandoned = time.time() - mtime_ns / 1e9 > REMOTE_EXPIRY_SECONDS
        if is_abandoned:
            _remove_remote_directory(f"{parent}/{name}")


def _remove_remote_directory(url: str) -> None:
    with suppress(DasklrrError):  # a later job retries
        StorageDirectory(url).remove()


def _get_host_id() -> str:
    """Return an id that is shared only by processes that see the same process ids."""
    first_process_start = None  # differs between containers, and between boots
    with suppress(psutil.Error):
        first_process_start = psutil.Process(1).create_time()
    return hashlib.sha256(f"{socket.gethostname()} {first_process_start}".encode()).hexdigest()[:12]


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
