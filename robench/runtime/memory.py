"""Running out of memory, and giving it back."""

import ctypes
import gc
import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from robench.core.errors import RobenchError, first_line, is_out_of_memory
from robench.runtime.ranks import world_size

log = logging.getLogger(__name__)


Output = TypeVar("Output")


def halving_batches(work: Callable[[int], Output], batch_size: int) -> Output:
    """Call `work(batch_size)`, and retry with half the batch size each time it runs out of memory."""
    while True:
        try:
            return work(batch_size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # With several ranks a retry would deadlock, since the others carry on with the old batches.
            if batch_size == 1 or world_size() > 1:
                remedy = "a larger device" if batch_size == 1 else "a smaller `batch_size=`"
                raise RobenchError(
                    f"Out of memory at batch size {batch_size}: {_cause(error)}.\nFinished work is kept; use {remedy}."
                ) from error
        batch_size //= 2
        log.warning("Out of memory: going on with batch size %d.", batch_size)
        release_device_memory()


def release_device_memory() -> None:
    """Free a failed pass's tensors and torch's cache, since cuBLAS and cuDNN allocate from the driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn an out-of-memory error into a RobenchError, where no smaller batch would help, as in loading weights."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RobenchError(
            f"Out of memory: {_cause(error)}.\nFinished work is kept; free the device, or choose another `device=`."
        ) from error


def _cause(error: BaseException) -> str:
    """The first two sentences of torch's message, which goes on for a paragraph."""
    return ". ".join(first_line(error).split(". ")[:2])[:160].rstrip(".")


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
