"""Loading batches in worker processes, while the device works on earlier ones."""

import math
import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robench.core.errors import RobenchError, first_line
from robench.data.images import ImageSet
from robench.runtime.cores import can_start_workers
from robench.runtime.devices import Runtime, made_current

Crop = Callable[[Image.Image | Tensor], Tensor]
"""Turns one image as it was read into a tensor [C, H, W] for the batch."""

SHARED_MEMORY = Path("/dev/shm")
BATCHES_PER_WORKER = 2
"""How many batches each worker prefetches. It is the DataLoader's default."""


@dataclass(frozen=True)
class _SentByPipe:
    """Wraps a tensor so that a worker sends it through its pipe, and not through shared memory.

    It unpickles as the tensor.
    """

    tensor: Tensor

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[object]]:
        return torch.from_numpy, (self.tensor.numpy(),)


class _FunctionCalls(Dataset):
    """A Dataset whose item `i` is `function(arguments[i])`."""

    def __init__(self, function: Callable[[Any], Any], arguments: Sequence[Any], max_shared_bytes: float) -> None:
        self.function = function
        self.arguments = arguments
        self.max_shared_bytes = max_shared_bytes

    def __len__(self) -> int:
        return len(self.arguments)

    def __getitem__(self, index: int) -> Any:
        try:
            value = self.function(self.arguments[index])
        except RobenchError as error:  # raised in a worker, it would come back buried in a traceback
            return error
        if isinstance(value, Tensor) and value.nbytes > self.max_shared_bytes:
            return _SentByPipe(value)
        return value


def _unchanged(value: Any) -> Any:
    return value


def _shared_bytes_per_batch(workers: int) -> float:
    """The most shared memory that one batch may take.

    A container often has only 64 MB, and kills a worker that needs more.
    """
    if not workers or not SHARED_MEMORY.is_dir():
        return math.inf
    loaders = 2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # each rank may train and validate
    return shutil.disk_usage(SHARED_MEMORY).free / (loaders * BATCHES_PER_WORKER * (workers + 1))


def in_workers(
    function: Callable[[Any], Any], arguments: Sequence[Any], workers: int, pin: bool = False
) -> Iterator[Any]:
    """Yield `function(argument)` for each argument in order, computed ahead in `workers` processes."""
    workers = min(workers, len(arguments))
    if workers and not can_start_workers(function):
        workers = 0
    loader = DataLoader(
        _FunctionCalls(function, arguments, _shared_bytes_per_batch(workers)),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    try:
        for value in loader:
            if isinstance(value, RobenchError):
                raise value
            yield value
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise RobenchError(
            f"A process that loads images has died: {first_line(error.__cause__ or error)[:120]}\n"
            "The usual cause is a lack of memory. Finished work is kept; go on with fewer `workers=`."
        ) from error


def on_device(
    load: Callable[[Any], Tensor], arguments: Sequence[Any], runtime: Runtime, *, thread_safe: bool = False
) -> Generator[Tensor, None, None]:
    """Yield `load(argument)` for each argument, moved from the CPU to the runtime's device.

    With a GPU and no workers, a `thread_safe` function still loads one batch ahead, in a thread.
    """
    pinned = runtime.device.type == "cuda"
    if pinned and thread_safe and not runtime.workers:
        batches = _prefetch_in_thread(load, arguments, runtime.device)
    else:
        batches = in_workers(load, arguments, runtime.workers, pinned)
    for pixels in batches:
        yield pixels.to(runtime.device, non_blocking=pinned)


def _prefetch_in_thread(
    load: Callable[[Any], Tensor], arguments: Sequence[Any], device: torch.device
) -> Iterator[Tensor]:
    def load_pinned(argument: Any) -> Tensor:
        with made_current(device):
            return load(argument).pin_memory()

    with ThreadPoolExecutor(1, "loader") as thread:
        started = [thread.submit(load_pinned, argument) for argument in arguments[:1]]
        for argument in arguments[1:]:
            started.append(thread.submit(load_pinned, argument))
            yield started.pop(0).result()
        yield from (last.result() for last in started)


def load_batch(images: ImageSet, crop: Crop, indices: Sequence[int]) -> Tensor:
    """Read and crop the images at `indices`, and stack them as [B, C, H, W]."""
    pixels = [crop(images.read(index)) for index in indices]
    if len(shapes := {tuple(image.shape[1:]) for image in pixels}) > 1:
        raise RobenchError(f"The images come in several sizes, {sorted(shapes)[:3]}. Resize them, or pass PIL images.")
    return torch.stack(pixels)


def batch_ranges(count: int, batch_size: int) -> list[range]:
    """Split the indices below `count` into consecutive batches."""
    return [range(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
