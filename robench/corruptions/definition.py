"""What a corruption is, and the registry of them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robench.core.registry import Registry
from robench.corruptions.draws import Draws
from robench.corruptions.flavors import FLAVORS, Flavor
from robench.runtime.cores import map_on_cores
from robench.runtime.exactness import true_float32

# From uint8 images [B, 3, H, W], the constants of one severity and their draws, to values on the same scale.
Kernel = Callable[[Tensor, Any, Draws], Tensor]
Finish = Callable[[Tensor], Tensor]

MOST_GPU_VALUES = 2**27
"""In one group, so that memory stays bounded. That is 891 images of 224 px."""


@dataclass(frozen=True)
class Corruption:
    name: str
    kernel: Kernel
    constants: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For each flavor, five. Without any, the kernel gets the severity itself."""
    version: int = 1
    """Raise it when its images are corrected."""
    user_code: Callable[..., object] | None = None
    files: Callable[[], Sequence[Path]] = tuple
    """The source files of `user_code`."""
    any_group: int = 0
    """If it rounds alike for any number of images, as FFTs and dense products need not: the fastest number on a CPU."""

    def values(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor = FLAVORS["imagenet-c"]) -> Tensor:
        return self.kernel(
            images, self.constants[flavor.constants][severity - 1] if self.constants else severity, draws
        )

    def apply(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor, finish: Finish) -> Tensor:
        if self.user_code:  # it need not be thread-safe, and should see no padding
            return finish(self.kernel(images, severity, draws))
        with true_float32():
            if images.is_cuda:
                return self._on_gpu(images, severity, draws, flavor, finish)
            # MPS lacks kernels for several of the steps.
            return self._on_cpu(images.cpu(), severity, list(draws.seeds), flavor, finish).to(images.device)

    def _on_gpu(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor, finish: Finish) -> Tensor:
        """The whole batch at once, so that the number of launches does not grow with it."""
        size = largest_gpu_group(*images.shape[2:])
        if len(images) <= size:
            return finish(self._bytes(images, severity, draws, flavor))
        groups = (slice(start, start + size) for start in range(0, len(images), size))
        return torch.cat(
            [
                self._on_gpu(images[group], severity, Draws(draws.seeds[group], images.device), flavor, finish)
                for group in groups
            ]
        )

    def _on_cpu(self, images: Tensor, severity: int, seeds: list[int], flavor: Flavor, finish: Finish) -> Tensor:
        """In groups that fit the cache. They are padded to one size, since kernels may round otherwise at another."""
        size, count = flavor.cpu_group, len(images)
        if self.any_group:
            size = max(size, self.any_group)
        elif padding := -count % size:
            images, seeds = torch.cat([images, images[:1].expand(padding, -1, -1, -1)]), seeds + [0] * padding

        def group(start: int) -> Tensor:
            draws = Draws(seeds[start : start + size], images.device)
            return finish(self._bytes(images[start : start + size], severity, draws, flavor)[: count - start])

        return torch.cat(map_on_cores(group, range(0, len(images), size)))

    def _bytes(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return truncate(self.values(images.contiguous(), severity, draws, flavor))


def largest_gpu_group(height: int, width: int) -> int:
    return max(1, MOST_GPU_VALUES // (3 * height * width))


CORRUPTIONS: Registry[Corruption] = Registry("corruption", "robench.corruptions.built_in")


def corruption(version: int = 1, any_group: int = 0, **constants: Sequence[object]) -> Callable[[Kernel], Kernel]:
    """Registers a kernel under its own name."""
    return lambda kernel: (
        CORRUPTIONS.add(Corruption(kernel.__name__, kernel, constants, version, any_group=any_group)).kernel
    )


def find_corruption(name: str) -> Corruption:
    return CORRUPTIONS[name.lower().replace("-", "_").replace(" ", "_")]


def truncate(values: Tensor) -> Tensor:
    # On a CPU, the direct cast takes four times as long as these two.
    return values if values.dtype == torch.uint8 else values.clamp_(0, 255).to(torch.int16).to(torch.uint8)
