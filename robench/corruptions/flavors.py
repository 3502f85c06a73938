"""Flavors: the published variants of the corruptions, which differ in their constants and image size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from robench.core.errors import unknown
from robench.corruptions.package import corrupt_with_package

IMAGENET_C_JPEG_QUALITY = 85
"""The quality at which ImageNet-C's generator saves its files."""


@dataclass(frozen=True)
class Flavor:
    """One benchmark's version of the 15 corruptions."""

    constants: str = "imagenet_c"
    """The key of this flavor's constants in each corruption's definition."""
    jpeg_quality: int | None = None
    """The quality of the final JPEG compression, if the published images have one."""
    external_corrupt: Callable[[Tensor, str, int, Sequence[int]], Tensor] | None = None
    """Another library's code for the standard 15, called with images, name, severity and seeds."""
    side: int = 224
    """The side of the published images, in pixels."""
    default_for_sides: range = range(0)
    """Images whose longer side is in this range get this flavor by default, and keep their size."""
    min_side: int = 32
    """The shortest side on which every corruption works."""
    cpu_chunk: int = 1
    """How many images a CPU corrupts at once: about as many as fit its cache."""


FLAVORS = {
    "imagenet-c": Flavor(jpeg_quality=IMAGENET_C_JPEG_QUALITY),
    "imagecorruptions": Flavor(external_corrupt=corrupt_with_package),
    "cifar-10-c": Flavor(constants="cifar_10_c", side=32, default_for_sides=range(16, 49), min_side=16, cpu_chunk=32),
    "tiny-imagenet-c": Flavor(
        constants="tiny_imagenet_c",
        jpeg_quality=IMAGENET_C_JPEG_QUALITY,
        side=64,
        default_for_sides=range(49, 81),
        min_side=16,
        cpu_chunk=8,
    ),
}


def find_flavor(name: str) -> Flavor:
    """Look up a flavor. An unknown name is a RobenchError."""
    if name not in FLAVORS:
        raise unknown("flavor", name, FLAVORS)
    return FLAVORS[name]


def fitting_flavor(size: tuple[int, int] | None) -> str:
    """The name of the default flavor for images of this height and width. None stands for images of mixed sizes."""
    if size is not None:
        for name, flavor in FLAVORS.items():
            if max(size) in flavor.default_for_sides and min(size) >= flavor.min_side:
                return name
    return "imagenet-c"
