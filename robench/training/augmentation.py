"""timm's training augmentation, with the same random draws, and with faster versions of its slowest steps."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose, RandomCrop

from robench.core.errors import RobenchError
from robench.data.preprocessing import Preprocessing
from robench.training.recipe import Recipe

MIN_SIDE_FOR_FAST_PATHS = 128
"""On smaller images, Pillow is just as fast."""
SHIFTS: dict[str, dict[str, Any]] = {
    "ShearX": {"vertical": False, "shears": True},
    "ShearY": {"vertical": True, "shears": True},
    "TranslateXRel": {"vertical": False, "shears": False},
    "TranslateYRel": {"vertical": True, "shears": False},
}
"""The RandAugment operations that `shifted` replaces, by timm's names, with its keywords for each."""
CUBIC = np.array([[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]], np.float32)
"""Pillow's bicubic kernel for affine transforms.

Row k has the four neighbours' weights for the k-th power of the offset.
"""


def timm_steps(recipe: Recipe, preprocessing: Preprocessing) -> list[Callable[[Any], Any]]:
    """The PIL-to-PIL steps of timm's training transform. The first is the random crop."""
    try:
        whole = create_transform(
            (3, *preprocessing.size),
            is_training=True,
            scale=(recipe.min_crop_area, 1.0),
            hflip=recipe.hflip,
            color_jitter=0,
            auto_augment=recipe.auto_augment or None,
            interpolation=recipe.interpolation,
            mean=preprocessing.mean,
            use_prefetcher=True,
        )
    except (AssertionError, ValueError) as error:
        raise RobenchError(f"auto_augment = '{recipe.auto_augment}' is not a policy that timm knows.") from error
    return list(whole.transforms[:-1])


class DecodedImage:
    """A PIL image that caches its tensor, since repeated augmentation crops it several times."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture

    @cached_property
    def pixels(self) -> Tensor:
        """The image as uint8 [1, 3, H, W], channels-last."""
        return torch.from_numpy(np.array(self.picture)).permute(2, 0, 1)[None]


class Augmentation:
    """Applies a recipe's random crop, flip and RandAugment to one image."""

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing) -> None:
        crop, *self.later_steps = timm_steps(recipe, preprocessing)
        self.crop: Any = crop
        self.interpolation = recipe.interpolation
        large = min(preprocessing.size) >= MIN_SIDE_FOR_FAST_PATHS
        self.crops_in_torch = large and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if recipe.crop_padding:
            shift = RandomCrop(preprocessing.size, recipe.crop_padding)
            self.crop = Compose([partial(ImageOps.fit, size=preprocessing.size[::-1]), shift])
            self.crops_in_torch = False
        for operation in (each for step in self.later_steps for each in getattr(step, "ops", ())):
            if large and operation.name in SHIFTS and operation.kwargs["resample"] == Image.Resampling.BICUBIC:
                operation.aug_fn = partial(shifted, **SHIFTS[operation.name])

    def __call__(self, source: DecodedImage) -> Image.Image:
        picture = self._cropped(source) if self.crops_in_torch else self.crop(source.picture)
        for step in self.later_steps:
            picture = step(picture)
        return picture

    def _cropped(self, source: DecodedImage) -> Image.Image:
        """timm's random resized crop, done by torch, which has Pillow's filters in vector instructions."""
        top, left, height, width = self.crop.get_params(source.picture, self.crop.scale, self.crop.ratio)
        region = source.pixels[..., top : top + height, left : left + width].contiguous(
            memory_format=torch.channels_last
        )
        resized = F.interpolate(region, self.crop.size, mode=self.interpolation, antialias=True)
        return Image.fromarray(resized[0].permute(1, 2, 0).numpy())


def shifted(
    picture: Image.Image, amount: float, *, vertical: bool, shears: bool, fillcolor: tuple[int, ...], **_: object
) -> Image.Image:
    """A faster version of Pillow's bicubic shear or translation.

    Each line of pixels moves as a whole, so a pixel needs 4 neighbours where a general affine transform reads 16.
    """
    pixels = np.asarray(picture.transpose(Image.Transpose.TRANSPOSE) if vertical else picture)
    lines, length, _channels = pixels.shape
    offsets = amount * (np.arange(lines) + 0.5 if shears else np.full(lines, length))
    whole = np.floor(offsets).astype(int)
    weights = torch.from_numpy(np.vander(offsets - whole, 4, increasing=True).astype(np.float32) @ CUBIC)
    margin = np.abs(whole).max() + 3
    padded = np.hstack([np.tile(pixels[:, :1], (1, margin, 1)), pixels, np.tile(pixels[:, -1:], (1, margin, 1))])
    windows = sliding_window_view(padded.reshape(lines, -1), 3 * (length + 3), axis=1)
    moved = torch.from_numpy(windows[np.arange(lines), 3 * (margin + whole - 1)]).float()
    mixed = moved[:, : 3 * length] * weights[:, :1]
    for tap in (1, 2, 3):
        mixed.addcmul_(moved[:, 3 * tap : 3 * (tap + length)], weights[:, tap, None])
    result = Image.fromarray(mixed.add_(1e-3).clamp_(0, 255).to(torch.uint8).view(pixels.shape).numpy())
    sources = np.arange(length) + 0.5 + offsets[:, None]
    result.paste(fillcolor, mask=Image.fromarray((sources < 0) | (sources >= length)))
    return result.transpose(Image.Transpose.TRANSPOSE) if vertical else result
