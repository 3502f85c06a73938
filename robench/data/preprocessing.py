"""How a picture becomes a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from robench.core.errors import RobenchError


@dataclass(frozen=True)
class Preprocessing:
    """The default is the crop of ImageNet-C, without normalisation."""

    size: tuple[int, int] = (224, 224)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or not all(value > 0 for value in self.std):
            raise RobenchError("`mean=` and `std=` take three numbers each, and `std=` must be positive.")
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
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        chosen = {field.name: values[field.name] for field in fields(cls)}
        chosen.update({key: tuple(chosen[key]) for key in ("size", "mean", "std")})
        return cls(**chosen)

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
        return image if isinstance(image, Tensor) else self._transform(image)


def to_unit(images: Tensor) -> Tensor:
    """Contiguous float32 in [0, 1]. torchattacks cannot take channels-last input."""
    return (images.float() / 255 if images.dtype == torch.uint8 else images.float()).contiguous()


def to_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round().to(torch.uint8)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """A uint8 batch at another size, with nothing cropped."""
    if images.shape[-2:] == size:
        return images
    resized = F.interpolate(images.float(), size, mode="bilinear", antialias=True)
    return resized.round_().clamp_(0, 255).to(torch.uint8)


IMAGENET_C = Preprocessing()


def imagenet_c_crop(image: Image.Image | Tensor) -> Tensor:
    """The 224 px image that gets corrupted. A tensor is cropped already, so it is only resized."""
    return resize(to_bytes(image)[None], IMAGENET_C.size)[0] if isinstance(image, Tensor) else IMAGENET_C.crop(image)


def as_stored(image: Image.Image | Tensor) -> Tensor:
    return image if isinstance(image, Tensor) else pil_to_tensor(image)
