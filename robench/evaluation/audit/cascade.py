"""Attacks in turn, each run only on the images that survived the ones before."""

import math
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
from robench.runtime.devices import to_host
from robench.runtime.seeds import seeded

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

    def run(
        self,
        stages: Sequence[PlannedAttack],
        batch: Batch,
        *,
        self_check: Sequence[PlannedAttack] = (),
        known_correct: bool = False,
    ) -> tuple[Rows, Tensor]:
        """Return each image's record and pixels at the stage that broke it, or its clean ones if none did.

        Beside the scores and `broken_by`, a record has two columns by which survivors are ranked: `margin`, the
        smallest that a stage reached, and `margin_removed`, the most that a stage took off the margin to any class.
        Each stage of `self_check` adds a column `gain_column(stage)`.
        """
        pool = _Pool(self, batch, known_correct)
        for stage in stages:
            pool.attack(stage, pool.survivors())
        gains = {gain_column(stage): pool.check_with(stage) for stage in self_check}
        return pool.records() | gains, pool.worst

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


def gain_column(stage: PlannedAttack) -> str:
    """It has roughly the share of each clean margin that a stage of the self-check took off, or NaN if untried."""
    return f"gain of {stage.name}"


def relative_margins(smallest: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Return each margin as a share of the most that was taken off it, so that the logits' scale does not matter."""
    known = np.abs(smallest[np.isfinite(smallest)])
    floor = 1e-3 * float(np.median(known)) if len(known) else 0
    return smallest.clip(min=0) / (removed.clip(min=0) + floor + 1e-30)


class _Pool:
    """The images that go through the stages together, and what has become of them so far."""

    def __init__(self, cascade: Cascade, batch: Batch, known_correct: bool) -> None:
        self._cascade = cascade
        self._batch = batch
        self._images = to_unit(batch.pixels)
        self._rows = self._score(self._images, np.arange(len(self._images)))
        self._broken_by = np.where(self._rows["correct"] | known_correct, SURVIVED, MISCLASSIFIED).astype(object)
        self.worst = self._images.clone()

        # Margins are read off the best surrogate, since the model's own scores may be squashed or misleading.
        surrogates = cascade.plan.surrogates
        self._judge = surrogates.search_model(surrogates.best, cascade.batch_size)
        self._clean_logits: Tensor | None = None
        self._nearest = self._images.clone()
        self._smallest = np.full(len(self._images), np.nan)
        self._removed = np.full(len(self._images), np.nan)

    def survivors(self) -> np.ndarray:
        """Return their places. With a bound of 0 there are none to attack."""
        return np.flatnonzero((self._broken_by == SURVIVED) & bool(self._cascade.threat.eps))

    def records(self) -> Rows:
        margins = {"margin": self._smallest, "margin_removed": self._removed}
        return self._rows | {"broken_by": self._broken_by.tolist()} | margins

    def attack(self, stage: PlannedAttack, places: np.ndarray) -> int:
        """Run the stage on these images. Return how many it breaks."""
        if not len(places):
            return 0
        batch = self._batch
        proposed = self._cascade.propose(
            stage, self._images[places], batch.labels[places], batch.seed, starts=self._nearest[places]
        )
        scored = self._score(proposed, places)
        broken = np.flatnonzero(~scored["correct"])
        self._broken_by[places[broken]] = stage.name
        self.worst[places[broken]] = proposed[broken]
        for column in scored.keys() - {"image"}:
            self._rows[column][places[broken]] = scored[column][broken]
        if len(left := np.flatnonzero(scored["correct"])):
            self._note_margins(places[left], proposed[left])
        return len(broken)

    def check_with(self, stage: PlannedAttack) -> np.ndarray:
        """Give the stage the survivors with the smallest margins, and twice as many more each time that it breaks one.

        Returns:
            The values of its `gain_column`.
        """
        assert stage.declared is not None
        count = max(stage.declared.fewest, math.ceil(stage.declared.share * len(self._images)))
        gains = np.full(len(self._images), np.nan)
        while True:
            before = relative_margins(self._smallest, self._removed)
            waiting = self.survivors()[np.isnan(gains[self.survivors()])]
            chosen = waiting[np.argsort(before[waiting], kind="stable")[:count]]
            broken_count = self.attack(stage, chosen)
            after = np.where(self._broken_by == SURVIVED, relative_margins(self._smallest, self._removed), 0)
            gains[chosen] = np.nan_to_num((before - after) / (1 + before), nan=1)[chosen]  # NaN: none came before
            if not broken_count:
                return gains
            count *= 2

    def _score(self, points: Tensor, places: np.ndarray) -> Rows:
        batch, cascade = self._batch, self._cascade
        ids = [batch.ids[place] for place in places.tolist()]
        return cascade.under_test.score_in_batches(points, ids, batch.labels[places], batch.seed, cascade.batch_size)

    def _note_margins(self, places: np.ndarray, points: Tensor) -> None:
        labels = self._cascade.under_test.targets(self._batch.labels[places])
        with seeded(self._batch.seed, points.device):
            if self._clean_logits is None:
                self._clean_logits = self._judge.logits(self._images)
            logits = self._judge.logits(points)
        change = logits - self._clean_logits[places]
        found = to_host(
            margin=margin(logits, labels), removed=change.amax(dim=1) - change.gather(1, labels[:, None])[:, 0]
        )
        nearer = np.flatnonzero(~(found["margin"] >= self._smallest[places]))
        self._nearest[places[nearer]] = points[nearer]
        self._smallest[places] = np.fmin(self._smallest[places], found["margin"])
        self._removed[places] = np.fmax(self._removed[places], found["removed"])
