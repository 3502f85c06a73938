"""Corrupting a batch of images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES, Condition
from robench.core.errors import RobenchError
from robench.corruptions.definition import find_corruption
from robench.corruptions.draws import Draws, image_seeds
from robench.corruptions.flavors import IMAGENET_C_JPEG_QUALITY, find_flavor
from robench.corruptions.jpeg import round_trip


def apply(
    images: Tensor,
    corruption: str,
    severity: int,
    seed: int = 0,
    *,
    ids: Sequence[str] | None = None,
    flavor: str = "imagenet-c",
    jpeg: bool = False,
) -> Tensor:
    """Apply one corruption to a batch of images, on their device and at their size.

    An image's random numbers depend only on `seed`, the corruption, the severity and the image's id. So the same id
    gets the same noise in any batch and on any device.

    Args:
        images: A uint8 tensor of shape [N, 3, H, W], or [N, 1, H, W] for greyscale. It is not changed.
        corruption: One of ImageNet-C's 15 names, such as "fog", or a name given to `robench.register_corruption`.
        severity: From 1 to 5. Severity 0 returns a copy of the images.
        seed: Seeds the random corruptions.
        ids: A name for each image, which seeds its random numbers. The default is its position in the batch, so pass
            ids when you corrupt a data set batch by batch, or every batch gets the same noise.
        flavor: Whose constants to use: "imagenet-c", "cifar-10-c" or "tiny-imagenet-c". "imagecorruptions" calls that
            package itself, on the CPU.
        jpeg: Whether to add the JPEG compression at quality 85 with which ImageNet-C's files were saved.

    Returns:
        The corrupted images, with the shape, dtype and device of `images`.

    Raises:
        RobenchError: If a name is unknown, the severity is out of range, or the images are not such a tensor.

    Example:
        >>> import torch
        >>> from robench.corruptions import apply
        >>> images = torch.full((2, 3, 32, 32), 128, dtype=torch.uint8)
        >>> noisy = apply(images, "gaussian_noise", severity=1, ids=["cat", "dog"])
        >>> noisy.shape, noisy.dtype
        (torch.Size([2, 3, 32, 32]), torch.uint8)
        >>> torch.equal(noisy[1:], apply(images[1:], "gaussian_noise", severity=1, ids=["dog"]))
        True
    """
    return _apply(images, corruption, severity, seed=seed, ids=ids, flavor_name=flavor, jpeg=jpeg, draws=None)


def _apply(
    images: Tensor,
    corruption: str,
    severity: int,
    *,
    seed: int,
    ids: Sequence[str] | None,
    flavor_name: str,
    jpeg: bool,
    draws: Draws | None,
) -> Tensor:
    """`apply`, optionally with random numbers that were prefetched."""
    definition = find_corruption(corruption)
    flavor = find_flavor(flavor_name)
    is_uint8_batch = isinstance(images, Tensor) and images.dtype == torch.uint8 and images.ndim == 4
    if not is_uint8_batch or images.shape[1] not in (1, 3):
        raise RobenchError("Corruptions take a uint8 tensor of shape [N, 3, H, W], or [N, 1, H, W].")
    if min(images.shape[2:]) < flavor.min_side:
        raise RobenchError(f"The {flavor_name} corruptions need images of at least {flavor.min_side} px a side.")
    if ids is not None and len(ids) != len(images):
        raise RobenchError(f"There are {len(images)} images but {len(ids)} ids.")
    check_severity(severity)
    if severity == 0 or not len(images):
        return images.clone()
    if draws is None:
        seeds = image_seeds(seed, definition.name, severity, range(len(images)) if ids is None else ids)
        draws = Draws(seeds, images.device)
    channels = images.shape[1]

    def postprocess(corrupted: Tensor) -> Tensor:
        if channels == 1:
            # A greyscale image keeps the green channel. Averaging the three would weaken the noise.
            corrupted = corrupted[:, 1:2]
        if jpeg:
            corrupted = round_trip(corrupted.expand(-1, 3, -1, -1), IMAGENET_C_JPEG_QUALITY)[:, :channels]
        return corrupted

    rgb = images.expand(-1, 3, -1, -1)
    if flavor.external_corrupt and definition.name in CORRUPTION_SUITE:
        return postprocess(flavor.external_corrupt(rgb, definition.name, severity, draws.seeds))
    return definition.apply(rgb, severity, draws, flavor, postprocess)


def apply_condition(
    images: Tensor,
    condition: Condition,
    seed: int,
    ids: Sequence[str],
    *,
    jpeg: bool = True,
    draws: Draws | None = None,
) -> Tensor:
    """Corrupt images as a measurement does under `condition`, including its flavor's final JPEG compression.

    A caller that saves the images as JPEG itself passes `jpeg=False`. `draws` are the random numbers of this condition
    and these images, if they were prefetched.
    """
    if not condition.severity:
        return images
    return _apply(
        images,
        condition.name,
        condition.severity,
        seed=seed,
        ids=ids,
        flavor_name=str(condition.variant),
        jpeg=jpeg and "jpeg" in condition.settings,
        draws=draws,
    )


def check_severity(level: int) -> None:
    """Refuse a severity outside 1 to 5. 0, the uncorrupted image, is allowed too."""
    if level not in (0, *SEVERITIES):
        raise RobenchError(f"Severity runs from 1 to 5, and {level} is not in that range.")
