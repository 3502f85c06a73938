"""Loading batches in worker processes while the device works on earlier ones, and a cache of decoded images."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robench.core.errors import RobenchError, first_line
from robench.core.files import cached
from robench.core.hashing import digest
from robench.core.progress import progress
from robench.data.images import ImageSet, Reader
from robench.runtime.cores import can_start_workers
from robench.runtime.devices import Runtime, made_current

log = logging.getLogger(__name__)


Crop = Callable[[Image.Image | Tensor], Tensor]
"""Turns one image as it was read into a tensor [C, H, W] for the batch."""

CACHE_FORMAT = 1
CACHE_CHUNK = 256
"""The number of images that a worker shrinks at a time."""
CACHE_SCHEMA = pa.schema([("size_and_pixels", pa.large_binary())])
SHARED_MEMORY = Path("/dev/shm")
BATCHES_PER_WORKER = 2
"""How many batches each worker prefetches. It is the DataLoader's default."""


def load_batch(images: ImageSet, crop: Crop, indices: Sequence[int]) -> Tensor:
    """Read and crop the images at `indices`, and stack them as [B, C, H, W]."""
    pixels = images.reader.map(crop, [images.sources[index] for index in indices])
    if len(shapes := {tuple(image.shape[1:]) for image in pixels}) > 1:
        raise RobenchError(f"The images come in several sizes, {sorted(shapes)[:3]}. Resize them, or pass PIL images.")
    return torch.stack(pixels)


def batch_ranges(count: int, batch_size: int) -> list[range]:
    """Split the indices below `count` into consecutive batches."""
    return [range(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]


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


class CacheReader(Reader):
    """Reads images by their number from a cache file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.column = pa.ipc.open_file(pa.memory_map(str(path))).read_all()["size_and_pixels"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CacheReader, (self.path,)  # a worker maps the file anew, and copies nothing

    def content(self, source: int) -> bytes:
        return bytes(self.column[source].as_py())

    def read(self, source: int) -> Image.Image:
        content = self.content(source)
        width, height = np.frombuffer(content[:8], np.uint32).tolist()
        return Image.frombytes("RGB", (width, height), content[8:])


def presized(images: ImageSet, side: int, folder: Path, workers: int) -> ImageSet:
    """The same images with the shorter side at most `side`, from a cache in `folder` that is built on first use."""

    def write(path: Path) -> None:
        with pa.ipc.new_file(str(path), CACHE_SCHEMA) as file, progress(len(images), "decoding", "image") as bar:
            for chunk in in_workers(partial(_shrink, images, side), batch_ranges(len(images), CACHE_CHUNK), workers):
                file.write_batch(pa.record_batch([chunk], CACHE_SCHEMA))
                bar.update(len(chunk))

    path = cached(folder / f"{digest(CACHE_FORMAT, images.stamp, side)}.arrow", write)
    return replace(images, sources=range(len(images)), reader=CacheReader(path))


def _shrink(images: ImageSet, side: int, indices: range) -> list[bytes]:
    """Encode each image as its width and height, followed by its RGB bytes."""
    encoded = []
    for index in indices:
        image = images.picture(index)
        if (scale := side / min(image.size)) < 1:
            image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        encoded.append(np.array(image.size, np.uint32).tobytes() + image.tobytes())
    return encoded
