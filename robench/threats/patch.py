"""A patch: one square with a side of eps pixels, anywhere in the image, may hold any content."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robench.core.errors import RobenchError
from robench.core.threat import THREATS, Extent, Shape
from robench.threats.sparse import PixelSetKind, changed_pixels, for_each_image

if TYPE_CHECKING:
    from torch import Tensor


class Patch(PixelSetKind):
    name = "patch"
    title = "patch"
    axis_label = "Side of the patch, in pixels"
    unit = "the side of a patch in pixels"

    def check_fits(self, eps: float, shape: Shape) -> None:
        _, height, width = shape
        if eps > min(height, width):
            raise RobenchError(
                f"`patch={self.spell(eps)}` is the side of a square in pixels, "
                f"which does not fit into the model's images of {height}x{width}."
            )

    def describe(self, bound: str) -> str:
        return f"a patch of {bound}x{bound} pixels anywhere in the image"

    def diameter(self, shape: Shape) -> float:
        _, height, width = shape
        return max(height, width)

    def extent(self, eps: float, shape: Shape) -> Extent:
        channels, height, width = shape
        side = min(int(eps), max(height, width))
        pixels = min(side, height) * min(side, width)
        values = channels * pixels
        return Extent(linf=1, l2=values**0.5, l1=values, pixels=pixels, side=side)

    def bound_around(self, extent: Extent) -> float:
        return extent.side

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        """Return the side of the smallest square that holds the changed pixels."""
        changed = changed_pixels(points, images)[:, 0]
        return _span(changed.any(dim=2)).maximum(_span(changed.any(dim=1))).to(images.dtype)

    def choose_pixels(self, gains: Tensor, eps: Tensor | float) -> Tensor:
        height, width = gains.shape[2:]
        side = for_each_image(eps, gains).floor()
        rows = windows(height, side)
        columns = windows(width, side)
        sums = rows.to(gains.dtype) @ gains[:, 0] @ columns.to(gains.dtype).mT
        best = sums.flatten(1).argmax(dim=1)[:, None, None]
        chosen_rows = rows.take_along_dim(best // width, dim=1)
        chosen_columns = columns.take_along_dim(best % width, dim=1)
        return (chosen_rows.mT & chosen_columns)[:, None]


def windows(size: int, side: Tensor) -> Tensor:
    """Return a mask [N, start, place] of the places that a window of each `side` [N, 1] covers from each start.

    A window that would stick out is moved back in.
    """
    places = side.new_ones(size).cumsum(dim=0) - 1
    starts = places.minimum(size - side)[:, :, None]
    return (places >= starts) & (places < starts + side[:, :, None])


def _span(is_changed: Tensor) -> Tensor:
    """Count the places from the first changed one to the last, in each row."""
    from_the_first = is_changed.cumsum(dim=1) > 0
    up_to_the_last = is_changed.flip(1).cumsum(dim=1).flip(1) > 0
    return (from_the_first & up_to_the_last).sum(dim=1)


THREATS.add(Patch())
