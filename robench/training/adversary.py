"""The attack within adversarial training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.norms import NORMS, direction, project
from robench.core.threat import Threat
from robench.models.classifier import Classifier

REACH, LONGEST_STEP = 2.5, 1.25  # of epsilon


@dataclass(frozen=True)
class Adversary:
    classifier: Classifier
    threat: Threat
    steps: int

    def logits(self, pixels: Tensor) -> Tensor:
        """Training on a gradient that gates hide would teach the model to hide it."""
        model = self.classifier
        return model.gated_forward(pixels, "straight_through")[0] if model.is_gated else model(pixels)

    def ascend(self, loss: Callable[[Tensor], Tensor], pixels: Tensor, noise: Tensor) -> Tensor:
        """Projected gradient ascent on a loss of the logits. `noise`, from -1 to 1, gives the start."""
        threat = self.threat
        size = threat.eps * min(LONGEST_STEP, REACH / self.steps)
        current = project(threat, pixels + noise * (threat.eps / NORMS[threat.norm].of_ones(pixels[0].numel())), pixels)
        for _ in range(self.steps):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(self.logits(current.requires_grad_())), current)
            current = project(threat, current.detach() + size * direction(threat, gradient), pixels)
        return current
