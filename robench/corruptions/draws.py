"""Per-image random numbers, which do not depend on the image's batch or device."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robench.core.hashing import derive_seed
from robench.runtime.cores import MAX_THREADS, map_on_cores

VALUES_PER_THREAD = 2**18
"""When drawing for a GPU, one more thread is used for every so many values."""


class DrawRequest(NamedTuple):
    """A request for one random tensor of `shape` for each image."""

    fill: Callable[..., Tensor]
    """The in-place sampler, such as `Tensor.normal_`."""
    shape: tuple[int, ...]


class Draws:
    """A source of random numbers for a batch, with one seeded generator for each image.

    The generators run on the CPU, because a GPU's give other numbers for the same seed.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.seeds = seeds
        self.device = device
        self._is_for_gpu = device.type == "cuda"
        self._generators: list[torch.Generator] = []

    def uniform(self, *shape: int) -> Tensor:
        """Uniform values in [0, 1), as [images, *shape] on the device."""
        return self.on_host(DrawRequest(Tensor.uniform_, shape)).to(self.device, non_blocking=self._is_for_gpu)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values, as [images, *shape] on the device."""
        return self.on_host(DrawRequest(Tensor.normal_, shape)).to(self.device, non_blocking=self._is_for_gpu)

    def on_host(self, request: DrawRequest) -> Tensor:
        """Draw the requested values into a CPU tensor [images, *shape]."""
        if not self._generators:
            self._generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        values = self.new_buffer(request)
        # When the corruption runs on the CPU, other chunks of the batch already keep the cores busy.
        threads = min(MAX_THREADS, 1 + values.numel() // VALUES_PER_THREAD) if self._is_for_gpu else 1

        def fill_share(first: int) -> None:
            fill_rows(request, values[first::threads], self._generators[first::threads])

        map_on_cores(fill_share, range(threads))
        return values

    def new_buffer(self, request: DrawRequest) -> Tensor:
        """An empty CPU tensor for a request's values, pinned if they go to a GPU."""
        return torch.empty(len(self.seeds), *request.shape, device="cpu", pin_memory=self._is_for_gpu)


def fill_rows(request: DrawRequest, values: Tensor, generators: Sequence[torch.Generator]) -> None:
    """Fill each row of `values` from its own generator."""
    with torch.inference_mode():  # `values` may be an inference tensor that another thread made
        for row, generator in zip(values, generators, strict=True):
            request.fill(row, generator=generator)


def image_seeds(seed: int, corruption: str, severity: int, ids: Iterable[object]) -> list[int]:
    """One seed for each image id, specific to the corruption and the severity."""
    return [derive_seed(seed, corruption, int(severity), str(key)) for key in ids]
