"""The plain attacks behind an audit's checks: PGD, and an attack on a gated model's compute."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.core.threat import Threat, ThreatKind
from robench.runtime.classifier import Classifier

SPARSE_FACTOR = 4  # on the step size: such a step goes only that share of what is left of the way to the bound


def step_size(step: int, steps: int) -> float:
    """Return it as a share of epsilon: from a quarter down to a twentieth, unless a single step must do.

    Starting with FGSM's full step would hide a gradient that misleads further on.
    """
    return 1 if steps == 1 else 0.05 + 0.1 * (1 + math.cos(math.pi * step / steps))


def plain_pgd(
    model: nn.Module, images: Tensor, labels: Tensor, kind: ThreatKind, eps: Tensor, steps: int, *, stop_early: bool
) -> Tensor:
    """Run projected gradient ascent on the cross-entropy, with a bound [N, 1, 1, 1] for each image.

    With `stop_early`, an image stays where it is first misclassified. On a random model that would be an unlucky draw.
    """
    points = images.clone()
    active = torch.arange(len(images), device=images.device)
    for step in range(steps):
        current = points[active].requires_grad_()
        with torch.enable_grad():
            logits = model(current)
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels[active], reduction="sum"), current)
        length = eps[active] * min(1, step_size(step, steps) * (SPARSE_FACTOR if kind.is_sparse else 1))
        moved = kind.step(current.detach(), gradient.nan_to_num(0, 0, 0), images[active], eps[active], length)
        if stop_early:
            correct = (logits.argmax(dim=1) == labels[active]).nonzero()[:, 0]  # the step's one sync
            active = active[correct]
            moved = moved[correct]
        points[active] = moved
        if not len(active):
            break
    return points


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
            current = threat.step(current, gradient, images, threat.eps * step_size(step, steps))
            gates = classifier.gated_forward(current, "hard")[1]
            costlier = cost(gates) > cost(best)
            best = torch.where(costlier.view(-1, *[1] * (gates.ndim - 1)), gates, best)
    return best
