"""Standard AutoAttack (Croce and Hein, 2020) and its Square (Andriushchenko et al., 2020), from pyautoattack."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.definition import ATTACKS, Attack, Problem
from robench.attacks.norms import NORMS
from robench.core.condition import Settings
from robench.core.threat import Threat

logging.getLogger("auto-attack").addHandler(logging.NullHandler())  # the audit's own checks replace its warnings

# With the fewest classes that each can attack.
PARTS = {"apgd-ce": 2, "apgd-t": 4, "fab-t": 2, "square": 2}
QUERIES = 5000


def parts_for(classes: int) -> list[str]:
    return [name for name, fewest in PARTS.items() if classes >= fewest]


def new_suite(model: nn.Module, threat: Threat, seed: int, device: torch.device) -> Any:
    from pyautoattack import AutoAttack  # it is slow to import

    return AutoAttack(model, norm=NORMS[threat.norm].library_name, eps=threat.eps, seed=seed, device=device)


@torch.no_grad()
def run_parts(
    problem: Problem, threat: Threat, parts: Sequence[str], *, eot: int = 1, queries: int | None = None
) -> Tensor:
    suite = new_suite(problem.model, threat, problem.seed, problem.images.device)
    suite.attacks_to_run, suite.apgd.eot_iter = list(parts), eot
    suite.square.n_queries = queries or suite.square.n_queries
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(MAX_TARGETS, problem.classes - 1)
    return suite.run_standard_evaluation(problem.images, problem.labels, batch_size=len(problem.images))[0]


def short_square(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Tensor:
    """Its whole schedule of sizes in fewer queries. An image that holds comes back at its smallest margin."""
    square = new_suite(model, threat, 0, images.device).square
    square.n_queries, square.rescale_schedule = queries, True
    square.init_hyperparam(images)
    return square.attack_single_run(images, labels)[1]


def _standard(problem: Problem, settings: Settings) -> Tensor:
    return run_parts(problem, Threat("linf", settings["eps"]), parts_for(problem.classes))


def _square(problem: Problem, settings: Settings) -> Tensor:
    return run_parts(problem, Threat("linf", settings["eps"]), ["square"], queries=settings["steps"])


ATTACKS.add(Attack("autoattack", _standard, {"eps": 8 / 255}, passes_per_step=2000))
ATTACKS.add(Attack("square", _square, {"eps": 8 / 255, "steps": QUERIES}, uses_gradients=False, passes_per_step=0.2))
