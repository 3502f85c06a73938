"""Corruptions by name, and the protocol around them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robench.core.errors import RobenchError, unknown
from robench.core.hashing import code_digest, derive_seed
from robench.core.suites import CORRUPTIONS, FAMILIES, FLAVORS, SEVERITIES
from robench.corruptions import blur, digital, noise, weather
from robench.corruptions.draws import Draws
from robench.corruptions.jpeg import round_trip
from robench.corruptions.package import corrupt_with_package
from robench.plugins import check_name
from robench.results.record import Condition
from robench.runtime.cores import map_on_cores

Corruption = Callable[[Tensor, int, Draws], Tensor]
UserCorruption = Callable[[Tensor, int, torch.Generator], Tensor]

FINAL_JPEG_QUALITY = 85
MIN_SIDE = 32
# Kernels may round differently at another batch size, so images always go through in groups of one size.
# One image fits a CPU's cache; a GPU needs many.
GROUP_SIZES = {"cpu": 1, "accelerator": 64}

_MODULES = {"blur": blur, "digital": digital, "noise": noise, "weather": weather}
BUILT_IN: dict[str, Corruption] = {
    name: getattr(_MODULES[family], name) for family, names in FAMILIES.items() for name in names
}
_registered: dict[str, UserCorruption] = {}


def register_corruption(name: str, function: UserCorruption) -> None:
    """Add `function(image, severity, generator)`, which maps one uint8 image [3, H, W] to another.

    It should draw from `generator`, which is seeded for that image. "all" keeps meaning the standard 15.
    """
    check_name(name, [*CORRUPTIONS, *FAMILIES])
    _registered[name] = function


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
    """Corrupt uint8 images [N, 3, H, W] on their device. Severity 0 returns them as they are.

    An image's draws depend on `seed`, the corruption, the severity and its id, which defaults to its
    position. `jpeg` adds the JPEG step at quality 85 with which ImageNet-C was saved.
    """
    corruption = _known(corruption)
    if not isinstance(images, Tensor) or images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise RobenchError("Corruptions take a uint8 tensor of shape [N, 3, H, W].")
    if min(images.shape[2:]) < MIN_SIDE:
        raise RobenchError(f"Corruptions need images of at least {MIN_SIDE} px a side.")
    if ids is not None and len(ids) != len(images):
        raise RobenchError(f"There are {len(images)} images but {len(ids)} ids.")
    _check(flavor, [severity])
    if severity == 0 or not len(images):
        return images.clone()
    seeds = [
        derive_seed(seed, corruption, int(severity), str(key)) for key in (range(len(images)) if ids is None else ids)
    ]
    finish = partial(round_trip, quality=FINAL_JPEG_QUALITY) if jpeg else lambda corrupted: corrupted
    if corruption in _registered:
        return finish(_apply_registered(images, corruption, severity, seeds))
    if flavor == "imagecorruptions":
        return finish(corrupt_with_package(images, corruption, severity, seeds))
    return _apply_built_in(images, BUILT_IN[corruption], severity, seeds, finish)


def apply_condition(
    images: Tensor, condition: Condition, seed: int, ids: Sequence[str], *, jpeg: bool = True
) -> Tensor:
    """The benchmark's version of a cell. Without `jpeg`, the caller does the final JPEG step, if there is one."""
    if not condition.severity:
        return images
    jpeg = jpeg and "jpeg" in condition.settings
    return apply(images, condition.name, condition.severity, seed, ids=ids, flavor=str(condition.variant), jpeg=jpeg)


def corruption_conditions(names: str | Iterable[str], severities: Iterable[int] | None, flavor: str) -> list[Condition]:
    """The cells to measure, after severity 0: the same crop, untouched. A family's name stands for its members."""
    levels = list(dict.fromkeys(SEVERITIES if severities is None else severities))
    _check(flavor, levels)
    groups = {"all": CORRUPTIONS, **FAMILIES}
    asked = [names] if isinstance(names, str) else names
    chosen = dict.fromkeys(member for name in asked for member in groups.get(name.lower()) or [_known(name)])
    conditions = [Condition("corruption", "clean", 0)]
    for name in chosen:
        settings: dict[str, Any] = {"jpeg": FINAL_JPEG_QUALITY} if flavor == "imagenet-c" else {}
        if name in _registered:
            settings["code"] = code_digest(_registered[name])
        conditions += [Condition("corruption", name, int(level), flavor, settings) for level in levels if level]
    return conditions


def truncate(values: Tensor) -> Tensor:
    return values if values.dtype == torch.uint8 else values.clamp_(0, 255).to(torch.uint8)


def _known(name: str) -> str:
    normal = name.lower().replace("-", "_").replace(" ", "_")
    if normal not in BUILT_IN and normal not in _registered:
        raise unknown("corruption", name, [*BUILT_IN, *_registered])
    return normal


def _check(flavor: str, severities: Iterable[int]) -> None:
    if flavor not in FLAVORS:
        raise unknown("flavor", flavor, FLAVORS)
    if bad := [level for level in severities if level not in (0, *SEVERITIES)]:
        raise RobenchError(f"Severity runs from 1 to 5, and {bad[0]} is not in that range.")


def _apply_built_in(
    images: Tensor, corruption: Corruption, severity: int, seeds: list[int], finish: Callable[[Tensor], Tensor]
) -> Tensor:
    on_cpu = images.device.type == "cpu"
    size = GROUP_SIZES["cpu" if on_cpu else "accelerator"]
    count, padding = len(images), -len(images) % size
    if padding:
        images, seeds = torch.cat([images, images[:1].expand(padding, -1, -1, -1)]), seeds + [0] * padding
    images, starts = images.contiguous(), range(0, len(images), size)

    def group(start: int) -> Tensor:
        draws = Draws(seeds[start : start + size], images.device)
        with torch.autocast(images.device.type, enabled=False):
            return truncate(corruption(images[start : start + size], severity, draws))[: count - start]

    if on_cpu:
        return torch.cat(map_on_cores(lambda start: finish(group(start)), starts))
    return finish(torch.cat([group(start) for start in starts]))


def _apply_registered(images: Tensor, name: str, severity: int, seeds: list[int]) -> Tensor:
    corrupted = []
    for image, seed in zip(images, seeds, strict=True):
        result = _registered[name](image.clone(), severity, torch.Generator(images.device).manual_seed(seed))
        if not isinstance(result, Tensor) or result.dtype != torch.uint8 or result.shape != image.shape:
            raise RobenchError(f"The corruption '{name}' must return a uint8 tensor of the shape it was given.")
        corrupted.append(result.to(images.device))
    return torch.stack(corrupted)
