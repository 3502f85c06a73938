"""How a picture becomes a model's input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from robench.core.condition import Settings
from robench.core.errors import RobenchError


@dataclass(frozen=True)
class OwnCrop:
    """A library's own way from a picture to uint8 pixels. It holds as long as these two settings do."""

    function: Callable[[Image.Image], Tensor]
    size: tuple[int, int]
    crop_pct: float

    def __hash__(self) -> int:
        return id(self.function)


@dataclass(frozen=True)
class Preprocessing:
    """The default is the crop of ImageNet-C, without normalisation."""

    size: tuple[int, int] = (224, 224)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    grey: bool = False
    """Whether pictures, which are read as RGB, become one channel."""
    own_crop: OwnCrop | None = None

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or not all(value > 0 for value in self.std):
            raise RobenchError("`mean=` and `std=` take one number or three each, and `std=` must be positive.")
        if not all(value <= 1 for value in (*self.mean, *self.std)):
            raise RobenchError("`mean=` and `std=` apply to pixels in [0, 1]. Divide them by 255.")
        if not 0.1 <= self.crop_pct <= 2:
            raise RobenchError(f"`crop_pct=` is a fraction such as 0.875, from 0.1 to 2, and not {self.crop_pct}.")

    def in_words(self, cropped: bool) -> str:
        def numbers(values: Sequence[float]) -> str:
            return ",".join(f"{value:.4g}" for value in values)

        size = f"{self.size[0]}x{self.size[1]} px"
        crop = f"{self.crop_mode} crop of {self.crop_pct:.1%} after a {self.interpolation} resize"
        normalisation = f"normalised by mean {numbers(self.mean)} and std {numbers(self.std)}"
        parts = size, crop if cropped else "as they are", normalisation if self.normalises else "no normalisation"
        return ", ".join(parts)

    @property
    def normalises(self) -> bool:
        return set(self.mean) != {0} or set(self.std) != {1}

    @classmethod
    def from_dict(cls, values: Settings) -> Self:
        return cls().changed(values)

    def changed(self, values: Settings) -> Self:
        """One number as the mean or the deviation holds for every channel."""
        chosen = {key: values[key] for key in self.as_dict() if values.get(key) is not None}
        chosen |= {key: tuple(chosen[key]) for key in ("size", "mean", "std") if key in chosen}
        return replace(
            self, **chosen | {key: chosen[key] * 3 for key in ("mean", "std") if len(chosen.get(key, ())) == 1}
        )

    def as_dict(self) -> dict[str, object]:
        """Written out, because models' digests and results' keys are made from it."""
        return {key: getattr(self, key) for key in ("size", "crop_pct", "crop_mode", "interpolation", "mean", "std")}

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
        """A picture resized and cropped, as uint8. A tensor is the user's finished input and passes through."""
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
    """The `crop_pct` that resizes to just that many pixels. timm divides by it and rounds down."""
    share = crop / resized
    return share if math.floor(crop / share) == resized else math.nextafter(share, 0)


def to_unit(images: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Float32 in [0, 1]. torchattacks cannot take channels-last input."""
    if layout == torch.channels_last:  # quicker than contiguous(), and quickest on bytes
        images = torch.stack(images.unbind(1), dim=3).permute(0, 3, 1, 2)
    images = images.contiguous(memory_format=layout)
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def to_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round().to(torch.uint8)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """A uint8 batch at another size, with nothing cropped."""
    if images.shape[-2:] == size:
        return images
    return interpolated(images.float(), size).round_().clamp_(0, 255).to(torch.uint8)


def interpolated(images: Tensor, size: tuple[int, int]) -> Tensor:
    """MPS has no gradient for this, so there it runs on the CPU."""
    source = images.cpu() if images.is_mps else images
    return F.interpolate(source, size, mode="bilinear", antialias=True).to(images.device)


def is_grey(pixels: Tensor) -> bool:
    return bool((pixels == pixels[..., :1, :, :]).all())


def as_picture(image: Image.Image | Tensor) -> Image.Image:
    return (
        Image.fromarray(to_bytes(image).expand(3, -1, -1).permute(1, 2, 0).numpy())
        if isinstance(image, Tensor)
        else image
    )
