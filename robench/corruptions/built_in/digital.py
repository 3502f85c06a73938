"""Digital corruptions."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage, sparse
from torch import Tensor

from robench.corruptions.definition import corruption
from robench.corruptions.draws import Draws
from robench.corruptions.filters import SparseMatrix, constant, table
from robench.corruptions.jpeg import round_trip

ELASTIC_SCALE = 244  # ImageNet-C's own value, although its images are 224 px


@corruption(
    imagenet_c=(0.4, 0.3, 0.2, 0.1, 0.05),
    cifar_10_c=(0.75, 0.5, 0.4, 0.3, 0.15),
    tiny_imagenet_c=(0.4, 0.3, 0.2, 0.1, 0.05),
    any_group=4,
)
def contrast(images: Tensor, kept: float, draws: Draws) -> Tensor:
    pixels = images.float()
    # Row sums are exact in float32, so the mean does not depend on the order of summation.
    mean = pixels.sum(dim=3, keepdim=True).long().sum(dim=2, keepdim=True) / images[0, 0].numel()
    return pixels.sub_(mean).mul_(kept).add_(mean)


@corruption(
    imagenet_c=[
        (*relative, ELASTIC_SCALE)
        for relative in ((2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02))
    ],
    cifar_10_c=((0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)),
    tiny_imagenet_c=((0, 0, 0.08), (0.05, 0.3, 0.06), (0.1, 0.08, 0.06), (0.1, 0.03, 0.03), (0.16, 0.03, 0.02)),
)
def elastic_transform(images: Tensor, constants: tuple[float, ...], draws: Draws) -> Tensor:
    """A random affine warp, and then a smooth random displacement."""
    device, (height, width) = images.device, images.shape[-2:]
    # Shares of the image's side, unless a fourth number gives the length.
    alpha, sigma, jitter = ((*constants, min(height, width))[3] * share for share in constants[:3])
    x = torch.arange(width, device=device, dtype=torch.float32)
    y = torch.arange(height, device=device, dtype=torch.float32)[:, None]

    # Three corners of a square about the centre move. Sampling needs the inverse of the map that moves them.
    reach = min(height, width) // 3
    first, second, third = ((draws.uniform(3, 2) * 2 - 1) * jitter)[..., None, None].unbind(1)
    (xx, yx), (xy, yy) = ((second - third) / (2 * reach)).unbind(1), ((first - second) / (2 * reach)).unbind(1)
    xx, yy = xx + 1, yy + 1
    pivot_x, pivot_y = width // 2 + reach, height // 2 - reach
    u, v, determinant = x - pivot_x - second[:, 0], y - pivot_y - second[:, 1], xx * yy - xy * yx
    source_x, source_y = (yy * u - xy * v) / determinant + pivot_x, (xx * v - yx * u) / determinant + pivot_y
    warped = _sample(images.float(), source_x, source_y, repeat_edge=False)

    if not alpha:
        return warped.add_(1e-3)
    fields = draws.uniform(2, height, width).mul_(2).sub_(1)
    dx, dy = (_smoothing(height, sigma, device) @ fields @ _smoothing(width, sigma, device).T).mul_(alpha).unbind(1)
    return _sample(warped, x + dx, y + dy, repeat_edge=True).add_(1e-3)


@corruption(
    imagenet_c=(0.6, 0.5, 0.4, 0.3, 0.25),
    cifar_10_c=(0.95, 0.9, 0.85, 0.75, 0.65),
    tiny_imagenet_c=(0.9, 0.8, 0.7, 0.6, 0.5),
    any_group=4,
)
def pixelate(images: Tensor, scale: float, draws: Draws) -> Tensor:
    (down, rows), (across, columns) = (_box_resize(n, int(n * scale), images.device) for n in images.shape[-2:])
    count, height = len(images), images.shape[2]
    # Pillow rounds half up after each axis.
    small = (across @ images.flatten(0, 2).T).add_(0.501).floor_()
    small = (down @ small.view(-1, height).T).add_(0.501).to(torch.uint8)
    small = small.view(len(small), -1, count, 3).permute(2, 3, 0, 1)
    return small.gather(3, columns.expand(*small.shape[:3], -1)).index_select(2, rows)


@corruption(
    imagenet_c=(25, 18, 15, 10, 7),
    cifar_10_c=(80, 65, 58, 50, 40),
    tiny_imagenet_c=(65, 58, 50, 40, 25),
    any_group=4,
)
def jpeg_compression(images: Tensor, quality: int, draws: Draws) -> Tensor:
    return round_trip(images, quality)


def _sample(images: Tensor, x: Tensor, y: Tensor, repeat_edge: bool) -> Tensor:
    """Bilinear samples, with the image mirrored about its edge pixels or, repeating them, about its edges."""
    height, width = images.shape[-2:]
    if repeat_edge:
        grid = [(2 * x + 1) / width - 1, (2 * y + 1) / height - 1]
    else:
        grid = [2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1]
    planes = torch.stack(grid, dim=1).permute(0, 2, 3, 1)  # interleaving them would take half as long as sampling
    return F.grid_sample(images, planes, padding_mode="reflection", align_corners=not repeat_edge)


@table
def _smoothing(length: int, sigma: float, device: torch.device) -> Tensor:
    """A Gaussian filter as a matrix, since the widest is longer than the image."""
    return constant(ndimage.gaussian_filter1d(np.eye(length), sigma, axis=0, mode="reflect", truncate=3), device)


@table
def _box_resize(length: int, small: int, device: torch.device) -> tuple[SparseMatrix, Tensor]:
    """Pillow's box filter as a matrix [small, length], and the indices of its nearest-neighbour enlargement."""
    shrink = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, small), Image.Resampling.BOX)
    enlarge = Image.fromarray(np.arange(small, dtype=np.int32)[None]).resize((length, 1), Image.Resampling.NEAREST)
    indices = constant(np.asarray(enlarge)[0].astype(np.int64), device)
    return SparseMatrix.of(sparse.csr_array(np.asarray(shrink)), device), indices
