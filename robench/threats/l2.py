"""L2: the change of the whole image may have a Euclidean length of up to eps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from robench.core.threat import THREATS, Extent, Shape, ThreatKind

if TYPE_CHECKING:
    from torch import Tensor


def _lengths(values: Tensor) -> Tensor:
    return values.norm(p=2, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)


def to_unit_length(gradient: Tensor) -> Tensor:
    """Scale each row to a Euclidean length of 1. A row of zeros stays as it is."""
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
