"""The attack within adversarial training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.core.threat import Threat
from robench.models.classifier import Classifier

TOTAL_STEP_LENGTH = 2.5
"""The steps add up to this many times epsilon, as in Madry et al. (2018)."""
LONGEST_STEP = 1.25
"""No step is longer than this many times epsilon, which is the single step of Wong, Rice and Kolter (2020)."""


@dataclass(frozen=True)
class Adversary:
    """PGD against the model that is being trained."""

    classifier: Classifier
    threat: Threat
    steps: int

    def logits(self, pixels: Tensor) -> Tensor:
        """Return the logits, with gradients through any gates. A hidden gradient would teach the model to hide it."""
        model = self.classifier
        return model.gated_forward(pixels, "straight_through")[0] if model.is_gated else model(pixels)

    def ascend(self, loss: Callable[[Tensor], Tensor], pixels: Tensor, noise: Tensor) -> Tensor:
        """Run projected gradient ascent on a loss of the logits. `noise`, from -1 to 1, gives the start."""
        threat = self.threat
        step_size = threat.eps * min(LONGEST_STEP, TOTAL_STEP_LENGTH / self.steps)
        current = threat.project(pixels + noise * (threat.eps / threat.kind.diameter(pixels.shape[1:])), pixels)
        for _ in range(self.steps):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(self.logits(current.requires_grad_())), current)
            current = threat.step(current.detach(), gradient, pixels, step_size)
        return current
