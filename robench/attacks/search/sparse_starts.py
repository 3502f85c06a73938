"""Starts for the threats that change few pixels by a lot.

The gradient at an image says little about what flipping a pixel does: defended networks ignore small changes, so the
units that would answer a large one are off. These starts choose the pixels by the gradients at blends of the image
with something else, where those units are on.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.search.starts import Descent
from robench.threats.l2 import to_unit_length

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
