"""Linear filters that several corruptions share. Images are float [B, C, H, W]."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.fft import next_fast_len
from torch import Tensor

# Tables depend on severity, image size and device alone, and are built once.
table = lru_cache(maxsize=32)


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=device)


class SparseMatrix(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: sparse.csr_array, device: torch.device) -> Self:
        parts = matrix.indices.astype(np.int32), matrix.indptr[:-1].astype(np.int32), matrix.data
        return cls(*(constant(part, device) for part in parts))

    def __matmul__(self, dense: Tensor) -> Tensor:
        # The one form of this product that is fast and deterministic on every device.
        rows = dense.contiguous().float()
        return F.embedding_bag(self.columns, rows, self.row_starts, mode="sum", per_sample_weights=self.values)


def gaussian_weights(sigma: float, radius: int) -> np.ndarray:
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return weights / weights.sum()


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """With the nearest pixel beyond the border, cut off at four sigma."""
    radius = int(4 * sigma + 0.5)
    weights = gaussian_weights(sigma, radius).tolist()
    images = F.pad(images, (radius,) * 4, mode="replicate")
    for axis in (2, 3):
        length = images.shape[axis] - 2 * radius
        centre = images.narrow(axis, radius, length)
        # Summing differences keeps a flat area exact, which matters once it is truncated to uint8.
        blurred, pair = centre, torch.empty_like(centre)
        for offset in range(radius):
            torch.add(images.narrow(axis, offset, length), images.narrow(axis, 2 * radius - offset, length), out=pair)
            add = blurred.add_ if offset else centre.add
            blurred = add(pair.sub_(centre, alpha=2), alpha=weights[offset])
        images = blurred
    return images


class Kernels(NamedTuple):
    """Square kernels, as their spectra for images of one size."""

    spectra: Tensor
    reach: int
    size: list[int]


def transformed(kernels: Tensor, height: int, width: int) -> Kernels:
    """From [B or 1, side, side]."""
    reach = kernels.shape[-1] // 2
    size = [next_fast_len(length + 2 * reach, real=True) for length in (height, width)]
    return Kernels(torch.fft.rfft2(kernels, size).conj_physical_()[:, None], reach, size)


def correlate(images: Tensor, kernels: Kernels, border: str) -> Tensor:
    """Slide the kernels over the padded images. By FFT, since they are up to 81 pixels wide."""
    height, width = images.shape[-2:]
    spectrum = torch.fft.rfft2(F.pad(images, (kernels.reach,) * 4, mode=border), kernels.size).mul_(kernels.spectra)
    # The nudge outweighs the FFT's rounding, which would otherwise speckle flat areas on truncation.
    return torch.fft.irfft2(spectrum, kernels.size)[..., :height, :width] + 1e-3


def streak(images: Tensor, radius: int, sigma: float, degrees: Tensor) -> Tensor:
    """ImageMagick's motion blur, as imagecorruptions does it: half a Gaussian along each image's direction."""
    reach = 2 * radius
    steps = torch.arange(reach + 1, device=images.device)
    weights = torch.exp(-0.5 * (steps / sigma) ** 2)
    angle = torch.deg2rad(degrees)[:, None]
    down, right = ((steps * part - 0.5).ceil().long() for part in (angle.sin(), angle.cos()))
    inside = (down.abs() < images.shape[-2]) & (right.abs() < images.shape[-1])
    side = 2 * reach + 1
    kernels = images.new_zeros(len(images), side * side)
    kernels.scatter_add_(1, (down + reach) * side + right + reach, inside * weights / weights.sum())
    return correlate(images, transformed(kernels.view(-1, side, side), *images.shape[-2:]), "replicate")


def zoom_taps(length: int, factor: float, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Source indices and weights, each [zoomed length, 2], that enlarge an axis's centre as scipy's zoom does.

    `centred` trims them to `length` from both ends.
    """
    kept = int(np.ceil(length / factor))
    zoomed = round(kept * factor)
    position = np.arange(zoomed) * ((kept - 1) / (zoomed - 1))
    low = np.minimum(position.astype(int), kept - 2)
    weights = np.stack([1 - (position - low), position - low], axis=1)
    weights[position > kept - 1] = 0  # rounding can put the last sample outside, where scipy gives 0
    part = slice((zoomed - length) // 2, (zoomed + length) // 2) if centred else slice(None)
    return (length - kept) // 2 + np.stack([low, low + 1], axis=1)[part], weights[part]
