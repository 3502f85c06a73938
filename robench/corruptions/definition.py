"""What a corruption is, and the registry of them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.core.registry import Registry
from robench.corruptions.draws import Draws
from robench.runtime.cores import map_on_cores

# From uint8 images [B, 3, H, W], a severity and their draws, to values on the same scale.
Kernel = Callable[[Tensor, int, Draws], Tensor]
Finish = Callable[[Tensor], Tensor]

# Kernels may round differently at another batch size, so images always go through in groups of one size.
# One image fits a CPU's cache; a GPU needs many.
GROUP_SIZES = {"cpu": 1, "accelerator": 64}


@dataclass(frozen=True)
class Corruption:
    name: str
    kernel: Kernel
    version: int = 1
    """Raise it when its images are corrected."""
    user_code: Callable[..., object] | None = None

    def apply(self, images: Tensor, severity: int, seeds: list[int], finish: Finish) -> Tensor:
        if self.user_code:  # it need not be thread-safe, and should see no padding
            return finish(self.kernel(images, severity, Draws(seeds, images.device)))
        on_cpu = images.device.type == "cpu"
        size = GROUP_SIZES["cpu" if on_cpu else "accelerator"]
        count, padding = len(images), -len(images) % size
        if padding:
            images, seeds = torch.cat([images, images[:1].expand(padding, -1, -1, -1)]), seeds + [0] * padding
        images, starts = images.contiguous(), range(0, len(images), size)

        def group(start: int) -> Tensor:
            draws = Draws(seeds[start : start + size], images.device)
            with torch.autocast(images.device.type, enabled=False):
                return truncate(self.kernel(images[start : start + size], severity, draws))[: count - start]

        if on_cpu:
            return torch.cat(map_on_cores(lambda start: finish(group(start)), starts))
        return finish(torch.cat([group(start) for start in starts]))


CORRUPTIONS: Registry[Corruption] = Registry("corruption", "robench.corruptions.built_in")


def corruption(version: int = 1) -> Callable[[Kernel], Kernel]:
    """Registers a kernel under its own name."""
    return lambda kernel: CORRUPTIONS.add(Corruption(kernel.__name__, kernel, version)).kernel


def find_corruption(name: str) -> Corruption:
    return CORRUPTIONS[name.lower().replace("-", "_").replace(" ", "_")]


def truncate(values: Tensor) -> Tensor:
    return values if values.dtype == torch.uint8 else values.clamp_(0, 255).to(torch.uint8)
