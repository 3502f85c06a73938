"""Going on with fewer images when memory runs out, or else saying so."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from robench.core.device_errors import is_out_of_memory
from robench.core.errors import RobenchError, first_line
from robench.runtime.ranks import world_size

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")


def halving_batches(work: Callable[[int], Outcome], batch_size: int) -> Outcome:
    """`work(batch_size)`, tried again with half the batch size for as long as it runs out of memory."""
    while True:
        try:
            return work(batch_size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # The other ranks have not run out, and would not start again.
            if batch_size == 1 or world_size() > 1:
                remedy = "a larger device" if batch_size == 1 else "a smaller `batch_size=`"
                raise RobenchError(
                    f"Out of memory at batch size {batch_size}: {_cause(error)}.\nFinished work is kept; use {remedy}."
                ) from error
        batch_size //= 2
        log.warning("Out of memory: going on with batch size %d.", batch_size)
        release_device_memory()


def release_device_memory() -> None:
    """Free what a failed pass held, and hand it back to the driver, from which cuBLAS and cuDNN allocate."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """For work that no smaller batch would help, such as moving the weights to the device."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RobenchError(
            f"Out of memory: {_cause(error)}.\nFinished work is kept; free the device, or choose another `device=`."
        ) from error


def _cause(error: BaseException) -> str:
    """torch's message goes on for a paragraph."""
    return ". ".join(first_line(error).split(". ")[:2])[:160].rstrip(".")
