"""Linear filters that several corruptions share. Images are float [B, C, H, W]."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.fft import next_fast_len
from torch import Tensor

cached_table = lru_cache(maxsize=32)
"""Caches a function that builds a look-up table or filter from a severity, an image size and a device."""
TRUNCATION_NUDGE = 1e-3
"""Added before truncating to uint8. It outweighs float32 rounding, which would otherwise speckle flat areas."""


def device_tensor(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to `device`. Floats become float32, and integers keep their type."""
    return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=device)


class SparseMatrix(NamedTuple):
    """A matrix in CSR form, which can be multiplied with a dense one on any device."""

    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_array, device: torch.device) -> Self:
        return cls(
            columns=device_tensor(matrix.indices.astype(np.int32), device),
            row_starts=device_tensor(matrix.indptr[:-1].astype(np.int32), device),
            values=device_tensor(matrix.data, device),
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        # embedding_bag computes this product, and unlike torch.sparse it is fast and deterministic on every device.
        rows = dense.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return F.embedding_bag(self.columns, rows, self.row_starts, mode="sum", per_sample_weights=self.values)


def gaussian_weights(sigma: float, radius: int) -> np.ndarray:
    """A one-dimensional Gaussian kernel of `2 * radius + 1` taps that sum to 1."""
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return weights / weights.sum()


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """A separable Gaussian blur, cut off at four sigma and with the border pixels repeated, as scikit-image's is."""
    radius = int(4 * sigma + 0.5)
    weights = gaussian_weights(sigma, radius).tolist()
    images = F.pad(images, (radius,) * 4, mode="replicate")
    for axis in (2, 3):
        length = images.shape[axis] - 2 * radius
        centre = images.narrow(axis, radius, length)
        # Each pair of taps adds its weighted difference from the centre. A flat area then stays exact, which matters
        # once it is truncated to uint8.
        blurred = centre
        difference = torch.empty_like(centre)
        for offset in range(radius):
            before = images.narrow(axis, offset, length)
            after = images.narrow(axis, 2 * radius - offset, length)
            torch.add(before, after, out=difference).sub_(centre, alpha=2)
            if offset == 0:  # `centre` is a view of the input, and must not be changed
                blurred = centre.add(difference, alpha=weights[offset])
            else:
                blurred.add_(difference, alpha=weights[offset])
        images = blurred
    return images


class KernelSpectra(NamedTuple):
    """Square filter kernels in the Fourier domain, prepared for images of one size."""

    spectra: Tensor
    radius: int
    """Half of a kernel's side, which is the padding that the images need."""
    fft_size: list[int]


def kernel_spectra(kernels: Tensor, height: int, width: int) -> KernelSpectra:
    """Prepare kernels [B or 1, side, side] for `correlate` on images of this size."""
    radius = kernels.shape[-1] // 2
    fft_size = [next_fast_len(length + 2 * radius, real=True) for length in (height, width)]
    spectra = torch.fft.rfft2(kernels, fft_size).conj_physical_()[:, None]
    return KernelSpectra(spectra=spectra, radius=radius, fft_size=fft_size)


def correlate(images: Tensor, kernels: KernelSpectra, border: str) -> Tensor:
    """Filter images with the kernels, by FFT since they are up to 81 pixels wide. `border` is a mode of `F.pad`."""
    height, width = images.shape[-2:]
    padded = F.pad(images, (kernels.radius,) * 4, mode=border)
    spectrum = torch.fft.rfft2(padded, kernels.fft_size).mul_(kernels.spectra)
    return torch.fft.irfft2(spectrum, kernels.fft_size)[..., :height, :width] + TRUNCATION_NUDGE


def directional_blur(images: Tensor, radius: int, sigma: float, degrees: Tensor) -> Tensor:
    """Blur each image with half a Gaussian along its own angle in `degrees`.

    This is ImageMagick's motion blur, as the imagecorruptions package implements it.
    """
    height, width = images.shape[-2:]
    length = 2 * radius
    steps = torch.arange(length + 1, device=images.device)
    weights = torch.exp(-0.5 * (steps / sigma) ** 2)
    angle = torch.deg2rad(degrees)[:, None]
    down = (steps * angle.sin() - 0.5).ceil().long()
    right = (steps * angle.cos() - 0.5).ceil().long()
    # The reference drops the taps that are further away than the image is large.
    is_inside = (down.abs() < height) & (right.abs() < width)
    tap_weights = torch.where(is_inside, weights, 0) / weights.sum()
    side = 2 * length + 1
    kernels = images.new_zeros(len(images), side * side)
    kernels.scatter_add_(1, (down + length) * side + right + length, tap_weights)
    return correlate(images, kernel_spectra(kernels.view(-1, side, side), height, width), "replicate")


def zoom_taps(length: int, factor: float, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """The linear interpolation that enlarges the centre of one axis by `factor`, as `scipy.ndimage.zoom` does.

    Returns the two source indices and the two weights of each output sample, both as [zoomed length, 2]. With
    `centred`, the output is trimmed on both sides to `length`.
    """
    crop_length = int(np.ceil(length / factor))
    zoomed_length = round(crop_length * factor)
    position = np.arange(zoomed_length) * ((crop_length - 1) / (zoomed_length - 1))
    left = np.minimum(position.astype(int), crop_length - 2)
    indices = (length - crop_length) // 2 + np.stack([left, left + 1], axis=1)
    weights = np.stack([1 - (position - left), position - left], axis=1)
    weights[position > crop_length - 1] = 0  # rounding can put the last sample outside, where scipy gives 0
    if not centred:
        return indices, weights
    middle = slice((zoomed_length - length) // 2, (zoomed_length + length) // 2)
    return indices[middle], weights[middle]
