"""AutoAttack (Croce and Hein, 2020, and for L1 2021) from pyautoattack, and its parts as stages of an audit.

The library's `AutoAttack` class fixes its parts' settings, and assumes ten classes. So the parts are built here through
their own constructors, with the values of its version "standard", and run in its order.
"""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.attacked_model import likeliest_targets, margin, margin_weights
from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.random_search import most_still_to_gain, random_search
from robench.core.condition import Settings
from robench.core.threat import Threat
from robench.runtime.seeds import seeded

LIBRARY_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
"""The kinds of threat that the library serves, as it spells them."""
QUERIES = 5000  # of AutoAttack's version "standard"
TILES = 5  # along the height, in the library's start in L2 and L1

# In an audit, Square gives up on an image that it could not misclassify even if it did far better than of late.
REVIEWED_EVERY = 250  # queries
FIRST_REVIEW = 1000
# By then few images are left, so it makes the last queries side by side, with the random search.
SHARE_ONE_BY_ONE = 0.8


class _Queries:
    """Answers the library's queries. It passes each image's index for its label, which tells the rows apart."""

    def __init__(self, problem: Problem, labels: Tensor, budget: int, gives_up: bool) -> None:
        self._model = problem.model
        self._height = problem.images.shape[2]
        self._labels = labels
        self._budget = budget
        self._gives_up = gives_up
        self._count = 0
        self._smallest = torch.full_like(labels, torch.inf, dtype=torch.float32)
        self._history: list[Tensor] = []
        """The margins at the first query, and the smallest ones at each review since."""

    def margin_and_loss(self, points: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        margins = margin(self._model.untied(points[:, :, : self._height].contiguous()), self._labels[indices])
        self._count += 1
        if self._gives_up:
            self._smallest[indices] = torch.minimum(self._smallest[indices], margins)
            if self._count == 1 or self._count % REVIEWED_EVERY == 0:
                self._history.append(self._smallest.clone())
                # The library leaves an image once its margin is negative. The caller scores what it returns.
                return margins.masked_fill(self._hopeless()[indices], -1), margins.clone()
        return margins, margins.clone()

    def _hopeless(self) -> Tensor:
        """Scores that have not moved at all tell nothing of what is to come."""
        if self._count < FIRST_REVIEW:
            return torch.zeros_like(self._smallest, dtype=torch.bool)
        reviews = len(self._history) // 2
        pace = (self._history[-1 - reviews] - self._smallest) / (reviews * REVIEWED_EVERY)
        taken_off = self._history[0] - self._smallest
        reach = most_still_to_gain(pace, taken_off, self._count, self._budget)
        return (taken_off > 0) & (self._smallest > reach)


@torch.no_grad()
def run_square(problem: Problem, threat: Threat, queries: int, *, gives_up: bool = False) -> Tensor:
    """Return each image's misclassified version, or the image itself. The count `queries` has what each one took."""
    from pyautoattack.square import SquareAttack  # the library is slow to import

    images = problem.images
    adversarial = images.clone()
    problem.counts["queries"] = torch.zeros_like(problem.labels)
    left = (problem.model(images).argmax(dim=1) == problem.labels).nonzero()[:, 0]
    if not len(left):
        return adversarial
    answers = _Queries(problem, problem.labels[left], queries, gives_up)

    class Square(SquareAttack):
        margin_and_loss = staticmethod(answers.margin_and_loss)

    norm = LIBRARY_NORMS[threat.norm]
    one_by_one = round(SHARE_ONE_BY_ONE * queries) if gives_up else queries
    square = Square(None, norm, n_queries=one_by_one - 1, eps=threat.eps, seed=problem.seed, resc_schedule=False)
    padded = _tileable(images[left], threat)
    square.init_hyperparam(padded)
    with seeded(problem.seed, images.device):
        spent, points = square.attack_single_run(padded, torch.arange(len(left), device=left.device))

    points = points[:, :, : images.shape[2]].contiguous()
    if threat.norm == "l1":  # the library's rounding can leave the bound
        points = threat.project(points, images[left])
    if one_by_one < queries and len(rest := (spent == one_by_one).nonzero()[:, 0]):
        model = problem.search_model
        own = left[rest]
        points[rest] = random_search(
            model, threat, images[own], problem.labels[own], points[rest], queries - one_by_one
        )
    misclassified = problem.model(points).argmax(dim=1) != problem.labels[left]
    adversarial[left[misclassified]] = points[misclassified]
    problem.counts["queries"][left] = spent.long()
    return adversarial


def _tileable(images: Tensor, threat: Threat) -> Tensor:
    """Add grey rows where the library's tiles, each a fifth of the height, would reach past an edge and fail."""
    height, width = images.shape[2:]
    tile = height // TILES
    border = height % TILES // 2
    if threat.norm == "linf" or (tile > 1 and all(border <= side % tile for side in (height, width))):
        return images
    rows = max(2 * TILES, TILES * math.ceil(height / TILES))
    return F.pad(images, (0, 0, 0, rows - height), value=0.5)


def _square(problem: Problem, settings: Settings) -> Tensor:
    queries = settings["steps"] or QUERIES
    return run_square(problem, threat_in(settings), queries, gives_up=settings.get("gives_up", False))


ATTACKS.add(
    Attack(
        "square",
        _square,
        {"eps": 8 / 255, "steps": QUERIES},
        other_norms=("l2", "l1"),
        version=3,
        uses_gradients=False,
        queries_scores=True,
        can_restart=True,
        passes_per_step=0.2,
        audit_stages=[
            AuditStage("autoattack square", Role.THOROUGH, {"steps": None, "gives_up": True}, title="Square", order=90)
        ],
    )
)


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
    return AuditStage(
        f"autoattack {part}", Role.THOROUGH, {"parts": [part]}, title=part.upper(), order=order, min_classes=classes
    )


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
        audit_stages=[
            AuditStage(
                "apgd",
                Role.SELF_CHECK,
                {"steps": 40, "restarts": 1},
                adapted_settings={"steps": 50, "restarts": 2},
                title="APGD",
                share=0.02,
                fewest=2,
            ),
            AuditStage("further apgd", Role.WIDENED, {"targets": 5, "restarts": 1}, title="further APGD"),
        ],
    )
)
