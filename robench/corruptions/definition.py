"""What a corruption is: its random numbers, the flavors of its constants, how a device runs it, and the registry."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line, unknown
from robench.core.hashing import derive_seed
from robench.core.registry import Registry
from robench.runtime.cores import MAX_THREADS, map_on_cores
from robench.runtime.devices import true_float32
from robench.runtime.seeds import seeded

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


IMAGENET_C_JPEG_QUALITY = 85
"""The quality at which ImageNet-C's generator saves its files."""


@dataclass(frozen=True)
class Flavor:
    """One benchmark's version of the 15 corruptions."""

    constants: str = "imagenet_c"
    """The key of this flavor's constants in each corruption's definition."""
    jpeg_quality: int | None = None
    """The quality of the final JPEG compression, if the published images have one."""
    external_corrupt: Callable[[Tensor, str, int, Sequence[int]], Tensor] | None = None
    """Another library's code for the standard 15, called with images, name, severity and seeds."""
    side: int = 224
    """The side of the published images, in pixels."""
    default_for_sides: range = range(0)
    """Images whose longer side is in this range get this flavor by default, and keep their size."""
    min_side: int = 32
    """The shortest side on which every corruption works."""
    cpu_chunk: int = 1
    """How many images a CPU corrupts at once: about as many as fit its cache."""


TAKE_A_SEED = ("glass_blur", "impulse_noise")
"""The package's corruptions that ignore NumPy's global generator, and need the seed as an argument."""


def corrupt_with_package(images: Tensor, name: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Corrupt uint8 images [B, 3, H, W] with the imagecorruptions package, each under its own seed."""
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise RobenchError(
            f"The imagecorruptions package does not import ({first_line(error)}).\n"
            "On a headless server, install libgl1 and libglib2.0-0, or replace opencv-python by opencv-python-headless."
        ) from error
    corrupted = []
    for image, seed in zip(images.permute(0, 2, 3, 1).cpu().numpy(), seeds, strict=True):
        with seeded(seed, torch.device("cpu")):
            options = {"seed": seed} if name in TAKE_A_SEED else {}
            corrupted.append(corrupt(np.ascontiguousarray(image), severity, name, **options))
    return torch.from_numpy(np.stack(corrupted)).permute(0, 3, 1, 2).contiguous().to(images.device)


FLAVORS = {
    "imagenet-c": Flavor(jpeg_quality=IMAGENET_C_JPEG_QUALITY),
    "imagecorruptions": Flavor(external_corrupt=corrupt_with_package),
    "cifar-10-c": Flavor(constants="cifar_10_c", side=32, default_for_sides=range(16, 49), min_side=16, cpu_chunk=32),
    "tiny-imagenet-c": Flavor(
        constants="tiny_imagenet_c",
        jpeg_quality=IMAGENET_C_JPEG_QUALITY,
        side=64,
        default_for_sides=range(49, 81),
        min_side=16,
        cpu_chunk=8,
    ),
}


def find_flavor(name: str) -> Flavor:
    """Look up a flavor. An unknown name is a RobenchError."""
    if name not in FLAVORS:
        raise unknown("flavor", name, FLAVORS)
    return FLAVORS[name]


def fitting_flavor(size: tuple[int, int] | None) -> str:
    """The name of the default flavor for images of this height and width. None stands for images of mixed sizes."""
    if size is not None:
        for name, flavor in FLAVORS.items():
            if max(size) in flavor.default_for_sides and min(size) >= flavor.min_side:
                return name
    return "imagenet-c"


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
