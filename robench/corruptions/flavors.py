"""The protocols under which the corruptions are published."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from robench.core.errors import unknown
from robench.corruptions.package import corrupt_with_package

IMAGENET_C_JPEG_QUALITY = 85


@dataclass(frozen=True)
class Flavor:
    jpeg_quality: int | None = None
    """Of the files that its images are saved as."""
    generator: Callable[[Tensor, str, int, Sequence[int]], Tensor] | None = None
    """Other code than robench's, for the standard 15."""


FLAVORS = {
    "imagenet-c": Flavor(jpeg_quality=IMAGENET_C_JPEG_QUALITY),
    "imagecorruptions": Flavor(generator=corrupt_with_package),
}


def find_flavor(name: str) -> Flavor:
    if name not in FLAVORS:
        raise unknown("flavor", name, FLAVORS)
    return FLAVORS[name]
