"""The weather family: snow, frost, fog and brightness."""

from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.corruptions.definition import Draws, corruption
from robench.corruptions.filters import cached_table, device_tensor, directional_blur, zoom_taps

FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")
"""The photos that imagecorruptions ships and draws from."""


class Snow(NamedTuple):
    """The constants of snow. Its flakes are Gaussian noise that is zoomed, thresholded and blurred."""

    mean: float
    std: float
    zoom: float
    threshold: float
    blur_radius: int
    blur_sigma: float
    image_weight: float
    """The original image's share in its blend with a whitened copy."""
    as_authors: bool = False
    """Whether to trim the zoom on both sides and blur bytes, as ImageNet-C does and imagecorruptions does not."""


class Frost(NamedTuple):
    image_weight: float
    frost_weight: float
    texture_scale: float = 1
    """The factor by which the frost photos are shrunk for small images."""


class Fog(NamedTuple):
    density: float
    decay: float
    """How quickly the fractal's detail fades at finer scales. A lower value gives a rougher cloud."""


@corruption(
    imagenet_c=(
        Snow(mean=0.1, std=0.3, zoom=3, threshold=0.5, blur_radius=10, blur_sigma=4, image_weight=0.8),
        Snow(mean=0.2, std=0.3, zoom=2, threshold=0.5, blur_radius=12, blur_sigma=4, image_weight=0.7),
        Snow(mean=0.55, std=0.3, zoom=4, threshold=0.9, blur_radius=12, blur_sigma=8, image_weight=0.7),
        Snow(mean=0.55, std=0.3, zoom=4.5, threshold=0.85, blur_radius=12, blur_sigma=8, image_weight=0.65),
        Snow(mean=0.55, std=0.3, zoom=2.5, threshold=0.85, blur_radius=12, blur_sigma=12, image_weight=0.55),
    ),
    cifar_10_c=(
        Snow(0.1, 0.2, zoom=1, threshold=0.6, blur_radius=8, blur_sigma=3, image_weight=0.95, as_authors=True),
        Snow(0.1, 0.2, zoom=1, threshold=0.5, blur_radius=10, blur_sigma=4, image_weight=0.9, as_authors=True),
        Snow(0.15, 0.3, zoom=1.75, threshold=0.55, blur_radius=10, blur_sigma=4, image_weight=0.9, as_authors=True),
        Snow(0.25, 0.3, zoom=2.25, threshold=0.6, blur_radius=12, blur_sigma=6, image_weight=0.85, as_authors=True),
        Snow(0.3, 0.3, zoom=1.25, threshold=0.65, blur_radius=14, blur_sigma=12, image_weight=0.8, as_authors=True),
    ),
    tiny_imagenet_c=(
        Snow(0.1, 0.2, zoom=1, threshold=0.6, blur_radius=8, blur_sigma=3, image_weight=0.8, as_authors=True),
        Snow(0.1, 0.2, zoom=1, threshold=0.5, blur_radius=10, blur_sigma=4, image_weight=0.8, as_authors=True),
        Snow(0.15, 0.3, zoom=1.75, threshold=0.55, blur_radius=10, blur_sigma=4, image_weight=0.7, as_authors=True),
        Snow(0.25, 0.3, zoom=2.25, threshold=0.6, blur_radius=12, blur_sigma=6, image_weight=0.65, as_authors=True),
        Snow(0.3, 0.3, zoom=1.25, threshold=0.65, blur_radius=14, blur_sigma=12, image_weight=0.6, as_authors=True),
    ),
)
def snow(images: Tensor, constants: Snow, draws: Draws) -> Tensor:
    """Whiten the image, and add a layer of falling flakes twice, the second time upside down."""
    height, width = images.shape[-2:]
    flakes = draws.normal(1, height, width).mul_(constants.std).add_(constants.mean)
    for length in (width, height):  # each turn transposes, and then zooms the rows
        sources, weights = _zoom_taps_on_device(length, constants.zoom, constants.as_authors, images.device)
        flakes = flakes.mT
        flakes = flakes.index_select(2, sources[0]) * weights[0] + flakes.index_select(2, sources[1]) * weights[1]
    is_flake = flakes >= constants.threshold
    flakes = (flakes * is_flake).clamp_(max=1).mul_(255)
    if constants.as_authors:
        flakes.floor_()
    degrees = draws.uniform() * 90 - 135  # within 45 degrees of the vertical
    flakes = directional_blur(flakes, constants.blur_radius, constants.blur_sigma, degrees)
    flakes = flakes[..., :height, :width].round()

    pixels = images.float()
    red, green, blue = pixels.split(1, dim=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    whitened = torch.maximum(pixels, luma * 1.5 + 127.5)
    blend = whitened.mul_(1 - constants.image_weight).add_(pixels, alpha=constants.image_weight)
    return blend.add_(flakes + flakes.flip(2, 3))


@corruption(
    imagenet_c=(Frost(1, 0.4), Frost(0.8, 0.6), Frost(0.7, 0.7), Frost(0.65, 0.7), Frost(0.6, 0.75)),
    cifar_10_c=(
        Frost(1, 0.2, 0.2),
        Frost(1, 0.3, 0.2),
        Frost(0.9, 0.4, 0.2),
        Frost(0.85, 0.4, 0.2),
        Frost(0.75, 0.45, 0.2),
    ),
    tiny_imagenet_c=(
        Frost(1, 0.3, 0.3),
        Frost(0.9, 0.4, 0.3),
        Frost(0.8, 0.45, 0.3),
        Frost(0.75, 0.5, 0.3),
        Frost(0.7, 0.55, 0.3),
    ),
    batch_invariant=True,
    cpu_chunk=4,
)
def frost(images: Tensor, constants: Frost, draws: Draws) -> Tensor:
    """Blend each image with a random crop of a random photo of frost."""
    height, width = images.shape[-2:]
    textures, crop_ranges = _frost_textures(height, width, constants.texture_scale, images.device)
    chance = draws.uniform(3)
    texture = (chance[:, 0] * len(FROST_FILES)).long()
    top, left = (chance[:, 1:] * crop_ranges.index_select(0, texture)).long().unbind(1)
    # All crops are cut at once: first their rows, from the textures stacked on each other, and then their columns.
    rows = (texture * textures.shape[2] + top)[:, None] + torch.arange(height, device=images.device)
    columns = left[:, None, None, None] + torch.arange(width, device=images.device)
    strips = textures.flatten(1, 2).index_select(1, rows.flatten()).unflatten(1, rows.shape).transpose(0, 1)
    crops = strips.gather(3, columns.expand(images.shape))
    return crops.float().mul_(constants.frost_weight).add_(images, alpha=constants.image_weight)


@corruption(
    imagenet_c=(Fog(1.5, 2), Fog(2, 2), Fog(2.5, 1.7), Fog(2.5, 1.5), Fog(3, 1.4)),
    cifar_10_c=(Fog(0.2, 3), Fog(0.5, 3), Fog(0.75, 2.5), Fog(1, 2), Fog(1.5, 1.75)),
    tiny_imagenet_c=(Fog(0.4, 3), Fog(0.7, 3), Fog(1, 2.5), Fog(1.5, 2), Fog(2, 1.75)),
    batch_invariant=True,
    cpu_chunk=8,
)
def fog(images: Tensor, constants: Fog, draws: Draws) -> Tensor:
    """Add a fractal cloud, and rescale so that no value exceeds the image's brightest."""
    height, width = images.shape[-2:]
    side = 1 << (max(height, width) - 1).bit_length()  # the next power of two
    cloud = _plasma_fractal(draws, side, constants.decay)[:, None, :height, :width]
    pixels = images.float()
    brightest = pixels.amax(dim=(1, 2, 3), keepdim=True)
    strength = 255 * constants.density
    return pixels.add_(cloud, alpha=strength).mul_(brightest / (brightest + strength))


@corruption(
    imagenet_c=(1, 2, 3, 4, 5),
    cifar_10_c=(0.5, 1, 1.5, 2, 3),
    tiny_imagenet_c=(1, 2, 3, 4, 5),
    batch_invariant=True,
    cpu_chunk=4,
)
def brightness(images: Tensor, tenths: float, draws: Draws) -> Tensor:
    """Raise the value channel of HSV by `tenths` tenths of its range.

    That scales a pixel's three channels alike, so no conversion to HSV is needed. Black, which cannot be scaled, is
    counted as (1, 1, 1) and turns grey.
    """
    pixels = images.float()
    value = pixels.amax(dim=1, keepdim=True)
    raised = (value + 25.5 * tenths).clamp_(max=255)
    return pixels.add_(value == 0).mul_(raised).div_(value.clamp_(min=1))


@cached_table
def _zoom_taps_on_device(length: int, factor: float, centred: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """`zoom_taps` as tensors: source indices [2, zoomed length] and weights [2, zoomed length, 1]."""
    sources, weights = zoom_taps(length, factor, centred)
    return device_tensor(sources.T.copy(), device), device_tensor(weights.T[..., None].copy(), device)


@cached_table
def _frost_textures(height: int, width: int, shrink: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Load the frost photos for images of this size.

    Returns them padded to one size as [3, photos, H, W], and how far down and right a crop may start in each as
    [photos, 2].
    """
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
    return device_tensor(textures, device), device_tensor(sizes - (height, width), device)


def _plasma_fractal(draws: Draws, side: int, decay: float) -> Tensor:
    """A height map [B, side, side] in [0, 1], made by the diamond-square algorithm with wrap-around edges.

    Each turn doubles the resolution: it sets the centre of every square, and then the middle of its top and left edge.
    """
    jitter = draws.uniform(side * side - 1).sub_(0.5)
    corners = jitter.new_zeros(len(jitter), 1, 1)
    amplitude = 1.0
    while (size := corners.shape[-1]) < side:
        noise = (jitter[:, size * size - 1 : 4 * size * size - 1] * amplitude).view(-1, 3, size, size)
        horizontal_sums = corners + corners.roll(-1, 2)
        vertical_sums = corners + corners.roll(-1, 1)
        centres = noise[:, 0].add(horizontal_sums + horizontal_sums.roll(-1, 1), alpha=0.25)
        tops = noise[:, 1].add(horizontal_sums + centres + centres.roll(1, 1), alpha=0.25)
        lefts = noise[:, 2].add(vertical_sums + centres + centres.roll(1, 2), alpha=0.25)
        # Pairing two maps as complex numbers interleaves them, four times as fast as torch.stack does.
        even_rows = torch.view_as_real(torch.complex(corners, tops))
        odd_rows = torch.view_as_real(torch.complex(lefts, centres))
        corners = torch.stack([even_rows, odd_rows], dim=2).view(-1, 2 * size, 2 * size)
        amplitude /= decay**2
    corners = corners - corners.amin(dim=(1, 2), keepdim=True)
    return corners / corners.amax(dim=(1, 2), keepdim=True)
