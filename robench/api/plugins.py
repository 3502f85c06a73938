"""Users' own attacks and corruptions, as definitions like the built-in ones."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from robench.attacks.definition import ATTACKS, Attack, Problem
from robench.core.condition import ATTACK_SUITE, CORRUPTION_SUITE, FAMILIES, PLUGIN_PREFIX, RESERVED_SETTINGS, Settings
from robench.core.errors import RobenchError, unknown
from robench.core.threat import parse_eps, threat_names
from robench.core.user_code import blamed_on, origin_of
from robench.corruptions.definition import CORRUPTIONS, Corruption, Draws


def register_attack(name: str, function: Callable[..., Tensor], *, norm: str | None = "linf", **settings: Any) -> None:
    """Add an attack, which `attack` and `audit` then know by name. "all" keeps meaning the standard 13.

    Args:
        name: Lower-case letters, digits and "_".
        function: `function(model, images, labels, **settings)` returns adversarial images in [0, 1].
        norm: The norm in which `eps` bounds it, which robench checks. None for an unbounded attack.
        **settings: Its keywords with their defaults. With a `norm`, they must include `eps`.

    Example:
        >>> import robench, torch
        >>> def darken(model, images, labels, eps):
        ...     return (images - eps).clamp(0, 1)
        >>> robench.register_attack("darken", darken, eps="8/255")
        >>> images = torch.eye(3).view(3, 3, 1, 1)
        >>> robench.attack(torch.nn.Flatten(), (images, torch.arange(3)), "darken")["accuracy"].tolist()
        [100.0, 100.0]
    """
    _check_name(name, ATTACK_SUITE)
    if norm is not None and norm not in threat_names():
        raise unknown("norm", norm, threat_names())
    if (norm is None) == ("eps" in settings):
        raise RobenchError(f"Give the attack '{name}' an eps, or norm=None and no eps if it is unbounded.")

    for key in ("eps", "alpha"):
        if isinstance(settings.get(key), str) or (key == "eps" and key in settings):
            parsed = parse_eps(settings[key], norm or "l2", key)
            settings[key] = parsed if isinstance(settings[key], str) else settings[key]
    stored_as = {key: PLUGIN_PREFIX + key if key in RESERVED_SETTINGS else key for key in settings}
    origin = origin_of(function)

    def search(problem: Problem, chosen: Settings) -> Tensor:
        own = {key: chosen[stored] for key, stored in stored_as.items()}
        with origin.context(), blamed_on(f"The attack '{name}'"):
            return function(problem.model, problem.images.clone(), problem.labels.clone(), **own)

    stored_settings = {stored_as[key]: value for key, value in settings.items()}
    ATTACKS.replace(Attack(name, search, stored_settings, norm=norm, user_code=function, files=origin.files))


def register_corruption(name: str, function: Callable[[Tensor, int, torch.Generator], Tensor]) -> None:
    """Add a corruption, which `corrupt` then knows by name. "all" keeps meaning the standard 15.

    Args:
        name: Lower-case letters, digits and "_".
        function: `function(image, severity, generator)` maps one uint8 image [3, H, W] to another. It should draw
            from `generator`, which is seeded for that image.

    Example:
        >>> import robench, torch
        >>> robench.register_corruption("negative", lambda image, severity, generator: 255 - image)
        >>> model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> images = torch.eye(3).view(3, 3, 1, 1).expand(-1, -1, 32, 32)
        >>> robench.corrupt(model, (images, torch.arange(3)), "negative", severities=1)["accuracy"].tolist()
        [100.0, 0.0]
    """
    _check_name(name, [*CORRUPTION_SUITE, *FAMILIES])
    origin = origin_of(function)

    def kernel(images: Tensor, severity: int, draws: Draws) -> Tensor:
        corrupted = []
        for image, seed in zip(images, draws.seeds, strict=True):
            with origin.context(), blamed_on(f"The corruption '{name}'"):
                result = function(image.clone(), severity, torch.Generator(images.device).manual_seed(seed))
            if not isinstance(result, Tensor) or result.dtype != torch.uint8 or result.shape != image.shape:
                raise RobenchError(f"The corruption '{name}' must return a uint8 tensor of the shape it was given.")
            corrupted.append(result.to(images.device))
        return torch.stack(corrupted)

    CORRUPTIONS.replace(Corruption(name, kernel, user_code=function, files=origin.files))


def _check_name(name: str, suite: Collection[str]) -> None:
    """Only the suite is reserved, so that a plug-in keeps working when a later release builds in one of its name."""
    if name in (*suite, "all", "clean") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"'{name}' is taken, or is not made of lower-case letters, digits and '_'.")
