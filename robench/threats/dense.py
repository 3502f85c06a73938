"""The threats that change every pixel a little: L-infinity and L2."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from robench.core.errors import RobenchError
from robench.core.threat import THREATS, Extent, Shape, ThreatKind

if TYPE_CHECKING:
    from torch import Tensor


FINEST_LEVEL = 40  # a bound is spelled in 255ths if it is a whole number of fortieths of one, as 0.25/255 is


class LInfinity(ThreatKind):
    name = "linf"
    title = "L-infinity"
    default_eps = 4 / 255  # RobustBench's for ImageNet

    def check_bound(self, eps: float, typed: str, keyword: str) -> None:
        is_whole_range = eps == 1 and "/" in typed  # 255/255 is no slip
        if eps >= 1 and not is_whole_range:
            raise RobenchError(
                f"`{keyword}={typed}` would allow any image, since pixels lie in [0, 1]. Did you mean {eps:g}/255?"
            )

    def spell(self, eps: float) -> str:
        levels = eps * 255
        if eps and abs(levels * FINEST_LEVEL - round(levels * FINEST_LEVEL)) < 1e-9:
            return f"{levels:g}/255"
        return f"{eps:g}"

    def diameter(self, shape: Shape) -> float:
        return 1

    def extent(self, eps: float, shape: Shape) -> Extent:
        _, height, width = shape
        values = math.prod(shape)
        change = min(eps, 1)
        return Extent(
            linf=change, l2=change * values**0.5, l1=change * values, pixels=height * width, side=max(height, width)
        )

    def bound_around(self, extent: Extent) -> float:
        return extent.linf

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        return (points - images).flatten(1).abs().amax(dim=1)

    def project(self, points: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        return (points - images).clamp(-eps, eps).add_(images).clamp_(0, 1)  # type: ignore[arg-type]

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def descent_within(self, images: Tensor, eps: Tensor | float) -> Callable[[Tensor, Tensor, Any], Tensor]:
        """The ball is a box, whose corners need finding only once. That halves the work beside a small model."""
        if any(getattr(type(self), name) is not getattr(LInfinity, name) for name in ("project", "steepest", "step")):
            return super().descent_within(images, eps)
        lowest, highest = (images - eps).clamp_(min=0), (images + eps).clamp_(max=1)
        return lambda points, gradient, length: gradient.sign().mul_(-length).add_(points).clamp_(lowest, highest)


THREATS.add(LInfinity())


def _lengths(values: Tensor) -> Tensor:
    return values.norm(p=2, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)


def to_unit_length(gradient: Tensor) -> Tensor:
    """Scale each row to a Euclidean length of 1. A row of zeros stays as it is."""
    if gradient.is_cpu and (lengths := _lengths(gradient)).min() > 1e-11 and lengths.max() < 1e18:
        return gradient / lengths  # on a GPU, that test would cost more than it saves
    largest = gradient.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-37)
    scaled = gradient / largest  # or the squares of a faint gradient underflow
    return scaled / _lengths(scaled)


class L2(ThreatKind):
    name = "l2"
    title = "L2"
    default_eps = 0.5  # RobustBench's for CIFAR-10

    def diameter(self, shape: Shape) -> float:
        return math.prod(shape) ** 0.5

    def extent(self, eps: float, shape: Shape) -> Extent:
        _, height, width = shape
        diameter = self.diameter(shape)
        length = min(eps, diameter)
        return Extent(linf=min(eps, 1), l2=length, l1=length * diameter, pixels=height * width, side=max(height, width))

    def bound_around(self, extent: Extent) -> float:
        return extent.l2

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        return (points - images).flatten(1).square().sum(dim=1).sqrt()

    def project(self, points: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Shrink the change to the ball, and then clip it to the box, which can only shorten it."""
        change = points - images
        return (change * (eps / _lengths(change)).clamp(max=1)).add_(images).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return to_unit_length(gradient)


THREATS.add(L2())
