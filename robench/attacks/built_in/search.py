"""robench's own attacks, with their parts in an audit. They serve every threat."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robench.attacks.adaptive import step_size
from robench.attacks.attacked_model import margin
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.search.random_search import random_search
from robench.attacks.search.smallest import SmallestSearch
from robench.core.condition import Settings
from robench.threats.dense import to_unit_length


def _search(problem: Problem, settings: Settings) -> Tensor:
    """`patience` is how many rounds in a row must break nothing before it ends. With 0 there is only the first look."""
    search = BoundedSearch(problem.search_model, threat_in(settings), problem.images, problem.labels)
    search.first_look()
    if settings["patience"]:
        search.attack_nearest(settings["patience"])
        search.restart(settings["final_restarts"])
    return search.points


def _random_search(problem: Problem, settings: Settings) -> Tensor:
    """`steps` counts the queries for each image."""
    return random_search(
        problem.search_model,
        threat_in(settings),
        problem.images,
        problem.labels,
        problem.images if problem.starts is None else problem.starts,
        queries=settings["steps"],
        gives_up=settings.get("gives_up", False),
        least_gain=settings.get("least_gain", 0),
    )


def _minimum_norm(problem: Problem, settings: Settings) -> Tensor:
    """Find each image's smallest adversarial perturbation, and keep it if that is within the bound."""
    threat = threat_in(settings)
    search = SmallestSearch(problem.search_model, threat.kind, problem.images, problem.labels)
    search.first_look()
    search.refine()
    return threat.project(search.adversarial, problem.images)


ATTACKS.add(
    Attack(
        "search",
        _search,
        {"eps": 8 / 255, "patience": 3, "final_restarts": 48},
        any_norm=True,
        splits_batches=True,
        passes_per_step=100,
        audit_stages=[
            AuditStage(
                "search",
                Role.SEARCH,
                fast_settings={"patience": 1, "final_restarts": 8},
                adapted_settings={"patience": 3, "final_restarts": 24},
                brief_settings={"patience": 0},
            ),
            AuditStage("further search", Role.SECOND_SEARCH, {"patience": 4, "final_restarts": 24}),
        ],
    )
)
ATTACKS.add(
    Attack(
        "random_search",
        _random_search,
        {"eps": 8 / 255, "steps": 5000},
        any_norm=True,
        uses_gradients=False,
        passes_per_step=0.2,
        audit_stages=[
            AuditStage(
                "random search",
                Role.SELF_CHECK,
                {"steps": 200, "least_gain": 0.004},
                adapted_settings={"steps": 1200, "least_gain": 0, "gives_up": True},
                order=60,
            ),
            AuditStage("further random search", Role.WIDENED, {"gives_up": True}, order=90),
            # For a threat that AutoAttack, and so Square, knows nothing of.
            AuditStage("long random search", Role.THOROUGH, is_a_fallback=True, order=90),
        ],
    )
)
ATTACKS.add(
    Attack(
        "minimum_norm",
        _minimum_norm,
        {"eps": 8 / 255},
        any_norm=True,
        passes_per_step=500,
        audit_stages=[AuditStage("minimum norm", Role.THOROUGH, is_a_fallback=True)],
    )
)


# PGD on the expected loss of a random model: expectation over transformation (Athalye et al., 2018). It takes all its
# steps and returns the last point. An attack that stopped at the first wrong answer would find unlucky draws, and no
# adversarial images.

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
