"""The norms that bound an attack. Each function takes and returns one row per image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from robench.core.threat import Threat


@dataclass(frozen=True)
class Norm:
    library_name: Literal["Linf", "L2"]
    """As torchattacks and AutoAttack spell it."""
    length: Callable[[Tensor], Tensor]
    shorten: Callable[[Tensor, Any], Tensor]
    """To one length, or to one for each image."""
    steepest: Callable[[Tensor], Tensor]
    """The step of length 1 that follows a gradient best."""
    of_ones: Callable[[int], float]
    """The length of a step of 1 in each of so many values."""


def _lengths(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)


def to_unit_length(gradient: Tensor) -> Tensor:
    gradient = gradient / gradient.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-37)  # or squares underflow
    return gradient / _lengths(gradient)


NORMS = {
    "linf": Norm(
        "Linf",
        length=lambda change: change.flatten(1).abs().amax(dim=1),
        shorten=lambda change, eps: change.clamp(-eps, eps),
        steepest=Tensor.sign,
        of_ones=lambda count: 1,
    ),
    "l2": Norm(
        "L2",
        length=lambda change: change.flatten(1).square().sum(dim=1).sqrt(),
        shorten=lambda change, eps: change * (eps / _lengths(change)).clamp(max=1),
        steepest=to_unit_length,
        of_ones=lambda count: count**0.5,
    ),
}


def project(threat: Threat, proposed: Tensor, images: Tensor) -> Tensor:
    return (images + NORMS[threat.norm].shorten((proposed - images).nan_to_num(), threat.eps)).clamp(0, 1)


def direction(threat: Threat, gradient: Tensor) -> Tensor:
    return NORMS[threat.norm].steepest(gradient.nan_to_num(0, 0, 0))
