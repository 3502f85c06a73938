"""Loading batches in worker processes, ahead of the device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robench.core.errors import RobenchError
from robench.data.images import ImageSet
from robench.runtime.devices import Runtime
from robench.runtime.workers import can_start_workers

Crop = Callable[[Image.Image | Tensor], Tensor]


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> None:
        self.function, self.arguments = function, arguments

    def __len__(self) -> int:
        return len(self.arguments)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.function(self.arguments[index])
        except RobenchError as error:  # raised in a worker, it would come back buried in a traceback
            return error


def _unchanged(value: Any) -> Any:
    return value


def in_workers(
    function: Callable[[Any], Any], arguments: Sequence[Any], workers: int, pin: bool = False
) -> Iterator[Any]:
    """`map`, in order, in `workers` processes that run a little ahead."""
    workers = min(workers, len(arguments))
    loader = DataLoader(
        _Calls(function, arguments),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers if workers and can_start_workers(function) else 0,
        pin_memory=pin,
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    for value in loader:
        if isinstance(value, RobenchError):
            raise value
        yield value


def on_device(load: Callable[[Any], Tensor], arguments: Sequence[Any], runtime: Runtime) -> Iterator[Tensor]:
    """`load` gives tensors on the CPU."""
    pinned = runtime.device.type == "cuda"
    for pixels in in_workers(load, arguments, runtime.workers, pinned):
        yield pixels.to(runtime.device, non_blocking=pinned)


def load_batch(images: ImageSet, crop: Crop, indices: Sequence[int]) -> Tensor:
    pixels = [crop(images.read(index)) for index in indices]
    if len(shapes := {tuple(image.shape[1:]) for image in pixels}) > 1:
        raise RobenchError(f"The images come in several sizes, {sorted(shapes)[:3]}. Resize them, or pass PIL images.")
    return torch.stack(pixels)


def batch_ranges(count: int, batch_size: int) -> list[range]:
    return [range(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
