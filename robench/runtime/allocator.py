"""Tuning glibc's malloc, whose defaults make large CPU tensors slow to allocate and memory slow to return."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD = -1
"""The `mallopt` option for how much free memory the heap keeps. Its number is from glibc's malloc.h."""
M_MMAP_THRESHOLD = -3
"""The option for the size from which an allocation bypasses the heap."""
THRESHOLD_BYTES = 2**30
"""The value given to both, chosen to be above any one batch's activations."""


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Keep freed tensors' memory in the process, so that the next forward pass does not page-fault it in again.

    The setting is process-wide, so the command line calls this and the library does not.
    """
    if glibc := _glibc():
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            glibc.mallopt(option, THRESHOLD_BYTES)


def release_freed_memory() -> None:
    """Return unused heap pages to the system.

    Small results that outlive their batch fragment the heap, which would otherwise grow over a long run.
    """
    if glibc := _glibc():
        glibc.malloc_trim(0)
