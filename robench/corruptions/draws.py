"""Random numbers that belong to an image, whatever batch it is in and whatever device it is on."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robench.core.hashing import derive_seed
from robench.runtime.cores import MOST_THREADS, map_on_cores

VALUES_PER_THREAD = 2**18


class Request(NamedTuple):
    """One draw for each image."""

    fill: Callable[..., Tensor]
    """Such as `Tensor.normal_`."""
    shape: tuple[int, ...]


class Draws:
    """One generator per image. They are the CPU's, since a GPU's give other numbers. Each draw is [images, *shape]."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.seeds, self.device = seeds, device
        self._for_gpu = device.type == "cuda"
        self._generators: list[torch.Generator] = []

    def uniform(self, *shape: int) -> Tensor:
        """In [0, 1)."""
        return self.on_host(Request(Tensor.uniform_, shape)).to(self.device, non_blocking=self._for_gpu)

    def normal(self, *shape: int) -> Tensor:
        return self.on_host(Request(Tensor.normal_, shape)).to(self.device, non_blocking=self._for_gpu)

    def on_host(self, request: Request) -> Tensor:
        if not self._generators:
            self._generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        values = self.new_buffer(request)
        # On a CPU, other images keep the other cores busy.
        parts = min(MOST_THREADS, 1 + values.numel() // VALUES_PER_THREAD) if self._for_gpu else 1
        map_on_cores(lambda part: fill_rows(request, values[part::parts], self._generators[part::parts]), range(parts))
        return values

    def new_buffer(self, request: Request) -> Tensor:
        return torch.empty(len(self.seeds), *request.shape, device="cpu", pin_memory=self._for_gpu)


def fill_rows(request: Request, values: Tensor, generators: Sequence[torch.Generator]) -> None:
    with torch.inference_mode():  # in which `values` may have been made, on another thread
        for row, generator in zip(values, generators, strict=True):
            request.fill(row, generator=generator)


def image_seeds(seed: int, corruption: str, severity: int, ids: Iterable[object]) -> list[int]:
    return [derive_seed(seed, corruption, int(severity), str(key)) for key in ids]
