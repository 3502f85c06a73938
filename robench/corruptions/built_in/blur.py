"""The blur family: defocus, glass, motion and zoom blur."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, sparse
from torch import Tensor

from robench.corruptions.definition import Draws, corruption
from robench.corruptions.filters import (
    TRUNCATION_NUDGE,
    KernelSpectra,
    SparseMatrix,
    cached_table,
    correlate,
    device_tensor,
    directional_blur,
    gaussian_blur,
    gaussian_weights,
    kernel_spectra,
    zoom_taps,
)

POINTER_JUMPS = 5
"""Glass blur follows chains of copied pixels by doubling, so five jumps cover a chain of 32.

Each link has a probability below 0.44, so longer chains do not occur in practice.
"""


class Defocus(NamedTuple):
    radius: float
    """The radius of the disk, in pixels."""
    antialias_sigma: float
    """The Gaussian blur that softens the disk's edge."""
    kernel_radius: int
    """Half of the side of the kernel that holds the disk."""


class Glass(NamedTuple):
    sigma: float
    """The Gaussian blur before and after the shuffle."""
    max_shift: int
    """How far a pixel can move in one round."""
    rounds: int


class Motion(NamedTuple):
    radius: int
    """Half of the length of the streak, in pixels."""
    sigma: float
    """How quickly its weights fall off."""


class Zoom(NamedTuple):
    """The zoom factors are `np.arange(1, stop, step)`."""

    stop: float
    step: float = 0.01
    centred: bool = False
    """Whether each zoomed copy is trimmed on both sides. At 224 px the reference trims only the right and bottom."""


SMALL_IMAGE_ZOOMS = tuple(Zoom(stop, centred=True) for stop in (1.06, 1.11, 1.16, 1.21, 1.26))


@corruption(
    imagenet_c=(Defocus(3, 0.1, 8), Defocus(4, 0.5, 8), Defocus(6, 0.5, 8), Defocus(8, 0.5, 8), Defocus(10, 0.5, 10)),
    cifar_10_c=(
        Defocus(0.3, 0.4, 2),
        Defocus(0.4, 0.5, 2),
        Defocus(0.5, 0.6, 2),
        Defocus(1, 0.2, 3),
        Defocus(1.5, 0.1, 3),
    ),
    tiny_imagenet_c=(
        Defocus(0.5, 0.6, 2),
        Defocus(1, 0.1, 3),
        Defocus(1.5, 0.1, 3),
        Defocus(2.5, 0.01, 4),
        Defocus(3, 0.1, 5),
    ),
)
def defocus_blur(images: Tensor, defocus: Defocus, draws: Draws) -> Tensor:
    """Filter with a disk, as a lens out of focus does."""
    height, width = images.shape[-2:]
    return correlate(images.float(), _disk_kernel(defocus, height, width, images.device), "reflect")


@corruption(
    imagenet_c=(Glass(0.7, 1, 2), Glass(0.9, 2, 1), Glass(1, 2, 3), Glass(1.1, 3, 2), Glass(1.5, 4, 2)),
    cifar_10_c=(Glass(0.05, 1, 1), Glass(0.25, 1, 1), Glass(0.4, 1, 1), Glass(0.25, 1, 2), Glass(0.4, 1, 2)),
    tiny_imagenet_c=(Glass(0.1, 1, 1), Glass(0.5, 1, 1), Glass(0.6, 1, 2), Glass(0.7, 2, 1), Glass(0.9, 2, 2)),
    batch_invariant=True,
    cpu_chunk=4,
)
def glass_blur(images: Tensor, glass: Glass, draws: Draws) -> Tensor:
    """Blur, shuffle pixels locally for some rounds, and blur again."""
    count, _, height, width = images.shape
    pixels = gaussian_blur(images.float(), glass.sigma).floor_().flatten(2)
    # The rounds are composed as index maps, so that the pixels are moved only once.
    sources = _shuffle_sources(draws, height, width, glass.max_shift)
    for _ in range(glass.rounds - 1):
        sources = sources.index_select(0, _shuffle_sources(draws, height, width, glass.max_shift))
    image_starts = torch.arange(count, device=images.device)[:, None, None] * (height * width)
    sources = sources.view(count, 1, -1) - image_starts
    shuffled = pixels.gather(2, sources.expand_as(pixels)).view(images.shape)
    return gaussian_blur(shuffled, glass.sigma)


@corruption(
    imagenet_c=(Motion(10, 3), Motion(15, 5), Motion(15, 8), Motion(15, 12), Motion(20, 15)),
    # The published radii for small images are 6 to 12. Beyond the radii here, the weights are below a fiftieth of a
    # grey level.
    cifar_10_c=(Motion(2, 1), Motion(3, 1.5), Motion(4, 2), Motion(4, 2), Motion(5, 2.5)),
    tiny_imagenet_c=(Motion(2, 1), Motion(3, 1.5), Motion(4, 2), Motion(5, 2.5), Motion(6, 3)),
)
def motion_blur(images: Tensor, motion: Motion, draws: Draws) -> Tensor:
    """Smear each image in a random direction within 45 degrees of the horizontal."""
    return directional_blur(images.float(), motion.radius, motion.sigma, degrees=draws.uniform() * 90 - 45)


@corruption(
    imagenet_c=(Zoom(1.11), Zoom(1.16), Zoom(1.21, step=0.02), Zoom(1.26, step=0.02), Zoom(1.31, step=0.03)),
    cifar_10_c=SMALL_IMAGE_ZOOMS,
    tiny_imagenet_c=SMALL_IMAGE_ZOOMS,
    batch_invariant=True,
    cpu_chunk=8,
)
def zoom_blur(images: Tensor, zoom: Zoom, draws: Draws) -> Tensor:
    """Average the image with copies of itself that are zoomed in on the centre."""
    height, width = images.shape[-2:]
    planes = images.flatten(0, 1).flatten(1)  # [B * 3, H * W]
    averaged = _zoom_average(zoom, height, width, images.device) @ planes.T
    return averaged.add_(TRUNCATION_NUDGE).T.reshape(images.shape)


@cached_table
def _disk_kernel(defocus: Defocus, height: int, width: int, device: torch.device) -> KernelSpectra:
    """ImageNet-C's defocus kernel. As there, the mirrored border makes the two widest sum to a little over 1."""
    half = defocus.kernel_radius
    y, x = np.mgrid[-half : half + 1, -half : half + 1]
    disk = (x**2 + y**2 <= defocus.radius**2).astype(float)
    weights = gaussian_weights(defocus.antialias_sigma, radius=1 if defocus.radius <= 8 else 2)
    kernel = ndimage.correlate(disk / disk.sum(), np.outer(weights, weights), mode="mirror")
    return kernel_spectra(device_tensor(kernel[None], device), height, width)


def _shuffle_sources(draws: Draws, height: int, width: int, max_shift: int) -> Tensor:
    """For one round of glass blur's shuffle, the flat index that each pixel's value comes from, as [B * H * W].

    The original loops backwards over the image, and its "swap" only copies a random neighbour into the current pixel.
    A neighbour with a higher index has been overwritten already, so the value comes from that neighbour's own source.
    Following those chains by pointer jumping gives the loop's result without the loop.
    """
    chance = draws.uniform(2, height - 2 * max_shift, width - 2 * max_shift)
    right, down = (chance * (2 * max_shift)).int().sub_(max_shift).unbind(1)
    # Pixels near the border are not visited, so their offset is 0.
    offsets = F.pad(right.add_(down, alpha=width), (max_shift + 1, max_shift - 1) * 2).flatten()
    positions = torch.arange(len(offsets), dtype=offsets.dtype, device=offsets.device)
    if max_shift == 1:  # the shifts are -1 and 0, so no neighbour has a higher index
        return positions + offsets
    last_in_chain = positions + offsets.clamp(min=0)
    for _ in range(POINTER_JUMPS):
        last_in_chain = last_in_chain.index_select(0, last_in_chain)
    return (positions + offsets).index_select(0, last_in_chain)


@cached_table
def _zoom_average(zoom: Zoom, height: int, width: int, device: torch.device) -> SparseMatrix:
    """The mean of an image and all its zoomed copies, as one sparse matrix [H * W, H * W]."""
    factors = np.arange(1, zoom.stop, zoom.step)

    def zoom_one_axis(length: int, factor: float) -> sparse.csr_array:
        sources, weights = zoom_taps(length, factor, zoom.centred)
        row_starts = 2 * np.arange(length + 1)
        return sparse.csr_array((weights[:length].ravel(), sources[:length].ravel(), row_starts), (length, length))

    total = sparse.eye_array(height * width, format="csr")
    for factor in factors:
        total += sparse.kron(zoom_one_axis(height, factor), zoom_one_axis(width, factor), format="csr")
    total.data /= len(factors) + 1
    return SparseMatrix.from_scipy(total, device)
