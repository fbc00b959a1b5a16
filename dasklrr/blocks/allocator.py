"""Tuning of glibc's allocator, so that kernels reuse their temporary buffers."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def configure_allocator() -> None:
    """Let glibc reuse buffers of up to 2 MB, and retain at most 32 MB of them per thread.

    Dask starts workers with MALLOC_TRIM_THRESHOLD_ set, so every tile of a kernel is mapped,
    zeroed and unmapped again. Blocks are larger, and are still released as soon as they are freed.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**21)
        mallopt(M_TRIM_THRESHOLD, 2**25)
