"""L1: the absolute changes of all the image's values may add up to eps.

The ball and the box [0, 1] are always handled together. A point that is projected onto the ball and then clipped has
lost much of its length, which makes attacks far weaker (Croce and Hein, 2021).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from robench.core.errors import RobenchError
from robench.core.threat import THREATS, Extent, Shape
from robench.threats.sparse import FURTHEST, SparseKind, extremes_along, for_each_image, kept_at_random, share_of

if TYPE_CHECKING:
    from torch import Tensor

HALVINGS = 32  # of the interval that holds the projection's threshold, which is then as exact as float32 is


class L1(SparseKind):
    name = "l1"
    title = "L1"

    def check_fits(self, eps: float, shape: Shape) -> None:
        if eps > self.diameter(shape):
            raise RobenchError(
                f"`eps={eps:g}` in L1 would allow any image, since the model's have {math.prod(shape)} values "
                f"in [0, 1]. Did you mean {eps:g}/255?"
            )

    def diameter(self, shape: Shape) -> float:
        return math.prod(shape)

    def extent(self, eps: float, shape: Shape) -> Extent:
        _, height, width = shape
        length = min(eps, self.diameter(shape))
        whole_values, rest = divmod(length, 1)
        longest = (whole_values + rest**2) ** 0.5
        return Extent(linf=min(eps, 1), l2=longest, l1=length, pixels=height * width, side=max(height, width))

    def bound_around(self, extent: Extent) -> float:
        return extent.l1

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        return (points - images).flatten(1).abs().sum(dim=1)

    def project(self, points: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Return the nearest allowed image. It takes one threshold off every change, which bisection finds."""
        allowed = for_each_image(eps, images)
        clipped = points.clamp(0, 1)
        wanted = (points - images).abs().clamp_(max=FURTHEST).flatten(1)
        room = (clipped - images).abs().flatten(1)

        def sizes(threshold: Tensor) -> Tensor:
            return (wanted - threshold).clamp_(min=0).clamp_(max=room)

        high = wanted.amax(dim=1, keepdim=True)
        low = high.new_zeros(high.shape)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            is_too_long = sizes(middle).sum(dim=1, keepdim=True) > allowed
            low = middle.where(is_too_long, low)
            high = high.where(is_too_long, middle)
        shortened = images + (points - images).sign() * sizes(high).view(images.shape)
        is_inside = room.sum(dim=1, keepdim=True) <= allowed
        return clipped.where(is_inside[:, :, None, None], shortened.clamp_(0, 1))

    def best_point(self, gradient: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Solve the fractional knapsack: the steepest values go to 0 or 1 in turn, until the bound is spent."""
        allowed = for_each_image(eps, images)
        full_change = (extremes_along(gradient, images) - images).flatten(1)
        room = full_change.abs()
        order = _steepest_first(gradient.abs().flatten(1) * room.sign(), room, allowed)
        room_in_order = room.gather(1, order)
        spent_before = room_in_order.cumsum(dim=1) - room_in_order
        sizes = (allowed - spent_before).clamp_(min=0).minimum(room_in_order)
        change = room.new_zeros(room.shape).scatter_(1, order, sizes * full_change.gather(1, order).sign())
        return (images + change.view(images.shape)).clamp_(0, 1)

    def step(
        self, points: Tensor, gradient: Tensor, images: Tensor, eps: Tensor | float, length: Tensor | float
    ) -> Tensor:
        """Go the share `length / eps` of the way to `best_point`."""
        moved = points.clamp(0, 1).lerp_(self.best_point(gradient, images, eps), share_of(length, eps, images))
        # It lies outside only if `points` did, and then needs no more than to come back.
        kept = for_each_image(eps, images) / self.distance(moved, images)[:, None].clamp(min=1e-30)
        return images.lerp(moved, kept.clamp(max=1)[:, :, None, None])

    def random_neighbour(self, points: Tensor, images: Tensor, eps: float, shares: Tensor) -> Tensor:
        """Undo some of the changes, and spend what that frees on random values."""
        kept = points.where(kept_at_random(points != images, shares), images)
        freed = (eps - self.distance(kept, images)).clamp(min=0)
        return self.random_point(kept, freed[:, None, None, None])


def _steepest_first(steepness: Tensor, room: Tensor, allowed: Tensor) -> Tensor:
    """Return the places of each row's steepest values in order, and enough of them to spend the bound on."""
    values = steepness.shape[1]
    if steepness.is_cpu and len(steepness):  # which sorts slowly, where a GPU would lose more by waiting for the test
        count = 4 * math.ceil(allowed.max().clamp(max=values)) + 16
        while count < values:
            steepest, order = steepness.topk(count, dim=1)
            is_spent = room.gather(1, order).sum(dim=1, keepdim=True) >= allowed
            if (is_spent | (steepest[:, -1:] == 0)).all():
                return order
            count *= 4
    return steepness.argsort(dim=1, descending=True)


THREATS.add(L1())
