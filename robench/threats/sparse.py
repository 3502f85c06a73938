"""What the threats share that spend their bound on a few pixels.

Their best change for a linear function is known exactly, box and all: it pushes the most useful values to 0 or 1. So
they step towards that point (Frank and Wolfe, 1956), where a step along the gradient would mostly be projected away.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from robench.core.errors import RobenchError
from robench.core.threat import ThreatKind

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
