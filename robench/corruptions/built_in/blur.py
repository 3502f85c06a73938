"""Blur."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, sparse
from torch import Tensor

from robench.corruptions.definition import corruption
from robench.corruptions.draws import Draws
from robench.corruptions.filters import (
    Kernels,
    SparseMatrix,
    constant,
    correlate,
    gaussian_blur,
    gaussian_weights,
    streak,
    table,
    transformed,
    zoom_taps,
)

# Five doublings follow a chain of 32 copies. Each link has a chance below 0.44, so longer ones do not occur.
POINTER_JUMPS = 5


class Zooms(NamedTuple):
    stop: float
    step: float = 0.01
    centred: bool = False
    """Whether each zoom is trimmed on both sides. At 224 px the reference trims only the far one."""


SMALL_ZOOMS = tuple(Zooms(stop, centred=True) for stop in (1.06, 1.11, 1.16, 1.21, 1.26))


@corruption(
    imagenet_c=((3, 0.1, 8), (4, 0.5, 8), (6, 0.5, 8), (8, 0.5, 8), (10, 0.5, 10)),
    cifar_10_c=((0.3, 0.4, 2), (0.4, 0.5, 2), (0.5, 0.6, 2), (1, 0.2, 3), (1.5, 0.1, 3)),
    tiny_imagenet_c=((0.5, 0.6, 2), (1, 0.1, 3), (1.5, 0.1, 3), (2.5, 0.01, 4), (3, 0.1, 5)),
)
def defocus_blur(images: Tensor, disk: tuple[float, float, int], draws: Draws) -> Tensor:
    return correlate(images.float(), _disk(*disk, *images.shape[-2:], images.device), "reflect")


@corruption(
    imagenet_c=((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
    cifar_10_c=((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
    tiny_imagenet_c=((0.1, 1, 1), (0.5, 1, 1), (0.6, 1, 2), (0.7, 2, 1), (0.9, 2, 2)),
    any_group=4,
)
def glass_blur(images: Tensor, constants: tuple[float, int, int], draws: Draws) -> Tensor:
    sigma, reach, rounds = constants
    count, _, height, width = images.shape
    pixels = gaussian_blur(images.float(), sigma).floor_().flatten(2)
    source = _displaced(draws, height, width, reach)
    for _ in range(rounds - 1):
        source = source.index_select(0, _displaced(draws, height, width, reach))
    firsts = torch.arange(count, device=images.device)[:, None, None] * (height * width)
    source = source.view(count, 1, -1) - firsts
    return gaussian_blur(pixels.gather(2, source.expand_as(pixels)).view(images.shape), sigma)


@corruption(
    imagenet_c=((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
    # The published radii are 6 to 12, but past these the weights are below a fiftieth of a grey level.
    cifar_10_c=((2, 1), (3, 1.5), (4, 2), (4, 2), (5, 2.5)),
    tiny_imagenet_c=((2, 1), (3, 1.5), (4, 2), (5, 2.5), (6, 3)),
)
def motion_blur(images: Tensor, constants: tuple[int, float], draws: Draws) -> Tensor:
    radius, sigma = constants
    return streak(images.float(), radius, sigma, draws.uniform() * 90 - 45)


@corruption(
    imagenet_c=(Zooms(1.11), Zooms(1.16), Zooms(1.21, 0.02), Zooms(1.26, 0.02), Zooms(1.31, 0.03)),
    cifar_10_c=SMALL_ZOOMS,
    tiny_imagenet_c=SMALL_ZOOMS,
    any_group=8,
)
def zoom_blur(images: Tensor, zooms: Zooms, draws: Draws) -> Tensor:
    mixed = _zoom_average(zooms, *images.shape[-2:], images.device) @ images.flatten(0, 1).flatten(1).T
    return mixed.T.reshape(images.shape) + 1e-3


@table
def _disk(radius: float, softness: float, half: int, height: int, width: int, device: torch.device) -> Kernels:
    """ImageNet-C's kernel. Its mirrored border makes the two widest sum to a little over 1, as there."""
    y, x = np.mgrid[-half : half + 1, -half : half + 1]
    disk = (x**2 + y**2 <= radius**2).astype(float)
    weights = gaussian_weights(softness, 1 if radius <= 8 else 2)
    kernel = ndimage.correlate(disk / disk.sum(), np.outer(weights, weights), mode="mirror")
    return transformed(constant(kernel[None], device), height, width)


def _displaced(draws: Draws, height: int, width: int, reach: int) -> Tensor:
    """Where each pixel's value comes from after one round of glass blur's shuffle, as [B * H * W].

    The original walks backwards through the image, and its "swap" only copies a neighbour into the
    current pixel. A later neighbour has been overwritten already, so its own source is followed.
    """
    right, down = (draws.uniform(2, height - 2 * reach, width - 2 * reach) * (2 * reach)).int().sub_(reach).unbind(1)
    offset = F.pad(right.add_(down, alpha=width), (reach + 1, reach - 1) * 2).flatten()
    own = torch.arange(len(offset), dtype=offset.dtype, device=offset.device)
    if reach == 1:  # no neighbour lies ahead
        return own + offset
    last_in_chain = own + offset.clamp(min=0)
    for _ in range(POINTER_JUMPS):
        last_in_chain = last_in_chain.index_select(0, last_in_chain)
    return (own + offset).index_select(0, last_in_chain)


@table
def _zoom_average(zooms: Zooms, height: int, width: int, device: torch.device) -> SparseMatrix:
    """The mean of the image and all its zooms, as one sparse matrix over pixels."""
    factors = np.arange(1, zooms.stop, zooms.step)

    def axis(length: int, factor: float) -> sparse.csr_array:
        sources, weights = (part[:length] for part in zoom_taps(length, factor, zooms.centred))
        return sparse.csr_array((weights.ravel(), sources.ravel(), 2 * np.arange(length + 1)), shape=(length, length))

    total = sparse.eye_array(height * width, format="csr")
    for factor in factors:
        total += sparse.kron(axis(height, factor), axis(width, factor), format="csr")
    total.data /= len(factors) + 1
    return SparseMatrix.of(total, device)
