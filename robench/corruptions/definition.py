"""The definition of a corruption, how it is run on each device, and the registry of corruptions."""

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
from robench.runtime.devices import true_float32

Kernel = Callable[[Tensor, Any, Draws], Tensor]
"""Maps uint8 images [B, 3, H, W], one severity's constants and the images' random numbers to values from 0 to 255.

They may be floats and out of range: the caller clamps and truncates them.
"""
Postprocess = Callable[[Tensor], Tensor]
"""The last step for corrupted uint8 images, such as JPEG compression. It runs while a chunk is still in the cache."""

MAX_GPU_CHUNK_VALUES = 2**27
"""The most pixel values that a GPU corrupts at once, to bound its memory. That is 891 images of 224 px."""


@dataclass(frozen=True)
class Corruption:
    """A named corruption: its kernel, and its constants at each severity."""

    name: str
    kernel: Kernel
    constants: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For each flavor's `constants` key, the five severities' constants. If empty, the kernel gets the severity."""
    version: int = 1
    """Raise it when a fix changes the pixels, so that stored results are not reused."""
    user_code: Callable[..., object] | None = None
    """The function behind a corruption that a user registered."""
    files: Callable[[], Sequence[Path]] = tuple
    """Lists the source files of `user_code`."""
    batch_invariant: bool = False
    """Whether an image's pixels are the same at any batch size. FFTs and dense matrix products may round otherwise."""
    cpu_chunk: int = 1
    """The number of images at a time at which the kernel is fastest on a CPU. The flavor's applies if it is larger."""

    def run_kernel(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor = FLAVORS["imagenet-c"]) -> Tensor:
        """Call the kernel with the constants of this severity and flavor. Its output is not yet uint8."""
        constants = self.constants[flavor.constants][severity - 1] if self.constants else severity
        return self.kernel(images, constants, draws)

    def apply(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor, postprocess: Postprocess) -> Tensor:
        """Corrupt uint8 images [B, 3, H, W], in chunks that suit their device."""
        if self.user_code:  # it need not be thread-safe, and should see no padding
            return postprocess(self.kernel(images, severity, draws))
        with true_float32():
            if images.is_cuda:
                return self._on_gpu(images, severity, draws, flavor, postprocess)
            # MPS lacks several of the operations, so it uses the CPU too.
            return self._on_cpu(images.cpu(), severity, list(draws.seeds), flavor, postprocess).to(images.device)

    def _on_gpu(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor, postprocess: Postprocess) -> Tensor:
        """Corrupt the whole batch at once if it fits, so that the number of kernel launches does not grow with it."""
        chunk_size = max_gpu_chunk(height=images.shape[2], width=images.shape[3])
        if len(images) <= chunk_size:
            return postprocess(self._as_uint8(images, severity, draws, flavor))
        corrupted = []
        for start in range(0, len(images), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_draws = Draws(draws.seeds[chunk], images.device)
            corrupted.append(postprocess(self._as_uint8(images[chunk], severity, chunk_draws, flavor)))
        return torch.cat(corrupted)

    def _on_cpu(
        self, images: Tensor, severity: int, seeds: list[int], flavor: Flavor, postprocess: Postprocess
    ) -> Tensor:
        """Corrupt chunks that fit the CPU's cache, in parallel.

        Unless the kernel is batch invariant, the last chunk is padded to full size, so that an image's pixels do not
        depend on the batch that it came in.
        """
        count = len(images)
        chunk_size = max(flavor.cpu_chunk, self.cpu_chunk)
        padding = 0 if self.batch_invariant else -count % chunk_size
        if padding:
            images = torch.cat([images, images[:1].expand(padding, -1, -1, -1)])
            seeds = seeds + [0] * padding

        def corrupt_chunk(start: int) -> Tensor:
            chunk = slice(start, start + chunk_size)
            corrupted = self._as_uint8(images[chunk], severity, Draws(seeds[chunk], images.device), flavor)
            return postprocess(corrupted[: count - start])

        return torch.cat(map_on_cores(corrupt_chunk, range(0, len(images), chunk_size)))

    def _as_uint8(self, images: Tensor, severity: int, draws: Draws, flavor: Flavor) -> Tensor:
        """Run the kernel outside any autocast of the caller's, and truncate its output."""
        with torch.autocast(images.device.type, enabled=False):
            return truncate(self.run_kernel(images.contiguous(), severity, draws, flavor))


def max_gpu_chunk(height: int, width: int) -> int:
    """The most images of this size that a GPU corrupts at once."""
    return max(1, MAX_GPU_CHUNK_VALUES // (3 * height * width))


CORRUPTIONS: Registry[Corruption] = Registry("corruption", "robench.corruptions.built_in")


def corruption(
    version: int = 1, batch_invariant: bool = False, cpu_chunk: int = 1, **constants: Sequence[object]
) -> Callable[[Kernel], Kernel]:
    """A decorator that registers a kernel as a corruption, under the function's name.

    `constants` are five values for each of `imagenet_c`, `cifar_10_c` and `tiny_imagenet_c`. `Corruption` explains the
    other arguments.
    """

    def register(kernel: Kernel) -> Kernel:
        definition = Corruption(
            kernel.__name__, kernel, constants, version=version, batch_invariant=batch_invariant, cpu_chunk=cpu_chunk
        )
        CORRUPTIONS.add(definition)
        return kernel

    return register


def find_corruption(name: str) -> Corruption:
    """Look up a corruption by name, in any letter case and with hyphens or spaces for underscores."""
    return CORRUPTIONS[name.lower().replace("-", "_").replace(" ", "_")]


def truncate(values: Tensor) -> Tensor:
    """Clamp to [0, 255] in place and round down to uint8, as ImageNet-C's generator does."""
    if values.dtype == torch.uint8:
        return values
    # On a CPU, a direct cast to uint8 takes four times as long as going through int16.
    return values.clamp_(0, 255).to(torch.int16).to(torch.uint8)
