"""L-infinity: every value of the image may change by up to eps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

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


THREATS.add(LInfinity())
