"""Resizing, cropping and converting images into a model's input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.runtime.classifier import Normalisation, interpolated


@dataclass(frozen=True)
class OwnCrop:
    """A model library's own resize and crop, from a PIL image to uint8.

    It is used unless `size` or `crop_pct` is changed.
    """

    function: Callable[[Image.Image], Tensor]
    size: tuple[int, int]
    crop_pct: float

    def __hash__(self) -> int:
        return id(self.function)


@dataclass(frozen=True)
class Preprocessing(Normalisation):
    """A model's resize, crop and normalisation, with timm's names. The default is ImageNet-C's crop, not normalised."""

    size: tuple[int, int] = (224, 224)
    """The height and width of the crop."""
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    grey: bool = False
    """Whether image files, which are decoded as RGB, are reduced to one channel."""
    own_crop: OwnCrop | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.1 <= self.crop_pct <= 2:
            raise RobenchError(f"`crop_pct=` is a fraction such as 0.875, from 0.1 to 2, and not {self.crop_pct}.")

    def in_words(self, cropped: bool) -> str:
        """Describe it for a log line. `cropped` is False if the images are used at their own size."""

        def numbers(values: Sequence[float]) -> str:
            return ",".join(f"{value:.4g}" for value in values)

        size = f"{self.size[0]}x{self.size[1]} px"
        crop = f"{self.crop_mode} crop of {self.crop_pct:.1%} after a {self.interpolation} resize"
        normalisation = f"normalised by mean {numbers(self.mean)} and std {numbers(self.std)}"
        parts = size, crop if cropped else "as they are", normalisation if self.normalises else "no normalisation"
        return ", ".join(parts) + (", as BGR" if self.channel_order == "bgr" else "")

    @classmethod
    def from_dict(cls, values: Settings) -> Self:
        return cls().changed(values)

    def changed(self, values: Settings) -> Self:
        """A copy with the settings that `values` gives. A single number as `mean` or `std` applies to every channel."""
        changes = {key: values[key] for key in (*self.as_dict(), "channel_order") if values.get(key) is not None}
        if "size" in changes:
            changes["size"] = tuple(changes["size"])
        return replace(self, **changes)

    def as_dict(self) -> dict[str, object]:
        """The settings as they are stored. Result keys are made from them, so this list must not change."""
        keys = ("size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
        return {key: getattr(self, key) for key in (*keys, *["channel_order"] * (self.channel_order != "rgb"))}

    @cached_property
    def _transform(self) -> Any:
        return create_transform(
            (3, *self.size),
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            mean=self.mean,
            normalize=False,
        )

    def crop(self, image: Image.Image | Tensor) -> Tensor:
        """Resize and crop a PIL image to a uint8 tensor.

        A tensor is the user's finished input, and is returned as it is.
        """
        if isinstance(image, Tensor):
            return image
        if self.crop_pct == 1 and image.size[::-1] == self.size:
            pixels = pil_to_tensor(image)
        elif (own := self.own_crop) and (own.size, own.crop_pct) == (self.size, self.crop_pct):
            pixels = own.function(image)
        else:
            pixels = self._transform(image)
        if self.grey and not is_grey(pixels):
            raise RobenchError("The model takes greyscale images, and some of these have colour. Convert them first.")
        return pixels[:1] if self.grey else pixels


def crop_share(crop: int, resized: int) -> float:
    """The `crop_pct` with which timm resizes to exactly `resized` pixels. It divides by `crop_pct` and rounds down."""
    share = crop / resized
    return share if math.floor(crop / share) == resized else math.nextafter(share, 0)


def to_unit(images: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Convert a batch to float32 in [0, 1]. It is contiguous by default, since torchattacks fails on channels-last."""
    if layout == torch.channels_last:  # quicker than contiguous(), and quickest on bytes
        images = torch.stack(images.unbind(1), dim=3).permute(0, 3, 1, 2)
    images = images.contiguous(memory_format=layout)
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def to_bytes(images: Tensor) -> Tensor:
    """Convert pixels in [0, 1] to uint8, rounding to the nearest level."""
    return images if images.dtype == torch.uint8 else (images * 255).round().to(torch.uint8)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a uint8 batch to `size`, without cropping."""
    if images.shape[-2:] == size:
        return images
    return interpolated(images.float(), size).round_().clamp_(0, 255).to(torch.uint8)


def is_grey(pixels: Tensor) -> bool:
    """Whether all channels of an image or a batch are equal."""
    return bool((pixels == pixels[..., :1, :, :]).all())


def as_picture(image: Image.Image | Tensor) -> Image.Image:
    """Convert a tensor [C, H, W] to an RGB PIL image. A PIL image is returned as it is."""
    if isinstance(image, Tensor):
        return Image.fromarray(to_bytes(image).expand(3, -1, -1).permute(1, 2, 0).numpy())
    return image
