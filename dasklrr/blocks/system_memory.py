"""The memory limit and the peak memory of this process."""

import re
import runpy
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath


@cache
def get_system_memory() -> int:
    """Return the minimum of the physical memory, the cgroup limits and the resource limit."""
    return min([_read_dask_memory_limit(), *iter_cgroup_limits()])


def _read_dask_memory_limit() -> int:
    """Run `distributed.system` alone: importing its package would slow a small job's start."""
    package = find_spec("distributed")
    assert package is not None
    return runpy.run_path(str(Path(str(package.origin)).with_name("system.py")))["MEMORY_LIMIT"]


def iter_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, below the path `root`.

    Slurm and systemd set nested limits. Dask reads only the topmost, which a container sets.
    """
    membership, mount_point = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        group = PurePosixPath(path.lstrip("/"))
        for directory in (group, *group.parents):
            for file_name in file_names:
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((mount_point / controllers / directory / file_name).read_text())


def get_peak_memory() -> int:
    """Return the peak resident set size in bytes, or 0 if the system does not report it."""
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(match[1])
    return 0
