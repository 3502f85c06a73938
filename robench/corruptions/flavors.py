"""The protocols under which the corruptions are published."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from robench.core.errors import unknown
from robench.corruptions.package import corrupt_with_package

IMAGENET_C_JPEG_QUALITY = 85


@dataclass(frozen=True)
class Flavor:
    constants: str = "imagenet_c"
    """Which of each corruption's tables it uses."""
    jpeg_quality: int | None = None
    """Of the files that its images are saved as."""
    generator: Callable[[Tensor, str, int, Sequence[int]], Tensor] | None = None
    """Other code than robench's, for the standard 15."""
    side: int = 224
    own_sides: range = range(0)
    """The image sizes that it is the default for."""
    min_side: int = 32
    cpu_group: int = 1
    """How many images go through together on a CPU: as many as fit its cache."""


FLAVORS = {
    "imagenet-c": Flavor(jpeg_quality=IMAGENET_C_JPEG_QUALITY),
    "imagecorruptions": Flavor(generator=corrupt_with_package),
    "cifar-10-c": Flavor("cifar_10_c", side=32, own_sides=range(16, 49), min_side=16, cpu_group=32),
    "tiny-imagenet-c": Flavor(
        "tiny_imagenet_c", IMAGENET_C_JPEG_QUALITY, side=64, own_sides=range(49, 81), min_side=16, cpu_group=8
    ),
}


def find_flavor(name: str) -> Flavor:
    if name not in FLAVORS:
        raise unknown("flavor", name, FLAVORS)
    return FLAVORS[name]


def fitting_flavor(size: tuple[int, int] | None) -> str:
    """For images that all have this size, or with None for images of several sizes."""
    fitting = (
        name
        for name, flavor in FLAVORS.items()
        if size and max(size) in flavor.own_sides and min(size) >= flavor.min_side
    )
    return next(fitting, "imagenet-c")
