"""JPEG compression and decompression, with libjpeg's result on every device."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from robench.corruptions.filters import constant, table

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


def encode(image: Tensor, quality: int) -> bytes:
    """One uint8 image [3, H, W] as a JPEG file."""
    file = io.BytesIO()
    planes = [Image.fromarray(plane) for plane in image.cpu().numpy()]
    Image.merge("RGB", planes).save(file, "JPEG", quality=quality)
    return file.getvalue()


def round_trip(images: Tensor, quality: int) -> Tensor:
    """uint8 images as they are after being saved as JPEG and read back."""
    height, width = images.shape[-2:]
    many_small = len(images) >= 16 and height * width <= 32 * 32  # then the calls cost libjpeg more than the work
    if images.is_cuda or (many_small and images.is_cpu and height % 16 == width % 16 == 0):
        return round_trip_in_torch(images, quality)
    decoded = np.empty(images.shape, np.uint8)
    for target, image in zip(decoded, images.cpu(), strict=True):
        picture = Image.frombytes("RGB", (width, height), encode(image, quality), "jpeg", "RGB", "")
        for plane, band in zip(target, "RGB", strict=True):
            plane[:] = np.frombuffer(picture.tobytes("raw", band), np.uint8).reshape(height, width)
    return torch.from_numpy(decoded).to(images.device)


def round_trip_in_torch(images: Tensor, quality: int) -> Tensor:
    """The lossy steps of baseline 4:2:0 JPEG, in libjpeg's integer arithmetic. Images are over 4 px wide.

    libjpeg fills its blocks by repeating the edge: columns before it halves the chroma, and all but one row after.
    """
    height, width = images.shape[-2:]
    red, green, blue = _extended(images, rows=2, columns=16).int().unbind(1)
    luma = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16
    differences = [-11059 * red - 21709 * green + 32768 * blue, 32768 * red - 27439 * green - 5329 * blue]
    chroma = (torch.stack(differences, dim=1) + (128 << 16) + 32767) >> 16
    sums = chroma.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).sum(dim=(3, 5))
    chroma = (sums + 1 + torch.arange(sums.shape[-1], device=images.device) % 2) >> 2

    dct, luma_steps, chroma_steps = _tables(quality, images.device)
    luma = _quantized(_extended(luma, rows=8), dct, luma_steps)[..., :height, :width]
    chroma = _quantized(_extended(chroma, rows=8), dct, chroma_steps)[..., : (height + 1) // 2, : (width + 1) // 2]
    cb, cr = (_doubled(chroma)[..., :height, :width] - 128).unbind(1)
    offsets = torch.stack([91881 * cr, -22554 * cb - 46802 * cr, 116130 * cb], dim=1)
    return (luma[:, None] + ((offsets + 32768) >> 16)).clamp_(0, 255).to(torch.uint8)


def _extended(planes: Tensor, rows: int, columns: int = 1) -> Tensor:
    """With the last row and column repeated, up to a multiple of `rows` and of `columns`."""
    for axis, multiple in ((-2, rows), (-1, columns)):
        if lacking := -planes.shape[axis] % multiple:
            planes = torch.cat([planes, *[planes.narrow(axis, -1, 1)] * lacking], dim=axis)
    return planes


def _quantized(planes: Tensor, dct: Tensor, steps: Tensor) -> Tensor:
    """Through the DCT, the quantiser and back. float64 holds these integers exactly, and has a GPU matmul."""

    def descale(values: Tensor, bits: int) -> Tensor:
        return values.mul_(2.0**-bits).add_(0.5).floor_()

    blocks = (planes - 128).double().unflatten(-1, (-1, 8)).unflatten(-3, (-1, 8)).transpose(-3, -2)
    coefficients = descale(descale(blocks @ dct.T, 11).mT @ dct.T, 15)  # columns first, like `steps`
    coefficients = (coefficients.abs() / (8 * steps) + 0.5).floor_() * steps * coefficients.sign()
    blocks = descale(descale(coefficients @ dct, 11).mT @ dct, 18)
    return (blocks + 128).clamp_(0, 255).int().transpose(-3, -2).reshape(planes.shape)


def _doubled(chroma: Tensor) -> Tensor:
    """libjpeg's triangle filter, which weighs the nearer sample 3 to 1 on each axis."""
    padded = F.pad(chroma.float(), (1, 1, 1, 1), mode="replicate").int()
    near = 3 * padded[:, :, 1:-1]
    rows = torch.stack([near + padded[:, :, :-2], near + padded[:, :, 2:]], dim=3).flatten(2, 3)
    near = 3 * rows[..., 1:-1]
    return torch.stack([near + rows[..., :-2] + 8, near + rows[..., 2:] + 7], dim=4).flatten(3) >> 4


@table
def _tables(quality: int, device: torch.device) -> tuple[Tensor, ...]:
    """The DCT, and the luma and chroma quantiser steps as libjpeg itself chooses them."""
    left = np.array(DCT_LEFT_HALF)
    dct = np.hstack([left, left[:, ::-1] * (-1) ** np.arange(8)[:, None]])
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, "JPEG", quality=quality)
    steps = Image.open(file).quantization  # type: ignore[attr-defined]
    return tuple(constant(part, device).double() for part in (dct, *(np.reshape(steps[i], (8, 8)).T for i in (0, 1))))
