"""L0: up to eps pixels may take any value. A pixel counts once, however many of its channels change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robench.core.errors import RobenchError
from robench.core.threat import THREATS, Extent, Shape
from robench.threats.sparse import PixelSetKind, changed_pixels, for_each_image

if TYPE_CHECKING:
    from torch import Tensor


class L0(PixelSetKind):
    name = "l0"
    title = "L0"
    axis_label = "Changed pixels"
    unit = "a number of pixels in L0"

    def check_fits(self, eps: float, shape: Shape) -> None:
        _, height, width = shape
        if eps > height * width:
            raise RobenchError(
                f"`eps={self.spell(eps)}` is a number of pixels in L0, each with all its channels, "
                f"and the model's images of {height}x{width} have only {height * width}."
            )

    def describe(self, bound: str) -> str:
        return f"changes to at most {bound} {'pixel' if bound == '1' else 'pixels'}"

    def diameter(self, shape: Shape) -> float:
        _, height, width = shape
        return height * width

    def extent(self, eps: float, shape: Shape) -> Extent:
        channels, height, width = shape
        pixels = min(int(eps), height * width)
        values = channels * pixels
        return Extent(linf=1, l2=values**0.5, l1=values, pixels=pixels, side=1 if pixels == 1 else max(height, width))

    def bound_around(self, extent: Extent) -> float:
        return extent.pixels

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        return changed_pixels(points, images).sum(dim=(1, 2, 3), dtype=images.dtype)

    def choose_pixels(self, gains: Tensor, eps: Tensor | float) -> Tensor:
        flat = gains.flatten(1)
        allowed = for_each_image(eps, gains)
        count = flat.shape[1]
        if flat.is_cpu and len(flat):  # which sorts slowly, where a GPU would lose more by waiting for the count
            count = int(allowed.max().clamp(max=count))
        order = flat.topk(count, dim=1).indices
        is_chosen = flat.new_ones(order.shape).cumsum(dim=1) <= allowed
        return is_chosen.new_zeros(flat.shape).scatter_(1, order, is_chosen).view(gains.shape)


THREATS.add(L0())
