"""What a corruption is, and the registry of them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robench.core.registry import Registry
from robench.corruptions.draws import Draws
from robench.corruptions.flavors import FLAVORS, Flavor
from robench.runtime.cores import map_on_cores

# From uint8 images [B, 3, H, W], the constants of one severity and their draws, to values on the same scale.
Kernel = Callable[[Tensor, Any, Draws], Tensor]
Finish = Callable[[Tensor], Tensor]

# Kernels may round differently at another batch size, so images always go through in groups of one size.
ACCELERATOR_GROUP = 64


@dataclass(frozen=True)
class Corruption:
    name: str
    kernel: Kernel
    constants: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For each flavor, five. Without any, the kernel gets the severity itself."""
    version: int = 1
    """Raise it when its images are corrected."""
    user_code: Callable[..., object] | None = None
    any_group: int = 0
    """If it rounds alike for any number of images, as FFTs and dense products need not: the fastest number on a CPU."""

    def values(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor = FLAVORS["imagenet-c"]) -> Tensor:
        return self.kernel(
            images, self.constants[flavor.constants][severity - 1] if self.constants else severity, draws
        )

    def apply(self, images: Tensor, severity: int, seeds: list[int], flavor: Flavor, finish: Finish) -> Tensor:
        if self.user_code:  # it need not be thread-safe, and should see no padding
            return finish(self.kernel(images, severity, Draws(seeds, images.device)))
        if not (images.is_cpu or images.is_cuda):  # MPS lacks kernels for several of the steps
            return self.apply(images.cpu(), severity, seeds, flavor, finish).to(images.device)
        on_cpu = images.is_cpu
        size = flavor.cpu_group if on_cpu else ACCELERATOR_GROUP
        count, padding = len(images), -len(images) % size
        if on_cpu and self.any_group:
            size = max(size, self.any_group)
        elif padding:
            images, seeds = torch.cat([images, images[:1].expand(padding, -1, -1, -1)]), seeds + [0] * padding
        images, starts = images.contiguous(), range(0, len(images), size)

        def group(start: int) -> Tensor:
            draws = Draws(seeds[start : start + size], images.device)
            with torch.autocast(images.device.type, enabled=False):
                return truncate(self.values(images[start : start + size], severity, draws, flavor))[: count - start]

        if on_cpu:
            return torch.cat(map_on_cores(lambda start: finish(group(start)), starts))
        return finish(torch.cat([group(start) for start in starts]))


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
