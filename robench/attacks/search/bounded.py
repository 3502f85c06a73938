"""Breaking as many images as possible within one bound.

After Gao et al. (2022), Liu et al. (2022) and Tashiro et al. (2020).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from robench.attacks.attacked_model import margin
from robench.attacks.search.model import (
    SearchModel,
    best_row_of_its_image,
    is_misclassified,
    likeliest_targets,
    margin_weights,
    per_image,
)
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

TARGETS = 9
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
        model: SearchModel,
        threat: Threat,
        images: Tensor,
        labels: Tensor,
        on_step: Callable[[int], object] = lambda image_count: None,
    ) -> None:
        self._on_step = on_step
        self._model, self._threat, self._images, self._labels = model, threat, images, labels
        self.points = images.clone()
        self.broken = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        logits = model.logits(images)
        self._classes, self._targets = logits.shape[1], likeliest_targets(logits, labels, TARGETS)
        self._margin_at_points = margin(logits, labels)
        # By image and target class.
        self._clean_margins = logits.gather(1, labels[:, None]) - logits.gather(1, self._targets)
        self._margins, self._tries = self._clean_margins.clone(), torch.zeros_like(self._targets)

    @property
    def scale(self) -> Tensor:
        """The most that the search has taken off any of each image's margins."""
        floor = 1e-3 * self._clean_margins.nan_to_num(0, 0, 0).abs().median()
        return (self._clean_margins - self._margins).amax(dim=1).clamp(min=0) + floor

    def _distances(self) -> Tensor:
        """The margin that is left, as a share of what has been taken off. So the size of the logits is no matter."""
        return (self._margins.clamp(min=0) / self.scale[:, None]).nan_to_num(0)

    def first_look(self) -> None:
        for rank in range(self._targets.shape[1]):
            alive = (~self.broken).nonzero()[:, 0]
            self._run(alive, torch.full_like(alive, rank), FIRST_LOOK)

    def attack_nearest(self) -> None:
        """Rounds on the pairs of image and target class that are nearest to falling."""
        size, quiet = max(FEWEST_A_ROUND, round(SHARE_A_ROUND * len(self._images))), 0
        for turn in range(MOST_ROUNDS):
            if self.broken.all() or (turn >= FEWEST_ROUNDS and quiet >= PATIENCE):
                return
            priority = (self._distances() + OFFSET) * PENALTY**self._tries
            pairs = priority.masked_fill(self.broken[:, None], torch.inf).flatten().argsort(stable=True)[:size]
            images, ranks = pairs // self._targets.shape[1], pairs % self._targets.shape[1]
            before, is_new = int(self.broken.sum()), self._tries[images, ranks] == 0
            self._run(images[is_new], ranks[is_new], FIRST_TRY)
            self._run(images[~is_new], ranks[~is_new], LATER_TRIES[turn % len(LATER_TRIES)])
            self._tries[images, ranks] += 1
            quiet = 0 if self.broken.sum() > before else quiet + 1

    def restart(self) -> None:
        """Whether the very nearest pairs fall is a matter of where a descent starts, so they get many starts."""
        distances = self._distances().masked_fill(self.broken[:, None], torch.inf).flatten()
        pairs = distances.argsort(stable=True)[: math.ceil(SHARE_RESTARTED * len(self._images))].repeat(RESTARTS)
        self._run(pairs // self._targets.shape[1], pairs % self._targets.shape[1], LATER_TRIES[-1])

    def _run(self, images: Tensor, ranks: Tensor, plan: Schedule) -> None:
        for part in zip(images.split(self._model.batch_size), ranks.split(self._model.batch_size), strict=True):
            if len(alive := (~self.broken[part[0]]).nonzero()[:, 0]):
                self._descend(part[0][alive], part[1][alive], plan)

    def _descend(self, images: Tensor, ranks: Tensor, plan: Schedule) -> None:
        ball, targets = (
            Ball(THREATS[self._threat.norm], self._images[images], self._threat.eps),
            self._targets[images, ranks],
        )
        weights = margin_weights(self._labels[images], targets, self._classes)
        current = plan.start(
            Descent(self._model, ball, weights, lambda: self._images[examples_of(targets, self._labels)])
        )
        velocity = torch.zeros_like(current)
        for step in range(plan.steps):
            logits, gradient = self._model.gradient(current, weights)
            self._on_step(len(images))
            if self._note(images, current, logits):
                if not len(alive := (~self.broken[images]).nonzero()[:, 0]):
                    return
                images, current, weights, gradient, velocity = (
                    each[alive] for each in (images, current, weights, gradient, velocity)
                )
                ball = replace(ball, centres=ball.centres[alive])
            current = ball.descend(current, plan.accelerate(velocity, gradient), plan.size(step))
        logits = self._model.logits(current)
        self._note(images, current, logits)
        margins = margin(logits, self._labels[images]).nan_to_num(torch.inf)
        best = best_row_of_its_image(images, margins)
        is_nearer = (margins[best] < self._margin_at_points[images]) & ~self.broken[images]
        self.points[images] = torch.where(per_image(is_nearer), current[best], self.points[images])
        self._margin_at_points[images] = torch.where(is_nearer, margins[best], self._margin_at_points[images])

    def _note(self, images: Tensor, points: Tensor, logits: Tensor) -> bool:
        """Returns whether any fell."""
        labels = self._labels[images]
        margins = (logits.gather(1, labels[:, None]) - logits.gather(1, self._targets[images])).nan_to_num(torch.inf)
        self._margins.scatter_reduce_(0, images[:, None].expand_as(margins), margins, "amin")
        if not len(rows := is_misclassified(logits, labels).nonzero()[:, 0]):
            return False
        # An image may be in the batch twice, and a mix of its two points would be neither. So both rows write the last.
        fallen = images[rows]
        last_rows = torch.where(fallen == fallen[:, None], rows, -1).amax(dim=1)
        self.points[fallen] = points[last_rows]
        self.broken.index_fill_(0, fallen, True)
        return True
