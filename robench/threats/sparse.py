"""The threats that spend their bound on a few pixels: L1, L0 and a patch.

Their best change for a linear function is known exactly, box and all: it pushes the most useful values to 0 or 1. So
they step towards that point (Frank and Wolfe, 1956), where a step along the gradient would mostly be projected away.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

from robench.core.errors import RobenchError
from robench.core.threat import THREATS, Extent, Shape, ThreatKind

if TYPE_CHECKING:
    from torch import Tensor


FURTHEST = 1e6  # from the image, for a value that is to be projected: sums over larger ones could overflow
INERTIA = 0.25  # a new pixel's gain counts by this power of the step's share; tuned on defended MNIST models


class SparseKind(ThreatKind):
    """A kind of threat that can maximise a linear function exactly."""

    is_sparse = True

    @abstractmethod
    def best_point(self, gradient: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Return the valid image within `eps` of each image whose inner product with `gradient` is the largest."""

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return self.best_point(gradient, points, 1) - points

    def random_point(self, images: Tensor, eps: Tensor | float) -> Tensor:
        return self.best_point(images.new_empty(images.shape).normal_(), images, eps)


class PixelSetKind(SparseKind):
    """A kind of threat that allows any values in a set of pixels, and bounds that set."""

    is_discrete = True
    unit: str
    """What the bound counts, for the error about a fraction."""

    @abstractmethod
    def choose_pixels(self, gains: Tensor, eps: Tensor | float) -> Tensor:
        """Return a mask of the allowed set with the largest sum of `gains`, which are [N, 1, H, W] and not negative.

        A fractional `eps` is rounded down.
        """

    def check_bound(self, eps: float, typed: str, keyword: str) -> None:
        if eps != int(eps):
            raise RobenchError(f"`{keyword}={typed}` is {self.unit}, so it must be a whole number.")

    def spell(self, eps: float) -> str:
        return f"{eps:.10g}"

    def project(self, points: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Return the nearest allowed image, which keeps the pixels that save the most squared distance."""
        clipped = points.clamp(0, 1)
        kept_change = clipped - images
        wanted_change = (points - images).clamp(-FURTHEST, FURTHEST)
        saved = (kept_change * (2 * wanted_change - kept_change)).sum(dim=1, keepdim=True)
        return clipped.where(self.choose_pixels(saved, eps), images)

    def best_point(self, gradient: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        extremes = extremes_along(gradient, images)
        return extremes.where(self.choose_pixels(_gains(gradient, extremes, images), eps), images)

    def step(
        self, points: Tensor, gradient: Tensor, images: Tensor, eps: Tensor | float, length: Tensor | float
    ) -> Tensor:
        """Move towards `best_point`. The shorter the step, the more a new pixel must gain to displace a changed one."""
        share = share_of(length, eps, images)
        extremes = extremes_along(gradient, images)
        is_changed = changed_pixels(points, images)
        gains = _gains(gradient, extremes, images)
        chosen = self.choose_pixels(gains.where(is_changed, gains * share**INERTIA), eps)
        values = points.lerp(extremes, share.sqrt()).where(is_changed, extremes)
        return values.where(chosen, images)

    def random_neighbour(self, points: Tensor, images: Tensor, eps: float, shares: Tensor) -> Tensor:
        """Swap some changed pixels for random ones in extreme colours, as Sparse-RS does (Croce et al., 2022)."""
        is_kept = kept_at_random(changed_pixels(points, images), shares)
        chosen = self.choose_pixels(is_kept + 1e-3 * uniform_like(is_kept, images), eps)
        return points.where(is_kept, uniform_like(images, images).round()).where(chosen, images)


def changed_pixels(points: Tensor, images: Tensor) -> Tensor:
    """Return a mask [N, 1, H, W] of the pixels that differ in any channel."""
    return (points != images).any(dim=1, keepdim=True)


def kept_at_random(is_changed: Tensor, shares: Tensor) -> Tensor:
    """Return the mask without about a share [N, 1, 1, 1] of its places, and without one at least."""
    draws = uniform_like(is_changed, shares).where(is_changed, 2)
    return is_changed & (draws > shares.maximum(draws.amin(dim=(1, 2, 3), keepdim=True)))


def uniform_like(shaped: Tensor, typed: Tensor) -> Tensor:
    """Return random numbers in [0, 1), in the shape of one tensor and with the type and device of another."""
    return typed.new_empty(shaped.shape).uniform_()


def extremes_along(gradient: Tensor, images: Tensor) -> Tensor:
    """Return 1 where the gradient is positive, 0 where it is negative, and the image's value where it is 0."""
    return (images + gradient.sign()).clamp_(0, 1)


def for_each_image(value: Tensor | float, images: Tensor) -> Tensor:
    """Return a bound or a length as a column [N, 1], whether it is one number or one for each image."""
    if isinstance(value, int | float):
        return images.new_full((len(images), 1), value)
    return value.reshape(-1, 1).expand(len(images), 1)


def share_of(length: Tensor | float, eps: Tensor | float, images: Tensor) -> Tensor:
    """Return a step's length as a share of the bound, from 0 to 1, in the shape [N, 1, 1, 1]."""
    share = for_each_image(length, images) / for_each_image(eps, images).clamp(min=1e-30)
    return share.clamp(max=1)[:, :, None, None]


def _gains(gradient: Tensor, extremes: Tensor, images: Tensor) -> Tensor:
    return (gradient * (extremes - images)).sum(dim=1, keepdim=True)


# L1: the absolute changes of all the image's values may add up to eps. The ball and the box [0, 1] are always handled
# together. A point that is projected onto the ball and then clipped has lost much of its length, which makes attacks
# far weaker (Croce and Hein, 2021).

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
