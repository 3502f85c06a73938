"""The worst case of a random model (Athalye et al., 2018): attack its expected loss, and score on fresh draws.

An attack that stops at the first wrong answer finds unlucky draws, and no adversarial images.
"""

import numpy as np
import torch
from torch import Tensor

from robench.core.flags import EXPECTED_LOSS
from robench.core.hashing import derive_seed
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade
from robench.evaluation.trial import Batch
from robench.results.recorder import Rows

DRAWS_TO_CHOOSE = 32  # among an image's versions
DRAWS_TO_SCORE = 128


def expected_worst_case(cascade: Cascade, batch: Batch) -> tuple[Rows, Tensor]:
    """Return each image's record and pixels.

    The stages for deterministic models run first. What they find is a candidate, and a start for the expected loss.
    """
    under_test = cascade.under_test
    plan = cascade.plan
    images = to_unit(batch.pixels)
    thorough = [] if plan.fast and plan.surrogates.by_name else plan.thorough()
    _, searched = cascade.run([*plan.searches(), *thorough], batch)
    candidates = [images, searched]
    # An unlucky draw takes an image out of the cascade, so the user's attacks get all of them once more.
    for stage in [*plan.named(), *plan.expected_loss()] if plan.threat.eps else []:
        candidates.append(cascade.propose(stage, images, batch.labels, batch.seed, starts=searched))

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
