"""Corrupting a batch of images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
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
    """Corrupt uint8 images [N, 3 or 1, H, W] on their device, at their size. Severity 0 returns them as they are.

    An image's draws depend on `seed`, the corruption, the severity and its id, which defaults to its
    position. `jpeg` adds the JPEG step at quality 85 with which ImageNet-C was saved.
    """
    return _apply(images, corruption, severity, seed, ids, flavor, jpeg, None)


def _apply(
    images: Tensor,
    corruption: str,
    severity: int,
    seed: int,
    ids: Sequence[str] | None,
    flavor: str,
    jpeg: bool,
    draws: Draws | None,
) -> Tensor:
    definition, protocol = find_corruption(corruption), find_flavor(flavor)
    if (
        not isinstance(images, Tensor)
        or images.dtype != torch.uint8
        or images.ndim != 4
        or images.shape[1] not in (1, 3)
    ):
        raise RobenchError("Corruptions take a uint8 tensor of shape [N, 3, H, W], or [N, 1, H, W].")
    if min(images.shape[2:]) < protocol.min_side:
        raise RobenchError(f"The {flavor} corruptions need images of at least {protocol.min_side} px a side.")
    if ids is not None and len(ids) != len(images):
        raise RobenchError(f"There are {len(images)} images but {len(ids)} ids.")
    check_severity(severity)
    if severity == 0 or not len(images):
        return images.clone()
    if draws is None:
        seeds = image_seeds(seed, definition.name, severity, range(len(images)) if ids is None else ids)
        draws = Draws(seeds, images.device)
    channels = images.shape[1]

    def finish(corrupted: Tensor) -> Tensor:
        # Grey images keep one channel. A mean of the three would weaken the noise.
        kept = corrupted if channels == 3 else corrupted[:, 1:2]
        return round_trip(kept.expand(-1, 3, -1, -1), IMAGENET_C_JPEG_QUALITY)[:, :channels] if jpeg else kept

    images = images.expand(-1, 3, -1, -1)
    if protocol.generator and definition.name in CORRUPTION_SUITE:
        return finish(protocol.generator(images, definition.name, severity, draws.seeds))
    return definition.apply(images, severity, draws, protocol, finish)


def apply_condition(
    images: Tensor,
    condition: Condition,
    seed: int,
    ids: Sequence[str],
    *,
    jpeg: bool = True,
    draws: Draws | None = None,
) -> Tensor:
    """The benchmark's version of a cell. Without `jpeg`, the caller does the final JPEG step, if there is one.

    `draws` are those of this cell and these images, where they have been made ahead.
    """
    if not condition.severity:
        return images
    jpeg = jpeg and "jpeg" in condition.settings
    return _apply(images, condition.name, condition.severity, seed, ids, str(condition.variant), jpeg, draws)


def check_severity(level: int) -> None:
    if level not in (0, *SEVERITIES):
        raise RobenchError(f"Severity runs from 1 to 5, and {level} is not in that range.")
