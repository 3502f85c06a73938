"""Random numbers that belong to an image, whatever batch it is in."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Draws:
    """One generator per image, on the images' device. Each method returns [images, *shape]."""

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
            self._generators = [torch.Generator(self.device).manual_seed(seed) for seed in self.seeds]
        values = torch.empty(len(self.seeds), *shape, device=self.device)
        for row, generator in zip(values, self._generators, strict=True):
            fill(row, generator=generator)
        return values
