"""JPEG compression and decompression, with libjpeg's result on every device."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from robench.corruptions.filters import cached_table, device_tensor

# The linear map of libjpeg's integer DCT ("islow"), in 13-bit fixed point. Rows are frequencies; the
# right half of each row mirrors the left, with the sign flipped in odd rows.
DCT_LEFT_HALF = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
MIN_IMAGES_FOR_TORCH = 16
"""From this many small images on, the overhead of calling libjpeg for each makes torch faster on a CPU too."""
MAX_PIXELS_FOR_TORCH = 32 * 32
"""The size of those small images."""


def encode(image: Tensor, quality: int) -> bytes:
    """Encode one uint8 image [3, H, W] as the bytes of a JPEG file."""
    file = io.BytesIO()
    planes = [Image.fromarray(plane) for plane in image.cpu().numpy()]
    Image.merge("RGB", planes).save(file, "JPEG", quality=quality)
    return file.getvalue()


def round_trip(images: Tensor, quality: int) -> Tensor:
    """Compress uint8 images [B, 3, H, W] as JPEG and decode them again, by torch or libjpeg as is faster."""
    height, width = images.shape[-2:]
    are_many_and_small = len(images) >= MIN_IMAGES_FOR_TORCH and height * width <= MAX_PIXELS_FOR_TORCH
    need_no_padding = height % 16 == 0 and width % 16 == 0
    if images.is_cuda or (images.is_cpu and are_many_and_small and need_no_padding):
        return round_trip_in_torch(images, quality)
    decoded = np.empty(images.shape, np.uint8)
    for target, image in zip(decoded, images.cpu(), strict=True):
        picture = Image.frombytes("RGB", (width, height), encode(image, quality), "jpeg", "RGB", "")
        for plane, band in zip(target, "RGB", strict=True):
            plane[:] = np.frombuffer(picture.tobytes("raw", band), np.uint8).reshape(height, width)
    return torch.from_numpy(decoded).to(images.device)


def round_trip_in_torch(images: Tensor, quality: int) -> Tensor:
    """The lossy steps of baseline 4:2:0 JPEG, in libjpeg's integer arithmetic. Images must be over 4 px wide.

    libjpeg pads an image to whole blocks by repeating its edge. It pads the columns before it subsamples the chroma,
    and all but one of the rows afterwards, and so does this function.
    """
    height, width = images.shape[-2:]

    # RGB to YCbCr, with libjpeg's coefficients in 16-bit fixed point.
    red, green, blue = _pad_by_repeating(images, rows=2, columns=16).int().unbind(1)
    luma = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16
    differences = [-11059 * red - 21709 * green + 32768 * blue, 32768 * red - 27439 * green - 5329 * blue]
    chroma = (torch.stack(differences, dim=1) + (128 << 16) + 32767) >> 16

    # Average the chroma over 2x2 pixels. libjpeg alternates the rounding bias between 1 and 2 along a row.
    sums = chroma.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).sum(dim=(3, 5))
    chroma = (sums + 1 + torch.arange(sums.shape[-1], device=images.device) % 2) >> 2

    dct, luma_steps, chroma_steps = _tables(quality, images.device)
    luma = _quantize_blocks(_pad_by_repeating(luma, rows=8), dct, luma_steps)
    chroma = _quantize_blocks(_pad_by_repeating(chroma, rows=8), dct, chroma_steps)
    luma = luma[..., :height, :width]
    chroma = chroma[..., : (height + 1) // 2, : (width + 1) // 2]

    # YCbCr back to RGB.
    cb, cr = (_upsample_chroma(chroma)[..., :height, :width] - 128).unbind(1)
    offsets = torch.stack([91881 * cr, -22554 * cb - 46802 * cr, 116130 * cb], dim=1)
    return (luma[:, None] + ((offsets + 32768) >> 16)).clamp_(0, 255).to(torch.uint8)


def _pad_by_repeating(planes: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Repeat the last row and column until the size is a multiple of `rows` and of `columns`."""
    for axis, multiple in ((-2, rows), (-1, columns)):
        if missing := -planes.shape[axis] % multiple:
            planes = torch.cat([planes, *[planes.narrow(axis, -1, 1)] * missing], dim=axis)
    return planes


def _quantize_blocks(planes: Tensor, dct: Tensor, steps: Tensor) -> Tensor:
    """Take each 8x8 block through the DCT, the quantiser with these `steps`, and the inverse DCT.

    The integer arithmetic is done in float64, which holds it exactly and has a matrix product on GPUs.
    """

    def descale(values: Tensor, bits: int) -> Tensor:
        """libjpeg's DESCALE: a right shift that rounds to the nearest integer."""
        return values.mul_(2.0**-bits).add_(0.5).floor_()

    blocks = (planes - 128).double().unflatten(-1, (-1, 8)).unflatten(-3, (-1, 8)).transpose(-3, -2)
    coefficients = descale(descale(blocks @ dct.T, 11).mT @ dct.T, 15)  # columns first, like `steps`
    coefficients = (coefficients.abs() / (8 * steps) + 0.5).floor_() * steps * coefficients.sign()
    blocks = descale(descale(coefficients @ dct, 11).mT @ dct, 18)
    return (blocks + 128).clamp_(0, 255).int().transpose(-3, -2).reshape(planes.shape)


def _upsample_chroma(chroma: Tensor) -> Tensor:
    """Double the resolution with libjpeg's triangle filter, which weighs the nearer sample 3 to 1 on each axis."""
    padded = F.pad(chroma.float(), (1, 1, 1, 1), mode="replicate").int()
    near = 3 * padded[:, :, 1:-1]
    rows = torch.stack([near + padded[:, :, :-2], near + padded[:, :, 2:]], dim=3).flatten(2, 3)
    near = 3 * rows[..., 1:-1]
    return torch.stack([near + rows[..., :-2] + 8, near + rows[..., 2:] + 7], dim=4).flatten(3) >> 4


@cached_table
def _tables(quality: int, device: torch.device) -> tuple[Tensor, ...]:
    """The DCT matrix, and the luma and chroma quantiser steps, which are read from a file that libjpeg wrote."""
    left = np.array(DCT_LEFT_HALF)
    dct = np.hstack([left, left[:, ::-1] * (-1) ** np.arange(8)[:, None]])
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, "JPEG", quality=quality)
    steps = Image.open(file).quantization  # type: ignore[attr-defined]
    luma_steps = np.reshape(steps[0], (8, 8)).T
    chroma_steps = np.reshape(steps[1], (8, 8)).T
    return tuple(device_tensor(array, device).double() for array in (dct, luma_steps, chroma_steps))
