"""Each image's smallest adversarial perturbation.

As in the Fast Minimum-Norm attack (Pintor et al., 2021), a descent lowers the margin within a bound, and that bound
follows the decision boundary. Every target class gets a short descent first. The longer ones then go to whichever
class has the nearest boundary so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robench.attacks.attacked_model import SearchModel, is_misclassified, likeliest_targets, margin_weights, per_image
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
from robench.core.threat import ThreatKind

TARGETS = 9  # classes for each image, as in AutoAttack
SCREENED_TARGETS = 32  # the likeliest classes, of which those with the nearest linear boundaries become the targets
PENALTY = 1.06  # multiplies a target's estimated distance for each attempt on it, so that close seconds get a turn
OVERSHOOT = 1e-3  # the bound aims this far past the estimated boundary, or a descent would creep up on it for ever
BISECTIONS = 14  # which leave less than 1e-4 of a radius
WIDEST_FIRST_BOUND = 0.25  # of the distance from black to white
ATTEMPTED_SHARE = 0.97  # of the best radius so far, within which an attempt starts
CLEARLY_SMALLER = 0.95  # than the radius found without a gradient

# By what share of itself the bound may change in one step, early in a descent.
CHANGE_IN_FIRST_LOOK = 5
CHANGE_IN_ATTEMPT = 0.15
CHANGE_IN_POLISH = 0.1


@dataclass(frozen=True)
class Plan:
    """The descents of a search. Their values were tuned on the models of the benchmarks."""

    first_look: Schedule
    """Against every target class."""
    attempts: Sequence[Schedule]
    """In turn, each against the target class that is then the most promising."""
    polish: Schedule
    """From the best point that the attempts found."""


DENSE = Plan(
    first_look=Schedule(steps=6, first_size=0.8, start=at_the_image, momentum=0.3, last_size=0.2),
    attempts=(
        Schedule(steps=30, first_size=0.8, start=towards_the_target, last_size=0.005),
        Schedule(steps=30, first_size=0.8, start=at_the_image, last_size=0.005),
        Schedule(steps=30, first_size=0.8, start=towards_the_target, last_size=0.005),
        Schedule(steps=30, first_size=1.5, start=odi_start, last_size=0.005),
        Schedule(steps=30, first_size=0.6, start=from_further_out, last_size=0.005),
        Schedule(steps=30, first_size=1.5, start=towards_the_target, last_size=0.005),
        Schedule(steps=30, first_size=0.8, start=odi_start, last_size=0.005),
        Schedule(steps=60, first_size=0.8, start=towards_the_target, last_size=0.005),
        Schedule(steps=60, first_size=0.8, start=odi_start, last_size=0.005),
    ),
    polish=Schedule(steps=40, first_size=0.2, start=at_the_image, last_size=0.002),
)

_NOISE = BlendedStart(steps=10, blend=0.7)
_TARGET = BlendedStart(steps=10, blend=0.6, with_target=True)
SPARSE = Plan(
    first_look=Schedule(steps=6, first_size=1, start=at_the_image, momentum=0.3, last_size=0.6),
    attempts=tuple(
        Schedule(steps=20, first_size=0.7, start=start, last_size=0.03)
        for start in (_NOISE, _TARGET, _NOISE, at_the_image, _TARGET, _NOISE, _TARGET, _NOISE, _TARGET, _NOISE)
    ),
    polish=Schedule(steps=40, first_size=0.2, start=at_the_image, last_size=0.002),
)


class SmallestSearch:
    """A search over images that are classified correctly: `first_look`, and then `refine`.

    Attributes:
        adversarial: Each image's nearest misclassified version so far, or the image itself.
        radius: The distance to that version. It is infinite where there is none.
    """

    def __init__(
        self,
        model: SearchModel,
        kind: ThreatKind,
        images: Tensor,
        labels: Tensor,
    ) -> None:
        self._model = model
        self._kind = kind
        self._images = images
        self._labels = labels
        self._plan = SPARSE if kind.is_sparse else DENSE
        self._diameter = kind.diameter(images.shape[1:])
        self._all = torch.arange(len(images), device=images.device)
        self._clean_logits = model.logits(images)

        self.adversarial = images.clone()
        self.radius = images.new_full((len(images),), torch.inf)
        self._radius_without_gradient = self.radius.clone()

    @property
    def found_by_gradient(self) -> Tensor:
        """For which images a gradient did clearly better than a straight line to another image."""
        return self.radius < CLEARLY_SMALLER * self._radius_without_gradient

    def first_look(self, targets: int = TARGETS, schedule: Schedule | None = None) -> None:
        """Run a short descent against each of the classes whose boundaries seem nearest from the image itself."""
        screened = likeliest_targets(
            self._clean_logits, self._labels, SCREENED_TARGETS if targets == TARGETS else targets
        )
        linear = torch.stack([self._linear_distances(classes) for classes in screened.T], dim=1)
        linear, order = linear.sort(dim=1, stable=True)
        # These two have a row for each image, and a column for each of its targets.
        self._targets = screened.gather(1, order[:, :targets])
        self._estimates = torch.full_like(linear[:, :targets], torch.inf)

        for column in range(self._targets.shape[1]):
            eps = torch.minimum(linear[:, column], self.radius).clamp(max=WIDEST_FIRST_BOUND * self._diameter)
            columns = torch.full_like(self._all, column)
            self._attack(columns, eps, schedule or self._plan.first_look, CHANGE_IN_FIRST_LOOK, full_first_step=True)

    def overshoot(self) -> None:
        """Follow the gradient at each unbroken image far out. A descent can stall on a step short of the boundary."""
        unbroken = self._all[self.radius.isinf()]
        ends = self._images.clone()
        for rows in self._batches(unbroken):
            ball = Ball(self._kind, self._images[rows], WIDEST_FIRST_BOUND * self._diameter)
            _, gradient = self._model.gradient(ball.centres, self._weights(rows, self._targets[rows, 0]))
            ends[rows] = ball.descend(ball.centres, gradient, 1)
        self._bisect(unbroken, ends)

    def refine(self) -> None:
        """Run the longer descents, each of which tries to beat the best radius so far."""
        self._head_for_other_images()
        attempts = torch.zeros_like(self._targets)
        for schedule in self._plan.attempts:
            columns = (self._estimates.clamp(max=self._diameter) * PENALTY**attempts).argmin(dim=1)
            eps = ATTEMPTED_SHARE * self.radius.clamp(max=self._diameter)
            self._attack(columns, eps, schedule, CHANGE_IN_ATTEMPT)
            attempts[self._all, columns] += 1

        nearest = self._estimates.argmin(dim=1)
        eps = self.radius.clamp(max=self._diameter)
        self._attack(nearest, eps, self._plan.polish, CHANGE_IN_POLISH, starts=self.adversarial)
        self._bisect(self._all[self.radius.isfinite()], self.adversarial.clone())

    def _batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self._model.batch_size) if len(rows) else ()

    def _weights(self, rows: Tensor, targets: Tensor) -> Tensor:
        return margin_weights(self._labels[rows], targets, self._clean_logits.shape[1])

    def _linear_distances(self, targets: Tensor) -> Tensor:
        """Return how far each image is from the boundary with its target, if the model is linear."""
        distances = []
        for rows in self._batches(self._all):
            images = self._images[rows]
            weights = self._weights(rows, targets[rows])
            logits, gradient = self._model.gradient(images, weights)
            can_move = torch.where(gradient > 0, images > 0, images < 1)
            downhill = -gradient * can_move
            fall_per_unit = (downhill * self._kind.steepest(downhill, images)).flatten(1).sum(dim=1)
            distances.append(_margins(logits, weights) / fall_per_unit)
        return torch.cat(distances).nan_to_num(torch.inf, torch.inf).clamp(min=1e-6)

    def _attack(
        self,
        columns: Tensor,
        eps: Tensor,
        schedule: Schedule,
        most_change: float,
        *,
        starts: Tensor | None = None,
        full_first_step: bool = False,
    ) -> None:
        """Run one descent for each image, against the target in its column and at first within its `eps`."""
        for rows in self._batches(self._all):
            targets = self._targets[rows, columns[rows]]
            ball = Ball(self._kind, self._images[rows], per_image(self._usable(eps[rows])))
            descent = Descent(self._model, ball, self._weights(rows, targets), partial(self._examples, targets))
            points = schedule.start(descent) if starts is None else starts[rows]
            estimates = self._descend(rows, descent, points, schedule, most_change, full_first_step)
            self._estimates[rows, columns[rows]] = torch.minimum(self._estimates[rows, columns[rows]], estimates)

    def _descend(
        self,
        rows: Tensor,
        descent: Descent,
        points: Tensor,
        schedule: Schedule,
        most_change: float,
        full_first_step: bool,
    ) -> Tensor:
        """Return the smallest estimate of each row's distance from the boundary."""
        ball = descent.ball
        eps = torch.as_tensor(ball.eps).flatten()
        clean_margins = _margins(self._clean_logits[rows], descent.weights)
        estimates = torch.full_like(eps, torch.inf)
        velocity = torch.zeros_like(points)
        for step in range(schedule.steps):
            logits, gradient = self._model.gradient(points, descent.weights)
            self._record(rows, points, logits)
            if step > 0:
                distances = self._kind.distance(points, ball.centres)
                boundary = _secant(distances, clean_margins, _margins(logits, descent.weights))
                # A secant that reaches far inside the bound is not to be trusted.
                estimates = torch.minimum(estimates, torch.maximum(boundary, 0.9 * eps))
                change = 1 + most_change * (1 - 0.9 * step / schedule.steps) ** 2
                next_eps = self._next_bound(rows, eps, boundary, change)
                if not self._kind.is_discrete:
                    points = torch.lerp(ball.centres, points, per_image(next_eps / eps))
                eps = next_eps
                ball = replace(ball, eps=per_image(eps))
            size = 1 if step == 0 and full_first_step else schedule.size(step)
            points = ball.descend(points, schedule.accelerate(velocity, gradient), size)
        self._record(rows, points, self._model.logits(points))
        return estimates

    def _next_bound(self, rows: Tensor, eps: Tensor, boundary: Tensor, change: float) -> Tensor:
        """Move each bound towards the boundary by a factor of at most `change`, and keep it below the best radius."""
        wanted = eps * (boundary * (1 + OVERSHOOT) / eps).clamp(1 / change, change)
        if self._kind.is_discrete:
            wanted = wanted.ceil()
        below_the_best = torch.minimum(wanted, self.radius[rows] * (1 - OVERSHOOT))
        return self._usable(below_the_best.clamp(1e-8, self._diameter))

    def _usable(self, eps: Tensor) -> Tensor:
        return eps.floor().clamp(min=1) if self._kind.is_discrete else eps

    def _examples(self, classes: Tensor) -> Tensor:
        return self._images[examples_of(classes, self._labels)]

    def _record(self, rows: Tensor, points: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that beat their image's radius. Return which points are misclassified."""
        misclassified = is_misclassified(logits, self._labels[rows])
        distances = self._kind.distance(points, self._images[rows])
        better = misclassified & (distances < self.radius[rows])
        if points.is_cpu:  # which gains by copying less, where a GPU would lose by waiting for the count
            self.radius[rows[better]] = distances[better]
            self.adversarial[rows[better]] = points[better]
        else:
            self.radius[rows] = torch.where(better, distances, self.radius[rows])
            self.adversarial[rows] = torch.where(per_image(better), points, self.adversarial[rows])
        return misclassified

    def _head_for_other_images(self) -> None:
        """Where no gradient has led over the boundary, find it on the way to another image."""
        unbroken = self.radius.isinf()
        examples = self._examples(self._targets[:, 0])
        for ends in (examples, 1 - self._images, torch.rand_like(examples).round()):
            self._bisect(self._all[self.radius.isinf()], ends)
        self._radius_without_gradient[unbroken] = self.radius[unbroken]

    def _bisect(self, images: Tensor, ends: Tensor) -> None:
        """Find the smallest bound within which the projection of each image's end is misclassified."""
        for rows in self._batches(images):
            centres = self._images[rows]
            high = self._kind.distance(ends[rows], centres)
            low = torch.zeros_like(high)
            middle = high  # the end itself comes first
            for _ in range(BISECTIONS + 1):
                points = self._kind.project(ends[rows], centres, per_image(middle))
                misclassified = self._record(rows, points, self._model.logits(points))
                low = torch.where(misclassified, low, middle)
                high = torch.where(misclassified, middle, high)
                middle = (low + high) / 2


def _margins(logits: Tensor, weights: Tensor) -> Tensor:
    return (logits * weights).nan_to_num(0).sum(dim=1)


def _secant(distances: Tensor, clean_margins: Tensor, margins: Tensor) -> Tensor:
    """Return where the margin reaches 0, if it goes on falling as it has from the image.

    The gradient would not do for this, since a surrogate's may have any scale.
    """
    fall = (clean_margins - margins).clamp(min=1e-30)
    boundary = (distances * clean_margins / fall).nan_to_num(torch.inf)
    return torch.where(fall > 1e-30, boundary, torch.inf)
