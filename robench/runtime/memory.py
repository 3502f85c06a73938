"""Handling out-of-memory errors: retrying with smaller batches, or raising a short message."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
