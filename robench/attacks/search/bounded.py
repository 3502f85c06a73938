"""Breaking as many images as possible within one bound.

After Gao et al. (2022), Liu et al. (2022) and Tashiro et al. (2020).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from robench.attacks.search.model import SearchModel, is_misclassified, likeliest_targets, margin_weights
from robench.attacks.search.starts import (
    Ball,
    Descent,
    Schedule,
    at_the_image,
    examples_of,
    from_further_out,
    odi_start,
    towards_the_target,
)
from robench.core.threat import THREATS, Threat

RIVALS = 9
SHARE_A_ROUND, FEWEST_A_ROUND = 0.1, 12
PATIENCE = 3
"""The search ends after so many rounds in a row that break nothing."""
FEWEST_ROUNDS, MOST_ROUNDS = 10, 40
OFFSET, PENALTY = 0.03, 1.6
RESTARTS, SHARE_RESTARTED = 48, 0.03


FIRST_LOOK = Schedule(3, 0.8, towards_the_target, momentum=0.3, last_size=0.3)
FIRST_TRY = Schedule(16, 0.8, at_the_image)
LATER_TRIES = (
    Schedule(24, 0.8, odi_start),
    Schedule(24, 0.6, from_further_out),
    Schedule(40, 1.5, towards_the_target),
    Schedule(40, 2.0, odi_start),
)


class BoundedSearch:
    """Over images that are classified correctly."""

    def __init__(
        self,
        target: SearchModel,
        threat: Threat,
        images: Tensor,
        labels: Tensor,
        on_step: Callable[[int], object] = lambda image_count: None,
    ) -> None:
        self._on_step = on_step
        self._target, self._threat, self._images, self._labels = target, threat, images, labels
        self.adversarial = images.clone()
        self.broken = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        logits = target.logits(images)
        self._classes, self._rivals = logits.shape[1], likeliest_targets(logits, labels, RIVALS)
        # By image and rival.
        self._first_lead = logits.gather(1, labels[:, None]) - logits.gather(1, self._rivals)
        self._lead, self._tries = self._first_lead.clone(), torch.zeros_like(self._rivals)

    @property
    def scale(self) -> Tensor:
        """The most that the search has taken off any of each image's leads."""
        floor = 1e-3 * self._first_lead.nan_to_num(0, 0, 0).abs().median()
        return (self._first_lead - self._lead).amax(dim=1).clamp(min=0) + floor

    def _distances(self) -> Tensor:
        """The lead that is left, as a share of what has been taken off. So the size of the logits is no matter."""
        return (self._lead.clamp(min=0) / self.scale[:, None]).nan_to_num(0)

    @property
    def distance(self) -> Tensor:
        """How far each image is from falling."""
        return self._distances().amin(dim=1)

    def first_look(self) -> None:
        for rank in range(self._rivals.shape[1]):
            alive = (~self.broken).nonzero()[:, 0]
            self._run(alive, torch.full_like(alive, rank), FIRST_LOOK)

    def press(self) -> None:
        """Rounds on the pairs of image and rival that are nearest to falling."""
        size, quiet = max(FEWEST_A_ROUND, round(SHARE_A_ROUND * len(self._images))), 0
        for turn in range(MOST_ROUNDS):
            if self.broken.all() or (turn >= FEWEST_ROUNDS and quiet >= PATIENCE):
                return
            priority = (self._distances() + OFFSET) * PENALTY**self._tries
            pairs = priority.masked_fill(self.broken[:, None], torch.inf).flatten().argsort(stable=True)[:size]
            images, ranks = pairs // self._rivals.shape[1], pairs % self._rivals.shape[1]
            before, is_new = int(self.broken.sum()), self._tries[images, ranks] == 0
            self._run(images[is_new], ranks[is_new], FIRST_TRY)
            self._run(images[~is_new], ranks[~is_new], LATER_TRIES[turn % len(LATER_TRIES)])
            self._tries[images, ranks] += 1
            quiet = 0 if self.broken.sum() > before else quiet + 1

    def restart(self) -> None:
        """Whether the very nearest pairs fall is a matter of where a descent starts, so they get many starts."""
        distances = self._distances().masked_fill(self.broken[:, None], torch.inf).flatten()
        pairs = distances.argsort(stable=True)[: math.ceil(SHARE_RESTARTED * len(self._images))].repeat(RESTARTS)
        self._run(pairs // self._rivals.shape[1], pairs % self._rivals.shape[1], LATER_TRIES[-1])

    def _run(self, images: Tensor, ranks: Tensor, plan: Schedule) -> None:
        for part in zip(images.split(self._target.batch_size), ranks.split(self._target.batch_size), strict=True):
            if len(alive := (~self.broken[part[0]]).nonzero()[:, 0]):
                self._descend(part[0][alive], part[1][alive], plan)

    def _descend(self, images: Tensor, ranks: Tensor, plan: Schedule) -> None:
        ball, rivals = (
            Ball(THREATS[self._threat.norm], self._images[images], self._threat.eps),
            self._rivals[images, ranks],
        )
        weights = margin_weights(self._labels[images], rivals, self._classes)
        current = plan.start(
            Descent(self._target, ball, weights, lambda: self._images[examples_of(rivals, self._labels)])
        )
        velocity = torch.zeros_like(current)
        for step in range(plan.steps):
            logits, gradient = self._target.gradient(current, weights)
            self._on_step(len(images))
            if self._note(images, current, logits):
                if not len(alive := (~self.broken[images]).nonzero()[:, 0]):
                    return
                images, current, weights, gradient, velocity = (
                    each[alive] for each in (images, current, weights, gradient, velocity)
                )
                ball = replace(ball, centres=ball.centres[alive])
            current = ball.descend(current, plan.accelerate(velocity, gradient), plan.size(step))
        self._note(images, current, self._target.logits(current))

    def _note(self, images: Tensor, points: Tensor, logits: Tensor) -> bool:
        """Returns whether any fell."""
        labels = self._labels[images]
        leads = (logits.gather(1, labels[:, None]) - logits.gather(1, self._rivals[images])).nan_to_num(torch.inf)
        self._lead.scatter_reduce_(0, images[:, None].expand_as(leads), leads, "amin")
        if not len(rows := is_misclassified(logits, labels).nonzero()[:, 0]):
            return False
        # An image may be in the batch twice, and a mix of its two points would be neither. So both rows write the last.
        fallen = images[rows]
        last_rows = torch.where(fallen == fallen[:, None], rows, -1).amax(dim=1)
        self.adversarial[fallen] = points[last_rows]
        self.broken.index_fill_(0, fallen, True)
        return True
