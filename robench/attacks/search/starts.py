"""Where a descent starts, and how its steps shrink. A gradient sees nothing of units that are off, so starts matter."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from robench.attacks.attacked_model import SearchModel
from robench.core.threat import ThreatKind
from robench.threats.dense import to_unit_length

ODI_STEPS = 2  # as in Tashiro et al. (2020)


@dataclass(frozen=True)
class Ball:
    """The valid images within `eps` of each of `centres`."""

    kind: ThreatKind
    centres: Tensor
    eps: Tensor | float

    def project(self, points: Tensor) -> Tensor:
        """Return a point of the ball near each of `points`."""
        return self.kind.project(points, self.centres, self.eps)

    def descend(self, points: Tensor, gradient: Tensor, share_of_eps: Tensor | float) -> Tensor:
        """Take one projected step against `gradient`."""
        return self._step(points, gradient, share_of_eps * self.eps)

    @cached_property
    def _step(self) -> Callable[[Tensor, Tensor, Any], Tensor]:
        return self.kind.descent_within(self.centres, self.eps)


@dataclass(frozen=True)
class Descent:
    """What a start may know of the descent that follows it. Each row is one image and one target class."""

    model: SearchModel
    ball: Ball
    weights: Tensor
    """By which the logits sum to the margin."""
    target_images: Callable[[], Tensor]
    """Returns an image of each row's target class."""


def at_the_image(descent: Descent) -> Tensor:
    """Start at the clean image."""
    return descent.ball.centres


def odi_start(descent: Descent) -> Tensor:
    """Start at random, and move the logits in a random direction: output-diversified initialisation."""
    ball = descent.ball
    random_weights = 2 * torch.rand_like(descent.weights) - 1
    points = ball.kind.random_point(ball.centres, ball.eps)
    for _ in range(ODI_STEPS):
        _, gradient = descent.model.gradient(points, random_weights)
        points = ball.descend(points, gradient, 1)
    return points


def towards_the_target(descent: Descent) -> Tensor:
    """Follow the gradient from part of the way to an image of the target class, where that class's units are on."""
    images = descent.ball.centres
    share_of_the_way = 0.3 + 0.7 * torch.rand_like(images[:, :1, :1, :1])
    between = torch.lerp(images, descent.target_images(), share_of_the_way)
    _, gradient = descent.model.gradient(between, descent.weights)
    return descent.ball.descend(images, gradient, 1)


def from_further_out(descent: Descent) -> Tensor:
    """Take a few steps within twice the bound, and project back from there."""
    wider = replace(descent.ball, eps=2 * descent.ball.eps)
    points = wider.centres
    for size in (1, 0.5, 0.3):
        _, gradient = descent.model.gradient(points, descent.weights)
        points = wider.descend(points, gradient, size)
    return descent.ball.project(points)


def examples_of(classes: Tensor, labels: Tensor) -> Tensor:
    """Return for each of `classes` a random place in `labels` that has it, or any place if none does."""
    has_class = labels == classes[:, None]
    return (has_class + torch.rand(has_class.shape, device=labels.device)).argmax(dim=1)


@dataclass(frozen=True)
class Schedule:
    """One descent with momentum, whose steps shrink along a cosine. Sizes are shares of eps."""

    steps: int
    first_size: float
    start: Callable[[Descent], Tensor]
    momentum: float = 0.6
    last_size: float = 0.02

    def size(self, step: int, first_sizes: Tensor | None = None) -> Tensor | float:
        """Return the size of that step. With `first_sizes`, each row has begun with its own."""
        first_size = self.first_size if first_sizes is None else first_sizes
        wave = (1 + math.cos(math.pi * step / max(1, self.steps - 1))) / 2
        return self.last_size + (first_size - self.last_size) * wave

    def accelerate(self, velocity: Tensor, gradient: Tensor) -> Tensor:
        """Add the gradient's direction to `velocity`, in place, and return that."""
        return velocity.mul_(self.momentum).add_(to_unit_length(gradient))


# Starts for the threats that change few pixels by a lot. The gradient at an image says little about what flipping a
# pixel does: defended networks ignore small changes, so the units that would answer a large one are off. These starts
# choose the pixels by the gradients at blends of the image with something else, where those units are on.

MOMENTUM = 0.7
LAST_BLEND = 0.5  # of the first step's


@dataclass(frozen=True)
class BlendedStart:
    """Take full steps, each along the gradient at a blend of the current point with another image."""

    steps: int
    blend: float
    """The other image's weight in the first step. It falls from there."""
    with_target: bool = False
    """Whether the other image is one of the target class, and not uniform noise."""

    def __call__(self, descent: Descent) -> Tensor:
        points = descent.ball.centres
        velocity = torch.zeros_like(points)
        for step in range(self.steps):
            other = descent.target_images() if self.with_target else torch.rand_like(points)
            weight = self.blend * (1 - (1 - LAST_BLEND) * step / self.steps)
            _, gradient = descent.model.gradient(torch.lerp(points, other, weight), descent.weights)
            velocity = MOMENTUM * velocity + to_unit_length(gradient)
            points = descent.ball.descend(points, velocity, 1)
        return points
