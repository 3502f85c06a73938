"""Corrupting a batch of images: by a corruption's name, or under the conditions of a measurement.

As in ImageNet-C, each image is resized to 256 px (bilinear), cropped to 224, corrupted, truncated to uint8, and saved
as JPEG at quality 85. A model of another input size gets that image resized, and not cropped again. Arrays are resized
to 224 px and back. Snow and elastic do not get harder at every step of severity. The flavors differ from that as
follows:

- `cifar-10-c` is the default for images of one size with a longer side of 16 to 48 px. It corrupts them at their own
  size, crops others to 32 px first, and has no final JPEG.
- `tiny-imagenet-c` is likewise for 49 to 80 px, and crops others to 64 px. It has the final JPEG.
- `imagenet-c` is the default for all others. Its frost uses the first five textures of the `imagecorruptions` package,
  unscaled.
- `imagecorruptions` calls that package, on the CPU. It has six enlarged frost textures, another elastic transform, and
  no final JPEG.

The first three run in torch on the model's device, with the constants of the authors' generators. A greyscale image is
corrupted as RGB, and keeps its green channel. An image's random numbers depend on `eval_seed`, the cell and its
`class/file` name, and not on the batch, the workers, the sample or the device.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from robench.core.condition import CORRUPTION_SUITE, FAMILIES, SEVERITIES, SMALL_FLAVORS, UNCORRUPTED, Condition
from robench.core.errors import RobenchError
from robench.core.hashing import code_digest
from robench.corruptions.definition import (
    CORRUPTIONS,
    FLAVORS,
    IMAGENET_C_JPEG_QUALITY,
    Corruption,
    DrawRequest,
    Draws,
    fill_rows,
    find_corruption,
    find_flavor,
    image_seeds,
    max_gpu_chunk,
)
from robench.corruptions.jpeg import round_trip
from robench.runtime.cores import cpu_count

MAX_PREFETCHED_CELLS = 3
"""Bounds the pinned memory: a prefetched noise cell holds four bytes for each value of its batch."""
MAX_THREADS = 8
"""The most threads that draw at once."""


def apply(
    images: Tensor,
    corruption: str,
    severity: int,
    seed: int = 0,
    *,
    ids: Sequence[str] | None = None,
    flavor: str = "imagenet-c",
    jpeg: bool = False,
) -> Tensor:
    """Apply one corruption to a batch of images, on their device and at their size.

    An image's random numbers depend only on `seed`, the corruption, the severity and the image's id. So the same id
    gets the same noise in any batch and on any device.

    Args:
        images: A uint8 tensor of shape [N, 3, H, W], or [N, 1, H, W] for greyscale. It is not changed.
        corruption: One of ImageNet-C's 15 names, such as "fog", or a name given to `robench.register_corruption`.
        severity: From 1 to 5. Severity 0 returns a copy of the images.
        seed: Seeds the random corruptions.
        ids: A name for each image, which seeds its random numbers. The default is its position in the batch, so pass
            ids when you corrupt a data set batch by batch, or every batch gets the same noise.
        flavor: Whose constants to use: "imagenet-c", "cifar-10-c" or "tiny-imagenet-c". "imagecorruptions" calls that
            package itself, on the CPU.
        jpeg: Whether to add the JPEG compression at quality 85 with which ImageNet-C's files were saved.

    Returns:
        The corrupted images, with the shape, dtype and device of `images`.

    Raises:
        RobenchError: If a name is unknown, the severity is out of range, or the images are not such a tensor.

    Example:
        >>> import torch
        >>> from robench.corruptions import apply
        >>> images = torch.full((2, 3, 32, 32), 128, dtype=torch.uint8)
        >>> noisy = apply(images, "gaussian_noise", severity=1, ids=["cat", "dog"])
        >>> noisy.shape, noisy.dtype
        (torch.Size([2, 3, 32, 32]), torch.uint8)
        >>> torch.equal(noisy[1:], apply(images[1:], "gaussian_noise", severity=1, ids=["dog"]))
        True
    """
    return _apply(images, corruption, severity, seed=seed, ids=ids, flavor_name=flavor, jpeg=jpeg, draws=None)


def _apply(
    images: Tensor,
    corruption: str,
    severity: int,
    *,
    seed: int,
    ids: Sequence[str] | None,
    flavor_name: str,
    jpeg: bool,
    draws: Draws | None,
) -> Tensor:
    """`apply`, optionally with random numbers that were prefetched."""
    definition = find_corruption(corruption)
    flavor = find_flavor(flavor_name)
    is_uint8_batch = isinstance(images, Tensor) and images.dtype == torch.uint8 and images.ndim == 4
    if not is_uint8_batch or images.shape[1] not in (1, 3):
        raise RobenchError("Corruptions take a uint8 tensor of shape [N, 3, H, W], or [N, 1, H, W].")
    if min(images.shape[2:]) < flavor.min_side:
        raise RobenchError(f"The {flavor_name} corruptions need images of at least {flavor.min_side} px a side.")
    if ids is not None and len(ids) != len(images):
        raise RobenchError(f"There are {len(images)} images but {len(ids)} ids.")
    _check_severity(severity)
    if severity == 0 or not len(images):
        return images.clone()
    if draws is None:
        seeds = image_seeds(seed, definition.name, severity, range(len(images)) if ids is None else ids)
        draws = Draws(seeds, images.device)
    channels = images.shape[1]

    def postprocess(corrupted: Tensor) -> Tensor:
        if channels == 1:
            # A greyscale image keeps the green channel. Averaging the three would weaken the noise.
            corrupted = corrupted[:, 1:2]
        if jpeg:
            corrupted = round_trip(corrupted.expand(-1, 3, -1, -1), IMAGENET_C_JPEG_QUALITY)[:, :channels]
        return corrupted

    rgb = images.expand(-1, 3, -1, -1)
    if flavor.external_corrupt and definition.name in CORRUPTION_SUITE:
        return postprocess(flavor.external_corrupt(rgb, definition.name, severity, draws.seeds))
    return definition.apply(rgb, severity, draws, flavor, postprocess)


def apply_condition(
    images: Tensor,
    condition: Condition,
    seed: int,
    ids: Sequence[str],
    *,
    jpeg: bool = True,
    draws: Draws | None = None,
) -> Tensor:
    """Corrupt images as a measurement does under `condition`, including its flavor's final JPEG compression.

    A caller that saves the images as JPEG itself passes `jpeg=False`. `draws` are the random numbers of this condition
    and these images, if they were prefetched.
    """
    if not condition.severity:
        return images
    return _apply(
        images,
        condition.name,
        condition.severity,
        seed=seed,
        ids=ids,
        flavor_name=str(condition.variant),
        jpeg=jpeg and "jpeg" in condition.settings,
        draws=draws,
    )


def _check_severity(level: int) -> None:
    """Refuse a severity outside 1 to 5. 0, the uncorrupted image, is allowed too."""
    if level not in (0, *SEVERITIES):
        raise RobenchError(f"Severity runs from 1 to 5, and {level} is not in that range.")


def corruption_conditions(
    names: str | Iterable[str], severities: Iterable[int] | None, flavor: str, device: str = "cpu"
) -> list[Condition]:
    """One condition for each corruption and severity, after a first one for the same crop without corruption.

    A name may also be a family, such as "blur", or "all". `severities` defaults to all five. `device` is the type of
    device that will apply them.
    """
    levels = list(dict.fromkeys(SEVERITIES if severities is None else severities))
    jpeg_quality = find_flavor(flavor).jpeg_quality
    for level in levels:
        _check_severity(level)
    names = [names] if isinstance(names, str) else list(names)
    if not levels or not names:
        raise RobenchError("Name at least one corruption and one severity.")

    # The flavors for small images do not use ImageNet-C's crop, so their baseline is another condition.
    conditions = [replace(UNCORRUPTED, variant=flavor) if flavor in SMALL_FLAVORS else UNCORRUPTED]
    for corruption in _expand_families(names):
        settings: dict[str, object] = {"jpeg": jpeg_quality} if jpeg_quality else {}
        if corruption.user_code:
            settings["code"] = code_digest(corruption.user_code)
            if device != "cpu":  # a user's corruption draws from that device's generator
                settings["draws_on"] = device
        conditions += [
            Condition("corruption", corruption.name, int(level), flavor, settings, version=corruption.version)
            for level in levels
            if level
        ]
    return conditions


def _expand_families(names: Iterable[str]) -> list[Corruption]:
    """The corruptions that these names stand for, each once, in the order given."""
    groups = {"all": CORRUPTION_SUITE, **FAMILIES}
    corruptions = [find_corruption(member) for name in names for member in groups.get(name.lower(), [name])]
    return list({corruption.name: corruption for corruption in corruptions}.values())


class Cell(NamedTuple):
    """One corruption at one severity, applied to the batch of images with these ids."""

    name: str
    severity: int
    flavor: str
    ids: tuple[str, ...]

    @classmethod
    def of(cls, condition: Condition, ids: Sequence[str]) -> Self:
        """The cell that applies `condition` to the images `ids`."""
        return cls(condition.name, condition.severity or 0, str(condition.variant), tuple(ids))


class DrawsAhead:
    """Draws the random numbers of upcoming cells in CPU threads, while the GPU works on the current one.

    They are exactly the numbers that each cell would draw for itself. Use it as a context manager, which stops the
    threads.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._threads = min(MAX_THREADS, cpu_count())
        self._pool = ThreadPoolExecutor(self._threads, "draws")
        self._waiting: deque[tuple[Cell, tuple[DrawRequest, ...]]] = deque()
        self._started: dict[Cell, _PrefetchedDraws] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def expect(self, cells: Sequence[Cell], height: int, width: int) -> None:
        """Announce the next cells in their order, and the image size. This replaces any earlier announcement."""
        self._started = {cell: self._started[cell] for cell in cells if cell in self._started}
        self._waiting = deque()
        for cell in dict.fromkeys(cells):
            if cell not in self._started and (requests := _requests_to_prefetch(cell, height, width)):
                self._waiting.append((cell, requests))
        self._start_more()

    def take(self, cell: Cell) -> Draws | None:
        """Hand over a cell's prefetched draws, or None if it needs none or has to draw for itself."""
        draws = self._started.pop(cell, None)
        self._start_more()
        return draws

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < MAX_PREFETCHED_CELLS:
            cell, requests = self._waiting.popleft()
            seeds = image_seeds(self._seed, cell.name, cell.severity, cell.ids)
            self._started[cell] = _PrefetchedDraws(seeds, self._device, requests, self._pool, self._threads)


class _PrefetchedDraws(Draws):
    """Draws whose `requests` are filled in the background, and handed out in that order."""

    def __init__(
        self,
        seeds: Sequence[int],
        device: torch.device,
        requests: Sequence[DrawRequest],
        pool: ThreadPoolExecutor,
        threads: int,
    ) -> None:
        super().__init__(seeds, device)
        buffers = [(request, self.new_buffer(request)) for request in requests]

        def draw_for(images: slice) -> None:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds[images]]
            for request, values in buffers:
                fill_rows(request, values[images], generators)

        self._futures = [pool.submit(draw_for, slice(first, None, threads)) for first in range(threads)]
        self._unused = deque(buffers)

    def on_host(self, request: DrawRequest) -> Tensor:
        for part in self._futures:
            part.result()
        expected, values = self._unused.popleft()
        if request != expected:
            raise RuntimeError("A corruption's draws may depend on its constants and the image size alone.")
        return values


class _RecordingDraws(Draws):
    """Draws for one image that note every request made of them."""

    def __init__(self) -> None:
        super().__init__([0], torch.device("cpu"))
        self.requests: list[DrawRequest] = []

    def on_host(self, request: DrawRequest) -> Tensor:
        self.requests.append(request)
        return super().on_host(request)


def _requests_to_prefetch(cell: Cell, height: int, width: int) -> tuple[DrawRequest, ...]:
    """The draws that a cell will ask for, or none if they cannot be prefetched."""
    if not cell.severity:
        return ()
    runs_foreign_code = FLAVORS[cell.flavor].external_corrupt or CORRUPTIONS[cell.name].user_code
    is_split_into_chunks = len(cell.ids) > max_gpu_chunk(height, width)
    if runs_foreign_code or is_split_into_chunks:
        return ()
    return _record_requests(cell.name, cell.severity, cell.flavor, height, width)


@cache
def _record_requests(name: str, severity: int, flavor: str, height: int, width: int) -> tuple[DrawRequest, ...]:
    """Find what a corruption draws for an image of this size, by running it on a black one."""
    recording = _RecordingDraws()
    black = torch.zeros(1, 3, height, width, dtype=torch.uint8, device="cpu")
    CORRUPTIONS[name].run_kernel(black, severity, recording, FLAVORS[flavor])
    return tuple(recording.requests)
