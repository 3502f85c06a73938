"""Attacks that take their gradient from one model and their verdict from the real one."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.repairs.tracing import tied
from robench.core.threat import Threat
from robench.data.preprocessing import interpolated
from robench.models.classifier import Classifier
from robench.models.gating import GateMode


class Ungated(nn.Module):
    """A gated model with straight-through gradients, or with every gate open."""

    def __init__(self, classifier: Classifier, mode: GateMode) -> None:
        super().__init__()
        self.classifier, self.mode = classifier, mode

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier.gated_forward(images, self.mode)[0]


class Steered(nn.Module):
    """One model's values with another's gradient."""

    def __init__(self, real: nn.Module, steering: nn.Module) -> None:
        super().__init__()
        self.real, self.steering = real, steering

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.real(images.detach())
        return tied(logits, self.steering(images)) if images.requires_grad else logits


class Resized(nn.Module):
    """Another model, fed the attacked model's pixels at its own size."""

    def __init__(self, classifier: Classifier, size: tuple[int, int]) -> None:
        super().__init__()
        self.classifier, self.size = classifier, size

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] > self.classifier.channels:
            images = images.mean(dim=1, keepdim=True)
        if images.shape[-2:] != self.size:
            images = interpolated(images, self.size)
        return self.classifier(images)


def step_size(threat: Threat, step: int, steps: int) -> float:
    """From a quarter of epsilon down to a twentieth, unless a single step must do.

    Starting with FGSM's full step would hide a gradient that misleads further on.
    """
    return threat.eps * (1 if steps == 1 else 0.05 + 0.1 * (1 + math.cos(math.pi * step / steps)))


def guided_attack(
    model: nn.Module, labels: Tensor, guide: nn.Module, guide_labels: Tensor, images: Tensor, threat: Threat, steps: int
) -> Tensor:
    """Projected gradient ascent on `guide`'s loss. An image stops as soon as `model` gets it wrong."""
    best, active = images.clone(), torch.arange(len(images), device=images.device)
    for step in range(steps):
        current = best[active].requires_grad_()
        with torch.enable_grad():
            logits = guide(current)
            gradient = torch.autograd.grad(F.cross_entropy(logits, guide_labels[active], reduction="sum"), current)[0]
        with torch.no_grad():
            holding = (logits if guide is model else model(current)).argmax(dim=1) == labels[active]
            moved = threat.step(current, gradient, images[active], step_size(threat, step, steps))
            kept = holding.nonzero()[:, 0]  # the step's one sync, which spares the others their further passes
            active = active[kept]
            best[active] = moved[kept]
        if not len(active):
            break
    return best


def compute_attack(
    classifier: Classifier, cost: Callable[[Tensor], Tensor], images: Tensor, threat: Threat, steps: int
) -> Tensor:
    """Open as many gates as the threat allows. Returns the real model's gates on each image's costliest version."""
    with torch.no_grad():
        best = classifier.gated_forward(images, "hard")[1]
    current = images
    for step in range(steps):
        current = current.detach().requires_grad_()
        with torch.enable_grad():
            opened = classifier.gated_forward(current, "straight_through")[1].sum()
            if not opened.requires_grad:
                break
            gradient = torch.autograd.grad(opened, current)[0]
        with torch.no_grad():
            current = threat.step(current, gradient, images, step_size(threat, step, steps))
            gates = classifier.gated_forward(current, "hard")[1]
            costlier = cost(gates) > cost(best)
            best = torch.where(costlier.view(-1, *[1] * (gates.ndim - 1)), gates, best)
    return best
