"""Standard AutoAttack (Croce and Hein, 2020) and its Square (Andriushchenko et al., 2020), from pyautoattack."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.definition import ATTACKS, Attack, Problem
from robench.attacks.norms import NORMS
from robench.core.condition import Settings
from robench.core.threat import Threat

logging.getLogger("auto-attack").addHandler(logging.NullHandler())  # the audit's own checks replace its warnings

# With the fewest classes that each can attack.
PARTS = {"apgd-ce": 2, "apgd-t": 4, "fab-t": 2, "square": 2}
QUERIES = 5000
TILES = 5


def parts_for(classes: int) -> list[str]:
    return [name for name, fewest in PARTS.items() if classes >= fewest]


def new_suite(model: nn.Module, threat: Threat, seed: int, device: torch.device) -> Any:
    from pyautoattack import AutoAttack  # it is slow to import

    return AutoAttack(model, norm=NORMS[threat.norm].library_name, eps=threat.eps, seed=seed, device=device)


class _ForSquare(nn.Module):
    """The model as Square needs it: without ties, and given images that may have rows added below."""

    def __init__(self, model: AttackedModel, height: int) -> None:
        super().__init__()
        self.model, self.height = model, height

    def forward(self, images: Tensor) -> Tensor:
        return self.model.untied(images[:, :, : self.height].contiguous())


def _tileable(images: Tensor, threat: Threat) -> Tensor:
    """In L2, Square starts from tiles of a fifth of the height, and fails where those reach past an edge."""
    height, width = images.shape[2:]
    tile, margin = height // TILES, height % TILES // 2
    if threat.norm != "l2" or (tile > 1 and all(margin <= side % tile for side in (height, width))):
        return images
    return F.pad(images, (0, 0, 0, max(2 * TILES - height, -height % TILES)), value=0.5)


@torch.no_grad()
def run_parts(problem: Problem, threat: Threat, parts: Sequence[str], *, queries: int | None = None) -> Tensor:
    height = problem.images.shape[2]
    model = _ForSquare(problem.model, height) if "square" in parts else problem.model
    images = _tileable(problem.images, threat) if "square" in parts else problem.images
    suite = new_suite(model, threat, problem.seed, images.device)
    suite.attacks_to_run = list(parts)
    suite.square.n_queries = queries or suite.square.n_queries
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(MAX_TARGETS, problem.classes - 1)
    return suite.run_standard_evaluation(images, problem.labels, batch_size=len(images))[0][:, :, :height]


def short_square(model: AttackedModel, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Tensor:
    """Its whole schedule of sizes in fewer queries. An image that holds comes back at its smallest margin."""
    height, images = images.shape[2], _tileable(images, threat)
    square = new_suite(_ForSquare(model, height), threat, 0, images.device).square
    square.n_queries, square.rescale_schedule = queries, True
    square.init_hyperparam(images)
    return square.attack_single_run(images, labels)[1][:, :, :height].contiguous()


def _standard(problem: Problem, settings: Settings) -> Tensor:
    return run_parts(problem, Threat("linf", settings["eps"]), parts_for(problem.classes))


def _square(problem: Problem, settings: Settings) -> Tensor:
    return run_parts(problem, Threat("linf", settings["eps"]), ["square"], queries=settings["steps"])


ATTACKS.add(Attack("autoattack", _standard, {"eps": 8 / 255}, passes_per_step=2000))
ATTACKS.add(
    Attack(
        "square",
        _square,
        {"eps": 8 / 255, "steps": QUERIES},
        version=2,
        uses_gradients=False,
        queries_scores=True,
        passes_per_step=0.2,
    )
)
