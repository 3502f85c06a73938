"""Random numbers that belong to an image, whatever batch it is in and whatever device it is on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from robench.runtime.cores import MOST_THREADS, map_on_cores

VALUES_PER_THREAD = 2**18


class Draws:
    """One generator per image. They are the CPU's, since a GPU's give other numbers. Each draw is [images, *shape]."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.seeds, self.device = seeds, device
        self._generators: list[torch.Generator] = []

    def uniform(self, *shape: int) -> Tensor:
        """In [0, 1)."""
        return self._draw(Tensor.uniform_, shape)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(Tensor.normal_, shape)

    def _draw(self, fill: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        if not self._generators:
            self._generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        pinned = self.device.type == "cuda"
        values = torch.empty(len(self.seeds), *shape, device="cpu", pin_memory=pinned)
        rows = list(zip(values, self._generators, strict=True))
        # On a CPU, other images keep the other cores busy.
        parts = min(MOST_THREADS, 1 + values.numel() // VALUES_PER_THREAD) if pinned else 1
        map_on_cores(
            lambda part: [fill(row, generator=generator) for row, generator in rows[part::parts]], range(parts)
        )
        return values.to(self.device, non_blocking=pinned)
