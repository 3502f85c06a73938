"""Misclassifying as many images as possible within one bound.

It is PGD on the margin between the true class and one target class. After a short look at every likely target, its
steps go to the pairs of an image and a target whose margins are the smallest (after Gao et al., 2022, and Liu et al.,
2022). Targets and restarts are rows of one batch, since a GPU takes as long for a small batch as for a single image.

The short look is one to three steps against each of an image's 19 likeliest classes. Rounds of longer descents follow,
from several kinds of start, until they stop breaking images. The nearest 3% then get further restarts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.attacked_model import (
    SearchModel,
    best_row_of_its_image,
    is_misclassified,
    likeliest_targets,
    margin,
    margin_weights,
    per_image,
    relative_margins,
)
from robench.attacks.search.starts import (
    Ball,
    BlendedStart,
    Descent,
    Schedule,
    at_the_image,
    examples_of,
    from_further_out,
    odi_start,
    towards_the_target,
)
from robench.core.threat import Threat

# The values in this file were tuned on the defended models of benchmarks/against_autoattack.py.
TARGETS = 19  # of the likeliest classes, for each image
PAIRS_LOOKED_AT = 1.0  # for each image: the pairs that get a short descent after the one step that all get
PAIRS_A_ROUND = 0.25  # for each image
FEWEST_A_ROUND = 12
FEWEST_ROUNDS = 3
MOST_ROUNDS = 24
PENALTY = 1.4  # multiplies a pair's relative margin for each attempt on it, so that others get a turn
IMAGE_PENALTY = 1.3  # likewise in later rounds for each attempt on its image, so that they reach further images
OFFSET = 0.03  # is first added to that margin, or a pair at nearly 0 would get every attempt
MOST_COPIES = 4  # of one pair in a round
KEPT_AT_HALF_TIME = 0.5  # the share of a round's rows, by their margins, that take the second half of its steps
PAIRS_RESTARTED = 0.03  # for each image
# A pair is within reach if its relative margin is under a multiple of the most that any attempt has taken off one.
REACH = 2
LEAST_REACH = 0.5  # or twice that in a large pool
# A large pool is measured more finely, and so gets further rounds and restarts.
SMALL_POOL = 150  # images
IMAGES_A_ROUND = 60  # beyond that, for each further fruitless round that it may have
CLOSE_CALL = 0.02  # the relative margin under which its pairs get the further restarts


@dataclass(frozen=True)
class Plan:
    """The descents of a search."""

    one_step: Schedule
    """Against every target class."""
    short: Schedule
    attempts: Sequence[Schedule]
    """A pair gets these in turn. They run side by side, so they share their steps, momentum and last size."""
    extra_patience: int = 0
    """Further fruitless rounds, for threats in which one attempt tells little about the next."""


DENSE = Plan(
    one_step=Schedule(steps=0, first_size=1, start=towards_the_target),
    short=Schedule(steps=3, first_size=0.8, start=towards_the_target, momentum=0.3, last_size=0.3),
    attempts=(
        Schedule(steps=26, first_size=0.8, start=at_the_image),
        Schedule(steps=26, first_size=1.5, start=towards_the_target),
        Schedule(steps=26, first_size=0.8, start=odi_start),
        Schedule(steps=26, first_size=0.6, start=from_further_out),
        Schedule(steps=26, first_size=2.0, start=odi_start),
        Schedule(steps=26, first_size=0.8, start=towards_the_target),
    ),
)

_NOISE = BlendedStart(steps=10, blend=0.7)
_TARGET = BlendedStart(steps=10, blend=0.6, with_target=True)
SPARSE = Plan(
    one_step=Schedule(steps=0, first_size=1, start=towards_the_target),
    short=Schedule(steps=4, first_size=1, start=towards_the_target, momentum=0.3, last_size=0.5),
    attempts=tuple(
        Schedule(steps=20, first_size=0.7, start=start, last_size=0.03)
        for start in (_NOISE, _TARGET, at_the_image, _NOISE, _TARGET, odi_start)
    ),
    extra_patience=2,
)


class BoundedSearch:
    """A search over images that are classified correctly: `first_look`, `attack_nearest`, and perhaps `restart`.

    Attributes:
        broken: For which images it has found a misclassified version.
        points: That version of each image, or else the one with the smallest margin.
    """

    def __init__(
        self,
        model: SearchModel,
        threat: Threat,
        images: Tensor,
        labels: Tensor,
    ) -> None:
        self._model = model
        self._threat = threat
        self._images = images
        self._labels = labels
        self._plan = SPARSE if threat.kind.is_sparse else DENSE
        self._spares_the_hopeless = not threat.kind.is_sparse  # where one attempt tells little about the next
        self._extra_effort = max(0, len(images) - SMALL_POOL) // IMAGES_A_ROUND
        self._most_gained: float | None = None
        self.points = images.clone()
        self.broken = torch.zeros(len(images), dtype=torch.bool, device=images.device)

        logits = model.logits(images)
        self._classes = logits.shape[1]
        self._margin_at_points = margin(logits, labels)
        # These four have a row for each image and a column for each of its targets. A pair is a place in them.
        self._targets = likeliest_targets(logits, labels, TARGETS)
        self._clean_margins = logits.gather(1, labels[:, None]) - logits.gather(1, self._targets)
        self._smallest_margins = self._clean_margins.clone()
        self._attempts = torch.zeros_like(self._targets)

    def first_look(self) -> None:
        """Take a few steps against the likeliest target, one against each other, and more where those did best."""
        pairs = torch.arange(self._targets.numel(), device=self._images.device).view_as(self._targets)
        others = pairs[:, 1:].flatten()
        self._attack(pairs[:, 0], [self._plan.short])
        self._attack(others, [self._plan.one_step])
        order = self._relative_margins().flatten()[others].argsort(stable=True)
        self._attack(others[order[: math.ceil(PAIRS_LOOKED_AT * len(self._images))]], [self._plan.short])

    def attack_nearest(self, patience: int) -> None:
        """Run rounds on the pairs with the smallest margins, until `patience` rounds in a row misclassify nothing."""
        size = max(FEWEST_A_ROUND, round(PAIRS_A_ROUND * len(self._images)))
        patience += self._plan.extra_patience + self._extra_effort
        fruitless_rounds = 0
        for finished_rounds in range(MOST_ROUNDS):
            if self.broken.all() or (finished_rounds >= FEWEST_ROUNDS and fruitless_rounds >= patience):
                return
            broken_before, before = int(self.broken.sum()), self._relative_margins().flatten()
            pairs, attempts = self._next_attempts(size, IMAGE_PENALTY if finished_rounds > FEWEST_ROUNDS else 1)
            self._attack(pairs, self._plan.attempts, attempts % len(self._plan.attempts), drops_rows=True)
            self._attempts.view(-1).index_add_(0, pairs, torch.ones_like(pairs))
            fruitless_rounds = 0 if self.broken.sum() > broken_before else fruitless_rounds + 1
            if len(pairs) and self._spares_the_hopeless:
                gains = before[pairs] - self._relative_margins().flatten()[pairs].nan_to_num(posinf=0)
                self._most_gained = max(self._most_gained or 0, float(gains.nan_to_num(posinf=0).max()))

    def restart(self, restarts: int) -> None:
        """Give the few pairs with the smallest margins many random starts, which is what decides the closest cases."""
        count = math.ceil(PAIRS_RESTARTED * len(self._images))
        random = [each for each in self._plan.attempts if each.start not in (at_the_image, from_further_out)]
        schedules = [replace(each, steps=2 * each.steps) for each in random]
        for reach, times in ((self._reach() / REACH, restarts), (CLOSE_CALL, 4 * self._extra_effort)):
            margins, pairs = self._relative_margins().flatten().sort(stable=True)
            pairs = pairs[:count][margins[:count] < reach]
            choices = torch.arange(times, device=pairs.device).repeat_interleave(len(pairs)) % len(random)
            self._attack(pairs.repeat(times), schedules, choices, drops_rows=True)

    def _reach(self) -> float:
        least = LEAST_REACH * (2 if self._extra_effort else 1)
        return math.inf if self._most_gained is None else max(least, REACH * self._most_gained)

    def _relative_margins(self) -> Tensor:
        margins = relative_margins(self._clean_margins, self._smallest_margins)
        return margins.masked_fill(self.broken[:, None], torch.inf)

    def _next_attempts(self, count: int, image_penalty: float) -> tuple[Tensor, Tensor]:
        """Return the most promising pairs, some of them more than once, and which attempt on its pair each one is."""
        attempts = self._attempts.view(-1, 1) + torch.arange(MOST_COPIES, device=self._images.device)
        of_pairs = (self._relative_margins() + OFFSET) * image_penalty ** self._attempts.sum(dim=1, keepdim=True)
        priorities, chosen = (of_pairs.view(-1, 1) * PENALTY**attempts).flatten().sort(stable=True)
        chosen = chosen[:count][priorities[:count] - OFFSET <= self._reach()]
        return chosen // MOST_COPIES, attempts.flatten()[chosen]

    def _attack(
        self, pairs: Tensor, schedules: Sequence[Schedule], choices: Tensor | None = None, *, drops_rows: bool = False
    ) -> None:
        """Run a descent for each pair whose image is not broken, with the one of `schedules` that `choices` names."""
        owners, columns = pairs // self._targets.shape[1], pairs % self._targets.shape[1]
        choices = torch.zeros_like(pairs) if choices is None else choices
        waiting = torch.arange(len(pairs), device=pairs.device)
        while len(waiting := waiting[~self.broken[owners[waiting]]]):
            rows, waiting = waiting[: self._model.batch_size], waiting[self._model.batch_size :]
            self._descend(self._start(owners[rows], columns[rows], schedules, choices[rows]), schedules[0], drops_rows)

    def _start(self, owners: Tensor, columns: Tensor, schedules: Sequence[Schedule], choices: Tensor) -> "_Rows":
        targets = self._targets[owners, columns]
        weights = margin_weights(self._labels[owners], targets, self._classes)
        points = self._images[owners]
        for start in dict.fromkeys(schedule.start for schedule in schedules):
            has_it = choices.new_tensor([schedule.start == start for schedule in schedules], dtype=torch.bool)
            if len(rows := has_it[choices].nonzero()[:, 0]):
                points[rows] = start(self._descent(owners[rows], targets[rows], weights[rows]))
        first_sizes = points.new_tensor([schedule.first_size for schedule in schedules])[choices]
        return _Rows(owners, weights, per_image(first_sizes), points, torch.zeros_like(points))

    def _descent(self, owners: Tensor, targets: Tensor, weights: Tensor) -> Descent:
        return Descent(
            self._model, self._ball(owners), weights, lambda: self._images[examples_of(targets, self._labels)]
        )

    def _ball(self, owners: Tensor) -> Ball:
        return Ball(self._threat.kind, self._images[owners], self._threat.eps)

    def _descend(self, rows: "_Rows", schedule: Schedule, drops_rows: bool) -> None:
        ball = self._ball(rows.owners)
        for step in range(schedule.steps):
            logits, gradient = self._model.gradient(rows.points, rows.weights)
            has_broken_any = self._record(rows, logits)
            velocity = schedule.accelerate(rows.velocity, gradient)
            moved = ball.descend(rows.points, velocity, schedule.size(step, rows.first_sizes))
            rows = replace(rows, points=moved)

            is_half_time = drops_rows and step == schedule.steps // 2
            if has_broken_any or is_half_time:
                rows = rows.take(~self.broken[rows.owners] & (self._leading(rows, logits) if is_half_time else True))
                if not len(rows.owners):
                    return
                ball = self._ball(rows.owners)
        logits = self._model.logits(rows.points)
        self._record(rows, logits)
        self._keep_nearer_points(rows, logits)

    def _leading(self, rows: "_Rows", logits: Tensor) -> Tensor:
        """Return a mask of the rows whose margins are now the smallest, for their images' scales."""
        taken_off = (self._clean_margins - self._smallest_margins).amax(dim=1)[rows.owners]
        margins = ((logits * rows.weights).sum(dim=1) / taken_off).nan_to_num(0)
        return margins.argsort(stable=True).argsort() < math.ceil(KEPT_AT_HALF_TIME * len(margins))

    def _record(self, rows: "_Rows", logits: Tensor) -> bool:
        """Note the margins, and keep the misclassified points. Return whether there are any."""
        labels = self._labels[rows.owners]
        margins = logits.gather(1, labels[:, None]) - logits.gather(1, self._targets[rows.owners])
        places = rows.owners[:, None].expand_as(margins)
        self._smallest_margins.scatter_reduce_(0, places, margins.nan_to_num(torch.inf), "amin")

        wrong = is_misclassified(logits, labels).nonzero()[:, 0]
        if not len(wrong):
            return False
        owners = rows.owners[wrong]
        self.points[owners] = rows.points[wrong[best_row_of_its_image(owners, margins[wrong].amin(dim=1))]]
        self.broken.index_fill_(0, owners, True)
        return True

    def _keep_nearer_points(self, rows: "_Rows", logits: Tensor) -> None:
        owners = rows.owners
        margins = margin(logits, self._labels[owners]).nan_to_num(torch.inf)
        best = best_row_of_its_image(owners, margins)
        is_nearer = (margins[best] < self._margin_at_points[owners]) & ~self.broken[owners]
        self.points[owners] = torch.where(per_image(is_nearer), rows.points[best], self.points[owners])
        self._margin_at_points[owners] = torch.where(is_nearer, margins[best], self._margin_at_points[owners])


@dataclass(frozen=True)
class _Rows:
    """The descents that share a batch."""

    owners: Tensor
    """The index of each one's image."""
    weights: Tensor
    """By which the logits sum to the margin."""
    first_sizes: Tensor
    points: Tensor
    velocity: Tensor

    def take(self, mask: Tensor) -> "_Rows":
        kept = mask.nonzero()[:, 0]
        return _Rows(**{name: values[kept] for name, values in vars(self).items()})
