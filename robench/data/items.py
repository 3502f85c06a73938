"""Checking the images that a Python caller passes in, and naming the cause if they are not plain, fixed pixels."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.core.errors import RobenchError, some
from robench.data.decoding import to_rgb

ROUNDING = 1e-5
"""How far outside [0, 1] a pixel may lie, as after undoing a normalisation. It is then clamped."""
RANDOM_TRANSFORM = re.compile(r"Rand|Jitter|Augment|AugMix|GaussianBlur|GaussianNoise|Elastic|Mixup|MixUp|CutMix")
"""Matches the class names of the random transforms of torchvision and timm. They only serve to word a message."""


def as_pair(item: Any) -> tuple[Any, Any]:
    """The image and the label of an item or a batch. Anything after them is ignored."""
    if not isinstance(item, tuple | list) or len(item) < 2 or isinstance(item[1], str):
        raise RobenchError("Each item of the data must be a pair of an image and a class index.")
    return item[0], item[1]


def is_batch(images: Any) -> bool:
    """Whether the first part of a pair holds several images, and not one."""
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def checked_label(label: Any) -> int:
    """The class index in a number, or in a list of one number, as MedMNIST has them."""
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, list) or not float(label).is_integer() or label < 0:
        raise RobenchError("Labels must be class indices from 0, one per image, and not one-hot.")
    return int(label)


def checked_image(image: Any, origin: object) -> Image.Image | Tensor:
    """An RGB PIL image, or `checked_pixels` of anything else. `origin` is the Dataset or loader that gave it."""
    return to_rgb(image) if isinstance(image, Image.Image) else checked_pixels(torch.as_tensor(image), origin)


def checked_pixels(image: Tensor, origin: object = None) -> Tensor:
    """The image [C, H, W] on the CPU, as uint8 or as float32 in [0, 1]. Any other range is refused."""
    if image.ndim != 3 or image.shape[0] not in (1, 3):
        raise RobenchError(f"Images must have the shape [3 or 1, height, width], not {list(image.shape)}.")
    image = image.detach().cpu()
    if image.dtype == torch.uint8:
        return image.clone()  # a Dataset may write its next image into the same buffer
    low = image.min().item()
    high = image.max().item()
    if not (low >= -ROUNDING and high <= 1 + ROUNDING):  # NaN fails too
        raise RobenchError(
            f"Pixels must lie in [0, 1] or be uint8, but these span [{low:.3g}, {high:.3g}].\n"
            + _range_advice(low, high, origin)
        )
    return image.float().clamp(0, 1)


def _range_advice(low: float, high: float, origin: object) -> str:
    def as_list(values: Any) -> str:
        return str([float(f"{value:.6g}") for value in torch.as_tensor(values).flatten().tolist()])

    for transform in _transforms_of(origin):
        if type(transform).__name__ == "Normalize" and hasattr(transform, "std"):
            return (
                "They are normalised, and attacks and corruptions need plain pixels. Take Normalize out of the data's "
                f"transform, and pass mean={as_list(transform.mean)}, std={as_list(transform.std)} instead."
            )
    if low >= 0 and 10 < high <= 255:  # no usual normalisation reaches 10
        return "They seem to run from 0 to 255. Divide them by 255, or pass them as uint8."
    return "If they are normalised, pass plain pixels, and give mean= and std= instead."


def image_bytes(image: Image.Image | Tensor) -> bytes:
    """The shape, type and pixels of a checked image, for checksums."""
    pixels = np.asarray(image)
    return f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()


def random_data_error(origin: object, other_cause: str = "") -> RobenchError:
    """The error for data that gives other images when it is read again. It names the random transforms, if it can."""
    names = [type(transform).__name__ for transform in _transforms_of(origin)]
    if random := list(dict.fromkeys(filter(RANDOM_TRANSFORM.search, names))):
        cause = f"it has random augmentation ({some(random)})"
    else:
        cause = f"it has random augmentation{other_cause}"
    return RobenchError(
        f"The data gives other images each time it is read: {cause}.\n"
        "A result on them could not be repeated or compared. Use the evaluation transform, without random steps."
    )


def _transforms_of(origin: object, depth: int = 0) -> Iterator[Any]:
    """Yield `origin` and what it wraps: a loader's Dataset, a Dataset's transform, and the steps of a Compose."""
    yield origin
    if depth > 8:  # objects may refer to each other
        return
    for name in ("loader", "dataset", "datasets", "transform", "transforms"):
        inner = getattr(origin, name, None)
        for each in inner if isinstance(inner, list | tuple) else [inner]:
            if each is not None:
                yield from _transforms_of(each, depth + 1)
