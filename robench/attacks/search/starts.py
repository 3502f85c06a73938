"""Where a descent starts, and how it goes on. A gradient sees nothing of units that are off, so starts matter."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.norms import Norm, to_unit_length
from robench.attacks.search.target import Target

SCATTERING_STEPS = 2


@dataclass(frozen=True)
class Ball:
    """The valid images within `eps` of each of `centres`."""

    norm: Norm
    centres: Tensor
    eps: Tensor | float

    def nearest(self, points: Tensor) -> Tensor:
        return self.norm.shorten(points - self.centres, self.eps).add_(self.centres).clamp_(0, 1)

    def step(self, points: Tensor, gradient: Tensor, share_of_eps: float) -> Tensor:
        return self.nearest(points - self.norm.steepest(gradient) * (share_of_eps * self.eps))


@dataclass(frozen=True)
class Origin:
    target: Target
    ball: Ball
    weights: Tensor
    examples: Callable[[], Tensor]
    """An image of each one's rival."""


def at_the_image(origin: Origin) -> Tensor:
    return origin.ball.centres


def scattered(origin: Origin) -> Tensor:
    """At random, and then with the logits moved in a random direction (Tashiro et al., 2020)."""
    ball, aside = origin.ball, 2 * torch.rand_like(origin.weights) - 1
    current = ball.nearest(ball.centres + ball.eps * (2 * torch.rand_like(ball.centres) - 1))
    for _ in range(SCATTERING_STEPS):
        current = ball.step(current, origin.target.slope(current, aside)[1], 1)
    return current


def towards_the_rival(origin: Origin) -> Tensor:
    """Along the gradient on the way to an image of the rival class, where that class's units are on."""
    images = origin.ball.centres
    between = torch.lerp(images, origin.examples(), 0.3 + 0.7 * torch.rand_like(images[:, :1, :1, :1]))
    return origin.ball.step(images, origin.target.slope(between, origin.weights)[1], 1)


def from_further_out(origin: Origin) -> Tensor:
    """Where a few steps within twice the bound lead."""
    wider, current = replace(origin.ball, eps=2 * origin.ball.eps), origin.ball.centres
    for size in (1, 0.5, 0.3):
        current = wider.step(current, origin.target.slope(current, origin.weights)[1], size)
    return origin.ball.nearest(current)


def examples_of(classes: Tensor, labels: Tensor) -> Tensor:
    """For each of `classes` a random place in `labels` that has it, or any place if none does."""
    return ((labels == classes[:, None]) + torch.rand(len(classes), len(labels), device=labels.device)).argmax(dim=1)


@dataclass(frozen=True)
class Try:
    steps: int
    first_size: float
    """Of epsilon. The steps shrink along a cosine."""
    start: Callable[[Origin], Tensor]
    momentum: float = 0.6
    last_size: float = 0.02

    def size(self, step: int) -> float:
        wave = (1 + math.cos(math.pi * step / max(1, self.steps - 1))) / 2
        return self.last_size + (self.first_size - self.last_size) * wave

    def accelerate(self, velocity: Tensor, gradient: Tensor) -> Tensor:
        return velocity.mul_(self.momentum).add_(to_unit_length(gradient))
