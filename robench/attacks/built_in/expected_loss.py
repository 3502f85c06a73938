"""PGD on the expected loss of a random model: expectation over transformation (Athalye et al., 2018).

It takes all its steps and returns the last point. An attack that stopped at the first wrong answer would find unlucky
draws, and no adversarial images.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from robench.attacks.adaptive import step_size
from robench.attacks.attacked_model import margin
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.core.condition import Settings
from robench.threats.l2 import to_unit_length

MOMENTUM = 0.5


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="sum")


def _negative_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return -margin(logits, labels).sum()


LOSSES = {"cross-entropy": _cross_entropy, "margin": _negative_margin}


def _expected_loss_pgd(problem: Problem, settings: Settings) -> Tensor:
    threat = threat_in(settings)
    loss = LOSSES[settings["loss"]]
    points = problem.starts if problem.starts is not None and settings["warm_start"] else problem.images
    velocity = torch.zeros_like(points)
    for step in range(settings["steps"]):
        points = points.detach().requires_grad_()
        total = torch.zeros_like(points)
        for _ in range(settings["eot_iter"]):
            total += torch.autograd.grad(loss(problem.model(points), problem.labels), points)[0].nan_to_num(0, 0, 0)
        velocity = MOMENTUM * velocity + to_unit_length(total)
        length = threat.eps * step_size(step, settings["steps"])
        points = threat.step(points.detach(), velocity, problem.images, length)
    return points


FAST = {"steps": 40, "eot_iter": 8}

ATTACKS.add(
    Attack(
        "expected_loss",
        _expected_loss_pgd,
        {"eps": 8 / 255, "steps": 100, "eot_iter": 20, "loss": "cross-entropy", "warm_start": False},
        any_norm=True,
        passes_per_step=20,
        audit_stages=[
            AuditStage("expected cross-entropy", Role.EXPECTED_LOSS, fast_settings=FAST),
            AuditStage("expected margin", Role.EXPECTED_LOSS, {"loss": "margin", "warm_start": True}, FAST, order=60),
        ],
    )
)
