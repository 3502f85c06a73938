"""The worst case of a random model (Athalye et al., 2018): attack its expected loss, and score on fresh draws.

An attack that stops at the first wrong answer finds unlucky draws, and no adversarial images.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.adaptive import step_size
from robench.attacks.attacked_model import margin
from robench.core.hashing import derive_seed
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade
from robench.evaluation.surrogates import OWN
from robench.evaluation.trial import Batch
from robench.results.audit_details import EXPECTED_LOSS
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded
from robench.threats.l2 import to_unit_length

MOMENTUM = 0.5
DRAWS_TO_CHOOSE, DRAWS_TO_SCORE = 32, 128

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Effort:
    steps: int
    draws_a_step: int


FAST, DEFAULT = Effort(steps=40, draws_a_step=8), Effort(steps=100, draws_a_step=20)


def expected_worst_case(cascade: Cascade, batch: Batch, searched: Tensor) -> tuple[Rows, Tensor]:
    """Each image's record and pixels. `searched` is what the cascade made of the images, and one more start."""
    under_test, images = cascade.under_test, to_unit(batch.pixels)
    targets, candidates = under_test.targets(batch.labels), [images, searched]
    guides = [name for name in cascade.guides.by_name if name != OWN or not cascade.guides.adaptation]
    with seeded(batch.seed, images.device):
        for model in map(cascade.guides.model, guides if cascade.threat.eps else []):
            for start, loss in ((images, _cross_entropy), (searched, _negative_margin)):
                candidates.append(_ascend(cascade, model, loss, images, targets, start))

    def draws(pixels: Tensor, use: str, count: int) -> list[Rows]:
        return [
            under_test.score(pixels, batch.ids, batch.labels, derive_seed(batch.seed, use, n)) for n in range(count)
        ]

    # The later candidate wins a tie, since it has been attacked for longer.
    shares = np.stack([_share_correct(draws(each, "choose", DRAWS_TO_CHOOSE)) for each in reversed(candidates)])
    chosen = len(candidates) - 1 - torch.from_numpy(shares.argmin(axis=0)).to(images.device)
    worst = torch.stack(candidates)[chosen, torch.arange(len(images), device=images.device)]
    attacked, clean = (draws(pixels, "score", DRAWS_TO_SCORE) for pixels in (worst, images))
    return _one_draw_each(attacked, _share_correct(clean), batch.seed), worst


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="sum")


def _negative_margin(logits: Tensor, targets: Tensor) -> Tensor:
    return -margin(logits, targets).sum()


def _ascend(cascade: Cascade, model: nn.Module, loss: Loss, images: Tensor, targets: Tensor, current: Tensor) -> Tensor:
    """PGD with momentum on the mean gradient of several draws, for a fixed number of steps."""
    effort, threat, velocity = FAST if cascade.fast else DEFAULT, cascade.threat, torch.zeros_like(images)
    for step in range(effort.steps):
        current, total = current.detach().requires_grad_(), torch.zeros_like(images)
        with torch.enable_grad():
            for _ in range(effort.draws_a_step):
                total += torch.autograd.grad(loss(model(current), targets), current)[0].nan_to_num(0, 0, 0)
        velocity = MOMENTUM * velocity + to_unit_length(total)
        current = threat.step(current.detach(), velocity, images, step_size(threat, step, effort.steps))
    return current


def _share_correct(draws: list[Rows]) -> np.ndarray:
    return np.mean([rows["correct"] for rows in draws], axis=0)


def _one_draw_each(draws: list[Rows], clean_share: np.ndarray, seed: int) -> Rows:
    """One real draw for each image, picked so that the number that are correct is the expected one."""
    share, random = _share_correct(draws), np.random.default_rng(seed)
    correct = _rounded_together(share, random)
    picked = np.argmax([rows["correct"] == correct for rows in draws], axis=0), np.arange(len(share))
    rows = {name: np.stack([rows[name] for rows in draws])[picked] for name in draws[0].keys() - {"image"}}
    wrong_anyway = np.where(correct, 0, np.minimum(1, (1 - clean_share) / np.maximum(1 - share, 1e-9)))
    broken_by = np.where(
        correct, SURVIVED, np.where(_rounded_together(wrong_anyway, random), MISCLASSIFIED, EXPECTED_LOSS)
    )
    ordered = {name: rows.get(name, values) for name, values in draws[0].items()}
    return ordered | {"broken_by": broken_by.tolist(), "share_correct": share}


def _rounded_together(chances: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Systematic sampling: each is True with its chance, and their count is within 1 of the sum of the chances."""
    return np.diff(np.floor(random.random() + np.concatenate([[0], np.cumsum(chances)]))) > 0
