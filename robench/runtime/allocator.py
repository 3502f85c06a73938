"""Steering glibc's allocator, whose defaults suit neither the speed nor the size of large CPU tensors."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Stop handing each large tensor back to the kernel, only to fault it in again on the next pass.

    This holds for the whole process, so commands call it and the library does not.
    """
    if glibc := _glibc():
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            glibc.mallopt(option, 2**30)


def release_freed_memory() -> None:
    """Small results that outlive a batch strand the gaps between them, which would add up over a long run."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
