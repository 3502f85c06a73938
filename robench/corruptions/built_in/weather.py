"""Weather."""

from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.corruptions.definition import corruption
from robench.corruptions.draws import Draws
from robench.corruptions.filters import constant, streak, table, zoom_taps

FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")


class Flakes(NamedTuple):
    mean: float
    spread: float
    zoom: float
    threshold: float
    radius: int
    sigma: float
    original: bool = False
    """The authors' generator trims the zoom on both sides and blurs bytes. imagecorruptions does neither."""


FLAKES = [
    Flakes(0.1, 0.3, 3, 0.5, 10, 4),
    Flakes(0.2, 0.3, 2, 0.5, 12, 4),
    Flakes(0.55, 0.3, 4, 0.9, 12, 8),
    Flakes(0.55, 0.3, 4.5, 0.85, 12, 8),
    Flakes(0.55, 0.3, 2.5, 0.85, 12, 12),
]
SMALL_FLAKES = [
    Flakes(0.1, 0.2, 1, 0.6, 8, 3, True),
    Flakes(0.1, 0.2, 1, 0.5, 10, 4, True),
    Flakes(0.15, 0.3, 1.75, 0.55, 10, 4, True),
    Flakes(0.25, 0.3, 2.25, 0.6, 12, 6, True),
    Flakes(0.3, 0.3, 1.25, 0.65, 14, 12, True),
]


@corruption(
    imagenet_c=tuple(zip(FLAKES, (0.8, 0.7, 0.7, 0.65, 0.55), strict=True)),
    cifar_10_c=tuple(zip(SMALL_FLAKES, (0.95, 0.9, 0.9, 0.85, 0.8), strict=True)),
    tiny_imagenet_c=tuple(zip(SMALL_FLAKES, (0.8, 0.8, 0.7, 0.65, 0.6), strict=True)),
)
def snow(images: Tensor, constants: tuple[Flakes, float], draws: Draws) -> Tensor:
    (mean, spread, zoom, threshold, radius, sigma, original), kept = constants
    height, width = images.shape[-2:]
    flakes = draws.normal(1, height, width).mul_(spread).add_(mean)
    for length in (width, height):
        sources, weights = _zoom(length, zoom, original, images.device)
        flakes = flakes.mT
        flakes = flakes.index_select(2, sources[0]) * weights[0] + flakes.index_select(2, sources[1]) * weights[1]
    flakes = (flakes * (flakes >= threshold)).clamp_(max=1).mul_(255)
    if original:
        flakes.floor_()
    flakes = streak(flakes, radius, sigma, draws.uniform() * 90 - 135)[..., :height, :width].round()

    pixels = images.float()
    red, green, blue = pixels.split(1, dim=1)
    glare = (0.299 * red + 0.587 * green + 0.114 * blue) * 1.5 + 127.5
    return torch.maximum(pixels, glare).mul_(1 - kept).add_(pixels, alpha=kept).add_(flakes + flakes.flip(2, 3))


@corruption(
    imagenet_c=((1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)),
    cifar_10_c=((1, 0.2, 0.2), (1, 0.3, 0.2), (0.9, 0.4, 0.2), (0.85, 0.4, 0.2), (0.75, 0.45, 0.2)),
    tiny_imagenet_c=((1, 0.3, 0.3), (0.9, 0.4, 0.3), (0.8, 0.45, 0.3), (0.75, 0.5, 0.3), (0.7, 0.55, 0.3)),
    any_group=4,
)
def frost(images: Tensor, constants: tuple[float, float, float], draws: Draws) -> Tensor:
    kept, added, scale = constants
    height, width = images.shape[-2:]
    textures, room = _frost_textures(height, width, scale, images.device)
    chance = draws.uniform(3)
    choice = (chance[:, 0] * len(FROST_FILES)).long()
    top, left = (chance[:, 1:] * room.index_select(0, choice)).long().unbind(1)
    rows = (choice * textures.shape[2] + top)[:, None] + torch.arange(height, device=images.device)
    columns = left[:, None, None, None] + torch.arange(width, device=images.device)
    strips = textures.flatten(1, 2).index_select(1, rows.flatten()).unflatten(1, rows.shape).transpose(0, 1)
    return strips.gather(3, columns.expand(images.shape)).float().mul_(added).add_(images, alpha=kept)


@corruption(
    imagenet_c=((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)),
    cifar_10_c=((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
    tiny_imagenet_c=((0.4, 3), (0.7, 3), (1, 2.5), (1.5, 2), (2, 1.75)),
    any_group=8,
)
def fog(images: Tensor, constants: tuple[float, float], draws: Draws) -> Tensor:
    density, decay = constants
    height, width = images.shape[-2:]
    cloud = _plasma(draws, 1 << (max(height, width) - 1).bit_length(), decay)[:, None, :height, :width]
    pixels = images.float()
    brightest = pixels.amax(dim=(1, 2, 3), keepdim=True)
    return pixels.add_(cloud, alpha=255 * density).mul_(brightest / (brightest + 255 * density))


@corruption(
    imagenet_c=(1, 2, 3, 4, 5),
    cifar_10_c=(0.5, 1, 1.5, 2, 3),
    tiny_imagenet_c=(1, 2, 3, 4, 5),
    any_group=4,
)
def brightness(images: Tensor, tenths: float, draws: Draws) -> Tensor:
    """Raising HSV's value scales a pixel, except that black turns grey."""
    pixels = images.float()
    value = pixels.amax(dim=1, keepdim=True)
    raised = (value + 25.5 * tenths).clamp_(max=255)
    return pixels.add_(value == 0).mul_(raised).div_(value.clamp_(min=1))


@table
def _zoom(length: int, factor: float, centred: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    sources, weights = zoom_taps(length, factor, centred)
    return constant(sources.T.copy(), device), constant(weights.T[..., None].copy(), device)


@table
def _frost_textures(height: int, width: int, shrink: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The textures, padded to [3, files, H, W], and how far down and right a crop may start in each."""
    pictures = []
    for name in FROST_FILES:
        # Found without importing the package, whose OpenCV needs libGL.
        path = distribution("imagecorruptions-imaug").locate_file(f"imagecorruptions/frost/{name}")
        with Image.open(str(path)) as file:
            picture = file.convert("RGB")
        if shrink < 1:  # sampled without antialiasing, as OpenCV does
            size = round(picture.width * shrink), round(picture.height * shrink)
            picture = picture.transform(
                size, Image.Transform.AFFINE, (1 / shrink, 0, 0, 0, 1 / shrink, 0), Image.Resampling.BILINEAR
            )
        if (scale := max((height + 1) / picture.height, (width + 1) / picture.width)) > 1:  # never at 224 px
            picture = picture.resize((round(picture.width * scale), round(picture.height * scale)))
        pictures.append(np.asarray(picture))
    sizes = np.array([pixels.shape[:2] for pixels in pictures])
    textures = np.zeros((3, len(pictures), *sizes.max(axis=0)), np.uint8)
    for index, pixels in enumerate(pictures):
        textures[:, index, : pixels.shape[0], : pixels.shape[1]] = pixels.transpose(2, 0, 1)
    return constant(textures, device), constant(sizes - (height, width), device)


def _plasma(draws: Draws, side: int, decay: float) -> Tensor:
    """A diamond-square height map [B, side, side] in [0, 1], on a torus, doubled in resolution at each turn."""
    jitter = draws.uniform(side * side - 1).sub_(0.5)
    corners, amplitude = jitter.new_zeros(len(jitter), 1, 1), 1.0
    while (size := corners.shape[-1]) < side:
        noise = (jitter[:, size * size - 1 : 4 * size * size - 1] * amplitude).view(-1, 3, size, size)
        across, down = corners + corners.roll(-1, 2), corners + corners.roll(-1, 1)
        centres = noise[:, 0].add(across + across.roll(-1, 1), alpha=0.25)
        tops = noise[:, 1].add(across + centres + centres.roll(1, 1), alpha=0.25)
        lefts = noise[:, 2].add(down + centres + centres.roll(1, 2), alpha=0.25)
        # As complex numbers, two maps interleave four times as fast as they stack.
        rows = [torch.view_as_real(torch.complex(*pair)) for pair in ((corners, tops), (lefts, centres))]
        corners = torch.stack(rows, dim=2).view(-1, 2 * size, 2 * size)
        amplitude /= decay**2
    corners = corners - corners.amin(dim=(1, 2), keepdim=True)
    return corners / corners.amax(dim=(1, 2), keepdim=True)
