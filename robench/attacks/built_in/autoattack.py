"""AutoAttack (Croce and Hein, 2020) and its Square (Andriushchenko et al., 2020), from pyautoattack.

The library's `AutoAttack` class fixes its parts' settings, and assumes ten classes. So the parts are built here through
their own constructors, with the values of its version "standard", and run in its order.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.core.condition import Settings
from robench.core.threat import Threat

LIBRARY_LOG = logging.getLogger("auto-attack")
LIBRARY_LOG.addHandler(logging.NullHandler())  # robench's own flags replace its warnings

LIBRARY_NORMS = {"linf": "Linf", "l2": "L2"}
"""The kinds of threat that it serves here, as the library spells them."""
STANDARD_PARTS = ("apgd-ce", "apgd-t", "fab-t", "square")
RANDOM_PARTS = ("apgd-ce", "apgd-dlr")  # its version "rand", for random models
FEWEST_CLASSES = {"apgd-dlr": 3, "apgd-t": 4}  # that the DLR loss needs; the other parts need two

APGD_STEPS = 100  # of the version "standard", as are the next two
FAB_STEPS = 100
QUERIES = 5000
TILES = 5  # along the height, in the start of the library's Square in L2


def parts_for(classes: int, parts: Sequence[str] = STANDARD_PARTS) -> list[str]:
    """Return those of `parts` that can attack a model with so many classes."""
    return [name for name in parts if classes >= FEWEST_CLASSES.get(name, 2)]


def new_apgd(model: nn.Module, threat: Threat, seed: int, steps: int, loss: str = "ce", eot_iter: int = 1) -> Any:
    """Return the library's untargeted APGD, which runs on the device of the images that it gets."""
    from pyautoattack.autopgd_base import APGDAttack  # the library is slow to import

    norm = LIBRARY_NORMS[threat.norm]
    return APGDAttack(
        model, n_iter=steps, norm=norm, eps=threat.eps, seed=seed, loss=loss, eot_iter=eot_iter, logger=LIBRARY_LOG
    )


def _run_part(part: str, problem: Problem, threat: Threat, queries: int, eot_iter: int) -> Tensor:
    from pyautoattack.autopgd_base import APGDAttack_targeted
    from pyautoattack.fab_pt import FABAttack_PT
    from pyautoattack.square import SquareAttack

    images, labels = problem.images, problem.labels
    shared = {"norm": LIBRARY_NORMS[threat.norm], "eps": threat.eps, "seed": problem.seed, "device": images.device}
    targets = min(MAX_TARGETS, problem.classes - 1)
    if part == "square":
        height = images.shape[2]
        square = SquareAttack(_ForSquare(problem.model, height), n_queries=queries, resc_schedule=False, **shared)
        return square.perturb(_tileable(images, threat), labels)[:, :, :height]
    if part == "fab-t":
        attack = FABAttack_PT(problem.model, n_iter=FAB_STEPS, targeted=True, n_target_classes=targets, **shared)
    elif part == "apgd-t":
        attack = APGDAttack_targeted(
            problem.model, n_iter=APGD_STEPS, n_target_classes=targets, logger=LIBRARY_LOG, **shared
        )
    else:
        loss = part.removeprefix("apgd-")
        attack = new_apgd(problem.model, threat, problem.seed, APGD_STEPS, loss=loss, eot_iter=eot_iter)
    return attack.perturb(images, labels)


class _ForSquare(nn.Module):
    """The model as Square needs it: without ties, and given images that may have rows added below."""

    def __init__(self, model: AttackedModel, height: int) -> None:
        super().__init__()
        self.model = model
        self.height = height

    def forward(self, images: Tensor) -> Tensor:
        return self.model.untied(images[:, :, : self.height].contiguous())


def _tileable(images: Tensor, threat: Threat) -> Tensor:
    """Add grey rows where Square's tiles in L2, each a fifth of the height, would reach past an edge and fail."""
    height, width = images.shape[2:]
    tile = height // TILES
    border = height % TILES // 2
    if threat.norm != "l2" or (tile > 1 and all(border <= side % tile for side in (height, width))):
        return images
    return F.pad(images, (0, 0, 0, max(2 * TILES - height, -height % TILES)), value=0.5)


@torch.no_grad()
def run_parts(
    problem: Problem, threat: Threat, parts: Sequence[str], *, queries: int | None = None, eot_iter: int = 1
) -> Tensor:
    """Run each part on the images that the ones before left correct. An image that none breaks comes back clean."""
    adversarial = problem.images.clone()
    correct = problem.model(problem.images).argmax(dim=1) == problem.labels
    for part in parts:
        left = correct.nonzero()[:, 0]
        if not len(left):
            break
        remaining = Problem(problem.model, problem.images[left], problem.labels[left], problem.classes, problem.seed)
        proposed = _run_part(part, remaining, threat, queries or QUERIES, eot_iter).detach().contiguous()
        misclassified = problem.model(proposed).argmax(dim=1) != remaining.labels
        adversarial[left[misclassified]] = proposed[misclassified]
        correct[left] = ~misclassified
    return adversarial


def _autoattack(problem: Problem, settings: Settings) -> Tensor:
    eot_iter = settings.get("eot_iter", 1)
    parts = parts_for(problem.classes, settings.get("parts", RANDOM_PARTS if eot_iter > 1 else STANDARD_PARTS))
    return run_parts(problem, threat_in(settings), parts, eot_iter=eot_iter)


def _square(problem: Problem, settings: Settings) -> Tensor:
    if settings.get("short"):
        return _short_square(problem, threat_in(settings), settings["steps"])
    return run_parts(problem, threat_in(settings), ["square"], queries=settings["steps"])


def _short_square(problem: Problem, threat: Threat, queries: int) -> Tensor:
    """Run Square's whole schedule of sizes in fewer queries."""
    from pyautoattack.square import SquareAttack

    height = problem.images.shape[2]
    model = _ForSquare(problem.model, height)
    square = SquareAttack(model, LIBRARY_NORMS[threat.norm], n_queries=queries, eps=threat.eps, seed=problem.seed)
    return square.perturb(_tileable(problem.images, threat), problem.labels)[:, :, :height].contiguous()


def _part_as_a_stage(part: str, order: int) -> AuditStage:
    classes = FEWEST_CLASSES.get(part, 2)
    return AuditStage(f"autoattack {part}", Role.THOROUGH, {"parts": [part]}, order=order, min_classes=classes)


ATTACKS.add(
    Attack(
        "autoattack",
        _autoattack,
        {"eps": 8 / 255},
        other_norms=("l2",),
        can_restart=True,
        can_average=True,
        passes_per_step=2000,
        audit_stages=[_part_as_a_stage("apgd-ce", 10), _part_as_a_stage("apgd-t", 20), _part_as_a_stage("fab-t", 30)],
    )
)
ATTACKS.add(
    Attack(
        "square",
        _square,
        {"eps": 8 / 255, "steps": QUERIES},
        other_norms=("l2",),
        version=2,
        uses_gradients=False,
        queries_scores=True,
        can_restart=True,
        passes_per_step=0.2,
        audit_stages=[
            AuditStage("short square", Role.SELF_CHECK, {"steps": 300, "short": True}, share=0.2),
            AuditStage("autoattack square", Role.THOROUGH, {"steps": None}, order=90),
        ],
    )
)
