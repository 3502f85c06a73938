"""Choosing the corruptions' flavor for a data set, and the crop that is applied before corrupting."""

import logging
from functools import partial

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from robench.core.condition import SMALL_FLAVORS
from robench.corruptions.definition import FLAVORS, fitting_flavor
from robench.data.batches import Crop
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, resize, to_bytes

log = logging.getLogger(__name__)


IMAGENET_C = Preprocessing()
LARGEST_OWN_SIDE = max(flavor.default_for_sides.stop for flavor in FLAVORS.values()) - 1
"""The flavors for small images corrupt them at their own size, up to this many pixels."""


def flavor_for(images: ImageSet, asked: str | None) -> str:
    """The flavor that was asked for, or else the one that suits the image size. `images` must be a whole split."""
    flavor = asked or fitting_flavor(images.common_size)
    if not asked and flavor in SMALL_FLAVORS:
        log.info(
            "The images are small, so they get the %s corruptions at their own size. `flavor=` chooses others.", flavor
        )
    return flavor


def crop_for(flavor: str, images: ImageSet) -> Crop:
    """The function that brings an image to the size at which this flavor corrupts it."""
    if flavor not in SMALL_FLAVORS:
        return imagenet_c_crop
    size = images.common_size
    if size and FLAVORS[flavor].min_side <= min(size) and max(size) <= LARGEST_OWN_SIDE:
        return partial(_cropped, Preprocessing(size, crop_pct=1))
    return partial(_cropped, Preprocessing((FLAVORS[flavor].side,) * 2, crop_pct=1))


def imagenet_c_crop(image: Image.Image | Tensor) -> Tensor:
    """Resize the shorter side to 256 px, and crop the central 224."""
    return _cropped(IMAGENET_C, image)


def _cropped(preprocessing: Preprocessing, image: Image.Image | Tensor) -> Tensor:
    """A tensor is cropped already, so it is only resized."""
    if isinstance(image, Tensor):
        return resize(to_bytes(image)[None], preprocessing.size)[0]
    return preprocessing.crop(image)


def as_stored(image: Image.Image | Tensor) -> Tensor:
    """An image as a uint8 tensor, without resizing or cropping. It is the crop for sets that are corrupted already."""
    return to_bytes(image) if isinstance(image, Tensor) else pil_to_tensor(image)
