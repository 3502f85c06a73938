"""The digital family: contrast, elastic transform, pixelation and JPEG compression."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage, sparse
from torch import Tensor

from robench.corruptions.definition import Draws, corruption
from robench.corruptions.filters import TRUNCATION_NUDGE, SparseMatrix, cached_table, device_tensor
from robench.corruptions.jpeg import round_trip

IMAGENET_C_ELASTIC_UNIT = 244
"""The length that ImageNet-C's generator multiplies its elastic constants by, although its images are 224 px."""
ROUND_HALF_UP = 0.501
"""Added before flooring, to round as Pillow does. The extra 0.001 outweighs float32's error."""


class Elastic(NamedTuple):
    """The elastic transform's constants, as multiples of `unit`."""

    alpha: float
    """The scale of the displacement field."""
    sigma: float
    """The Gaussian blur that smooths the field."""
    affine_shift: float
    """How far each of the affine warp's three control points can move."""
    unit: int | None = None
    """In pixels. None is the image's shorter side."""


@corruption(
    imagenet_c=(0.4, 0.3, 0.2, 0.1, 0.05),
    cifar_10_c=(0.75, 0.5, 0.4, 0.3, 0.15),
    tiny_imagenet_c=(0.4, 0.3, 0.2, 0.1, 0.05),
    batch_invariant=True,
    cpu_chunk=4,
)
def contrast(images: Tensor, factor: float, draws: Draws) -> Tensor:
    """Scale each channel's distance from its mean by `factor`."""
    pixels = images.float()
    # Row sums are exact in float32, so the mean does not depend on the order of summation.
    mean = pixels.sum(dim=3, keepdim=True).long().sum(dim=2, keepdim=True) / images[0, 0].numel()
    return pixels.sub_(mean).mul_(factor).add_(mean)


@corruption(
    imagenet_c=(
        Elastic(2, 0.7, 0.1, unit=IMAGENET_C_ELASTIC_UNIT),
        Elastic(2, 0.08, 0.2, unit=IMAGENET_C_ELASTIC_UNIT),
        Elastic(0.05, 0.01, 0.02, unit=IMAGENET_C_ELASTIC_UNIT),
        Elastic(0.07, 0.01, 0.02, unit=IMAGENET_C_ELASTIC_UNIT),
        Elastic(0.12, 0.01, 0.02, unit=IMAGENET_C_ELASTIC_UNIT),
    ),
    cifar_10_c=(
        Elastic(0, 0, 0.08),
        Elastic(0.05, 0.2, 0.07),
        Elastic(0.08, 0.06, 0.06),
        Elastic(0.1, 0.04, 0.05),
        Elastic(0.1, 0.03, 0.03),
    ),
    tiny_imagenet_c=(
        Elastic(0, 0, 0.08),
        Elastic(0.05, 0.3, 0.06),
        Elastic(0.1, 0.08, 0.06),
        Elastic(0.1, 0.03, 0.03),
        Elastic(0.16, 0.03, 0.02),
    ),
)
def elastic_transform(images: Tensor, elastic: Elastic, draws: Draws) -> Tensor:
    """Apply a random affine warp, and then a smooth random displacement field."""
    device = images.device
    height, width = images.shape[-2:]
    unit = elastic.unit or min(height, width)
    x = torch.arange(width, device=device, dtype=torch.float32)
    y = torch.arange(height, device=device, dtype=torch.float32)[:, None]

    source_x, source_y = _random_affine_sources(x, y, unit * elastic.affine_shift, draws)
    warped = _sample(images.float(), source_x, source_y, repeat_edge=False)
    if not elastic.alpha:
        return warped.add_(TRUNCATION_NUDGE)

    noise = draws.uniform(2, height, width).mul_(2).sub_(1)
    sigma = unit * elastic.sigma
    smoothed = _gaussian_matrix(height, sigma, device) @ noise @ _gaussian_matrix(width, sigma, device).T
    dx, dy = smoothed.mul_(unit * elastic.alpha).unbind(1)
    return _sample(warped, x + dx, y + dy, repeat_edge=True).add_(TRUNCATION_NUDGE)


@corruption(
    imagenet_c=(0.6, 0.5, 0.4, 0.3, 0.25),
    cifar_10_c=(0.95, 0.9, 0.85, 0.75, 0.65),
    tiny_imagenet_c=(0.9, 0.8, 0.7, 0.6, 0.5),
    batch_invariant=True,
    cpu_chunk=4,
)
def pixelate(images: Tensor, scale: float, draws: Draws) -> Tensor:
    """Shrink by `scale` with Pillow's box filter, and enlarge again by repeating pixels."""
    count, _, height, width = images.shape
    shrink_rows, source_rows = _box_resize(height, int(height * scale), images.device)
    shrink_columns, source_columns = _box_resize(width, int(width * scale), images.device)
    # Pillow shrinks the width and then the height, and rounds after each.
    small = (shrink_columns @ images.flatten(0, 2).T).add_(ROUND_HALF_UP).floor_()
    small = (shrink_rows @ small.view(-1, height).T).add_(ROUND_HALF_UP).to(torch.uint8)
    small = small.view(len(small), -1, count, 3).permute(2, 3, 0, 1)  # back to [B, 3, h, w]
    return small.gather(3, source_columns.expand(*small.shape[:3], -1)).index_select(2, source_rows)


@corruption(
    imagenet_c=(25, 18, 15, 10, 7),
    cifar_10_c=(80, 65, 58, 50, 40),
    tiny_imagenet_c=(65, 58, 50, 40, 25),
    batch_invariant=True,
    cpu_chunk=4,
)
def jpeg_compression(images: Tensor, quality: int, draws: Draws) -> Tensor:
    """Save as JPEG at `quality` and read back."""
    return round_trip(images, quality)


def _random_affine_sources(x: Tensor, y: Tensor, max_shift: float, draws: Draws) -> tuple[Tensor, Tensor]:
    """For a random affine warp, the coordinates [B, H, W] that each output pixel is sampled from.

    The warp moves three corners of a square about the image's centre by up to `max_shift`. `x` [W] and `y` [H, 1] are
    the output's coordinates.
    """
    height = len(y)
    width = len(x)
    half_side = min(height, width) // 3
    shifts = (draws.uniform(3, 2) * 2 - 1) * max_shift  # [B, corner, x and y]
    bottom_right, top_right, top_left = shifts[..., None, None].unbind(1)

    # The warp's matrix [[xx, xy], [yx, yy]], about the top right corner.
    xx, yx = ((top_right - top_left) / (2 * half_side)).unbind(1)
    xy, yy = ((bottom_right - top_right) / (2 * half_side)).unbind(1)
    xx = xx + 1
    yy = yy + 1
    pivot_x = width // 2 + half_side
    pivot_y = height // 2 - half_side

    # Sampling needs its inverse.
    u = x - pivot_x - top_right[:, 0]
    v = y - pivot_y - top_right[:, 1]
    determinant = xx * yy - xy * yx
    return (yy * u - xy * v) / determinant + pivot_x, (xx * v - yx * u) / determinant + pivot_y


def _sample(images: Tensor, x: Tensor, y: Tensor, repeat_edge: bool) -> Tensor:
    """Sample images bilinearly at the pixel coordinates `x` and `y`.

    Outside, the image is mirrored: as `b a | a b` with `repeat_edge`, and as `c b | a b` without.
    """
    height, width = images.shape[-2:]
    if repeat_edge:
        grid = [(2 * x + 1) / width - 1, (2 * y + 1) / height - 1]
    else:
        grid = [2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1]
    # Stacking on the last axis would interleave the two, which takes half as long as the sampling itself.
    planes = torch.stack(grid, dim=1).permute(0, 2, 3, 1)
    return F.grid_sample(images, planes, padding_mode="reflection", align_corners=not repeat_edge)


@cached_table
def _gaussian_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    """A Gaussian filter along one axis, as a matrix, since the widest filter is longer than the image."""
    return device_tensor(ndimage.gaussian_filter1d(np.eye(length), sigma, axis=0, mode="reflect", truncate=3), device)


@cached_table
def _box_resize(length: int, small: int, device: torch.device) -> tuple[SparseMatrix, Tensor]:
    """Pillow's box filter as a matrix [small, length], and the indices of its nearest-neighbour enlargement."""
    shrink = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, small), Image.Resampling.BOX)
    enlarge = Image.fromarray(np.arange(small, dtype=np.int32)[None]).resize((length, 1), Image.Resampling.NEAREST)
    indices = device_tensor(np.asarray(enlarge)[0].astype(np.int64), device)
    return SparseMatrix.from_scipy(sparse.csr_array(np.asarray(shrink)), device), indices
