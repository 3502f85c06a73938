"""Attacks in turn, each run only on the images that survived the ones before."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robench.attacks.attacked_model import margin
from robench.attacks.definition import Problem, checked
from robench.core.threat import Threat
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.stages import Plan, PlannedAttack
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.trial import Batch
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded
from robench.runtime.transfers import to_host

# Values of the column `broken_by`, beside the names of the stages.
MISCLASSIFIED = "clean"
SURVIVED = ""


@dataclass(frozen=True)
class Cascade:
    plan: Plan
    batch_size: int
    """The most rows for one call of the model."""

    @property
    def under_test(self) -> ModelUnderTest:
        return self.plan.surrogates.under_test

    @property
    def threat(self) -> Threat:
        return self.plan.threat

    def run(self, stages: Sequence[PlannedAttack], batch: Batch, *, known_correct: bool = False) -> tuple[Rows, Tensor]:
        """Return each image's record and pixels at the stage that broke it, or its clean ones if none did.

        Beside the scores and `broken_by`, a record has two columns by which survivors are ranked: `margin`, the smallest
        that a stage reached, and `margin_removed`, the most that a stage took off the margin to any class.
        """
        images = to_unit(batch.pixels)
        rows = self._score(batch, images, np.arange(len(images)))
        worst = images.clone()
        broken_by = np.where(rows["correct"] | known_correct, SURVIVED, MISCLASSIFIED).astype(object)
        reached: list[tuple[np.ndarray, Tensor]] = []
        for stage in stages if self.threat.eps else []:
            left = np.flatnonzero(broken_by == SURVIVED)
            if not len(left):
                break
            proposed = self.propose(stage, images[left], batch.labels[left], batch.seed)
            scored = self._score(batch, proposed, left)
            broken = ~scored["correct"]
            broken_by[left[broken]] = stage.name
            worst[left[broken]] = proposed[broken]
            for column in scored.keys() - {"image"}:
                rows[column][left[broken]] = scored[column][broken]
            reached.append((left[~broken], proposed[~broken]))
        return rows | {"broken_by": broken_by.tolist()} | self._margins(batch, images, reached), worst

    def propose(
        self, stage: PlannedAttack, images: Tensor, labels: np.ndarray, seed: int, starts: Tensor | None = None
    ) -> Tensor:
        """Return the stage's version of each image, within the threat."""
        model = self.plan.surrogates.model(stage.surrogate)
        targets = self.under_test.targets(labels)
        size = len(images) if stage.attack.splits_batches else self.batch_size
        parts = []
        for first in range(0, len(images), size):
            span = slice(first, first + size)
            problem = Problem(
                model,
                images[span],
                targets[span],
                self.under_test.outputs,
                seed,
                batch_size=self.batch_size,
                starts=None if starts is None else starts[span],
            )
            parts.append(stage.attack.propose(problem, stage.settings))
        proposed = torch.cat(parts)
        if stage.attack.norm_under(stage.settings) is None:  # an unbounded attack, such as CW
            proposed = self.threat.project(proposed, images)
        return checked(proposed, images, self.threat, stage.name)

    def _score(self, batch: Batch, points: Tensor, places: np.ndarray) -> Rows:
        ids = [batch.ids[place] for place in places.tolist()]
        return self.under_test.score_in_batches(points, ids, batch.labels[places], batch.seed, self.batch_size)

    def _margins(self, batch: Batch, images: Tensor, reached: Sequence[tuple[np.ndarray, Tensor]]) -> Rows:
        """They are read off the best surrogate, since the model's own scores may be squashed or misleading."""
        smallest = np.full(len(images), np.nan)
        removed = np.full(len(images), np.nan)
        if reached and len(survivors := reached[-1][0]):
            model = self.plan.surrogates.search_model(self.plan.surrogates.best, self.batch_size)
            labels = self.under_test.targets(batch.labels[survivors])
            with seeded(batch.seed, images.device):
                clean = model.logits(images[survivors])
                for places, points in reached:
                    logits = model.logits(points[np.isin(places, survivors)])
                    change = logits - clean
                    found = to_host(
                        margin=margin(logits, labels),
                        removed=change.amax(dim=1) - change.gather(1, labels[:, None])[:, 0],
                    )
                    smallest[survivors] = np.fmin(smallest[survivors], found["margin"])
                    removed[survivors] = np.fmax(removed[survivors], found["removed"])
        return {"margin": smallest, "margin_removed": removed}
