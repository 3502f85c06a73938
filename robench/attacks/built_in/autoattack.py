"""AutoAttack (Croce and Hein, 2020, and for L1 2021) from pyautoattack, and its parts as stages of an audit.

The library's `AutoAttack` class fixes its parts' settings, and assumes ten classes. So the parts are built here through
their own constructors, with the values of its version "standard", and run in its order.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import margin
from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.built_in.square import LIBRARY_NORMS, QUERIES, run_square
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.model import likeliest_targets, margin_weights
from robench.core.condition import Settings
from robench.core.threat import Threat

LIBRARY_LOG = logging.getLogger("auto-attack")
LIBRARY_LOG.addHandler(logging.NullHandler())  # robench's own flags replace its warnings

STANDARD_PARTS = ("apgd-ce", "apgd-t", "fab-t", "square")
RANDOM_PARTS = ("apgd-ce", "apgd-dlr")  # its version "rand", for random models
FEWEST_CLASSES = {"apgd-dlr": 3, "apgd-t": 4}  # that the DLR loss needs; the other parts need two

# These four are the values of the version "standard".
APGD_STEPS = 100
FAB_STEPS = 100
APGD_IN_L1 = {"n_restarts": 5, "use_largereps": True}
APGD_TARGETS_IN_L1 = 5


def parts_for(classes: int, parts: Sequence[str] = STANDARD_PARTS) -> list[str]:
    """Return those of `parts` that can attack a model with so many classes."""
    return [name for name in parts if classes >= FEWEST_CLASSES.get(name, 2)]


def new_apgd(model: nn.Module, threat: Threat, seed: int, steps: int, loss: str = "ce", **others: Any) -> Any:
    """Return the library's untargeted APGD, which runs on the device of the images that it gets."""
    from pyautoattack.autopgd_base import APGDAttack  # the library is slow to import

    norm = LIBRARY_NORMS[threat.norm]
    return APGDAttack(
        model, n_iter=steps, norm=norm, eps=threat.eps, seed=seed, loss=loss, logger=LIBRARY_LOG, **others
    )


def _run_part(part: str, problem: Problem, threat: Threat, eot_iter: int) -> Tensor:
    from pyautoattack.autopgd_base import APGDAttack_targeted
    from pyautoattack.fab_pt import FABAttack_PT

    if part == "square":
        return run_square(problem, threat, 1 + QUERIES)  # the library does not count its first query
    images = problem.images
    shared = {"norm": LIBRARY_NORMS[threat.norm], "eps": threat.eps, "seed": problem.seed, "device": images.device}
    targets = min(MAX_TARGETS, problem.classes - 1)
    is_l1 = threat.norm == "l1"
    if part == "fab-t":
        attack = FABAttack_PT(problem.model, n_iter=FAB_STEPS, targeted=True, n_target_classes=targets, **shared)
    elif part == "apgd-t":
        targets = min(targets, APGD_TARGETS_IN_L1) if is_l1 else targets
        attack = APGDAttack_targeted(
            problem.model, APGD_STEPS, n_target_classes=targets, use_largereps=is_l1, logger=LIBRARY_LOG, **shared
        )
    else:
        others = APGD_IN_L1 if is_l1 else {}
        loss = part.removeprefix("apgd-")
        attack = new_apgd(problem.model, threat, problem.seed, APGD_STEPS, loss, eot_iter=eot_iter, **others)
    return attack.perturb(images, problem.labels)


@torch.no_grad()
def run_parts(problem: Problem, threat: Threat, parts: Sequence[str], *, eot_iter: int = 1) -> Tensor:
    """Run each part on the images that the ones before left correct. An image that none breaks comes back clean."""
    adversarial = problem.images.clone()
    correct = problem.model(problem.images).argmax(dim=1) == problem.labels
    for part in parts:
        left = correct.nonzero()[:, 0]
        if not len(left):
            break
        remaining = Problem(problem.model, problem.images[left], problem.labels[left], problem.classes, problem.seed)
        proposed = _run_part(part, remaining, threat, eot_iter).detach().contiguous()
        misclassified = problem.model(proposed).argmax(dim=1) != remaining.labels
        adversarial[left[misclassified]] = proposed[misclassified]
        correct[left] = ~misclassified
    return adversarial


def _autoattack(problem: Problem, settings: Settings) -> Tensor:
    eot_iter = settings.get("eot_iter", 1)
    parts = parts_for(problem.classes, settings.get("parts", RANDOM_PARTS if eot_iter > 1 else STANDARD_PARTS))
    return run_parts(problem, threat_in(settings), parts, eot_iter=eot_iter)


class _TwoClasses(nn.Module):
    """For each row of a fixed batch, the true class against one target, on a scale that softmax does not saturate."""

    def __init__(self, model: nn.Module, weights: Tensor, clean_logits: Tensor) -> None:
        super().__init__()
        self.model = model
        self.weights = weights
        self.scale = (clean_logits.amax(dim=1) - clean_logits.amin(dim=1)).clamp(min=1e-30)

    def forward(self, images: Tensor) -> Tensor:
        margins = (self.model(images) * self.weights).sum(dim=1) / self.scale
        return torch.stack([margins, torch.zeros_like(margins)], dim=1)


def _apgd_side_by_side(problem: Problem, settings: Settings) -> Tensor:
    """Run the library's APGD on the margin, with each image's targets and restarts as rows of one batch."""
    model = problem.search_model
    clean_logits = model.logits(problem.images)
    ranking = clean_logits if problem.starts is None else model.logits(problem.starts)
    targets = likeliest_targets(ranking, problem.labels, settings["targets"]).repeat(1, settings["restarts"])
    count, copies = targets.shape
    owners = torch.arange(count, device=targets.device).repeat_interleave(copies)
    weights = margin_weights(problem.labels[owners], targets.flatten(), problem.classes)

    new = partial(new_apgd, threat=threat_in(settings), seed=problem.seed, steps=settings["steps"])
    parts = []
    for rows in torch.arange(len(owners), device=owners.device).split(model.batch_size):
        apgd = new(_TwoClasses(problem.model, weights[rows], clean_logits[owners[rows]]))
        parts.append(apgd.perturb(problem.images[owners[rows]], torch.zeros_like(rows), best_loss=True).detach())
    points = torch.cat(parts)
    best = margin(model.logits(points), problem.labels[owners]).nan_to_num(torch.inf).view(count, copies).argmin(dim=1)
    return points.unflatten(0, (count, copies))[torch.arange(count, device=best.device), best]


def _part_as_a_stage(part: str, order: int) -> AuditStage:
    classes = FEWEST_CLASSES.get(part, 2)
    return AuditStage(f"autoattack {part}", Role.THOROUGH, {"parts": [part]}, order=order, min_classes=classes)


ATTACKS.add(
    Attack(
        "autoattack",
        _autoattack,
        {"eps": 8 / 255},
        other_norms=("l2", "l1"),
        can_restart=True,
        can_average=True,
        passes_per_step=2000,
        audit_stages=[_part_as_a_stage("apgd-ce", 10), _part_as_a_stage("apgd-t", 20), _part_as_a_stage("fab-t", 30)],
    )
)
ATTACKS.add(
    Attack(
        "apgd_margin",
        _apgd_side_by_side,
        {"eps": 8 / 255, "steps": 50, "targets": 2, "restarts": 2},
        other_norms=("l2", "l1"),
        passes_per_step=4,
        audit_stages=[AuditStage("apgd", Role.SELF_CHECK, share=0.02, fewest=2)],
    )
)
