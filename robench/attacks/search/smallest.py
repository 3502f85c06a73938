"""Each image's smallest breaking perturbation, by a descent whose bound follows the boundary (Pintor et al., 2021)."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from robench.attacks.search.model import SearchModel, is_misclassified, likeliest_targets, margin_weights, per_image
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
from robench.core.threat import ThreatKind

RIVALS, RIVALS_SCREENED = 9, 32
FIRST_LOOK = Schedule(6, 0.8, at_the_image, momentum=0.3, last_size=0.2)
# Each image's tries, in turn, against whichever rival is then the most promising.
TRIES = (
    Schedule(30, 0.8, towards_the_target, last_size=0.005),
    Schedule(30, 0.8, at_the_image, last_size=0.005),
    Schedule(30, 0.8, towards_the_target, last_size=0.005),
    Schedule(30, 1.5, odi_start, last_size=0.005),
    Schedule(30, 0.6, from_further_out, last_size=0.005),
    Schedule(30, 1.5, towards_the_target, last_size=0.005),
    Schedule(30, 0.8, odi_start, last_size=0.005),
    Schedule(60, 0.8, towards_the_target, last_size=0.005),
    Schedule(60, 0.8, odi_start, last_size=0.005),
)
POLISH = Schedule(40, 0.2, at_the_image, last_size=0.002)
PENALTY = 1.06
OVERSHOOT = 1e-3
BISECTIONS = 14


def planned_steps(classes: int, pressed: bool) -> int:
    """For each image: those of the first look and, if `pressed`, those after it."""
    return min(RIVALS, classes - 1) * FIRST_LOOK.steps + pressed * sum(plan.steps for plan in (*TRIES, POLISH))


class SmallestSearch:
    """Over images that are classified correctly. `radius` is infinite where nothing has broken an image."""

    def __init__(
        self,
        target: SearchModel,
        norm: ThreatKind,
        images: Tensor,
        labels: Tensor,
        on_step: Callable[[int], object] = lambda image_count: None,
    ) -> None:
        self._on_step = on_step
        self._target, self._norm, self._images, self._labels = target, norm, images, labels
        self._all = torch.arange(len(images), device=images.device)
        self._largest = norm.diameter(images.shape[1:])
        self.adversarial, self.radius = images.clone(), torch.full_like(images[:, 0, 0, 0], torch.inf)
        self._logits = target.logits(images)
        self._without_gradients = self.radius.clone()

    @property
    def by_gradient(self) -> Tensor:
        """Where a gradient did clearly better than heading for another image."""
        return self.radius < 0.95 * self._without_gradients

    def first_look(self, rivals: int = RIVALS, plan: Schedule = FIRST_LOOK) -> None:
        """At the rivals whose boundaries seem nearest from the image itself."""
        screened = likeliest_targets(self._logits, self._labels, RIVALS_SCREENED if rivals == RIVALS else rivals)
        guesses = torch.stack(
            [torch.cat([self._guess(part, column[part]) for part in self._batches()]) for column in screened.T], 1
        )
        guesses, order = guesses.sort(dim=1, stable=True)
        # By image and rival.
        self._rivals, self._hope = (
            screened.gather(1, order[:, :rivals]),
            torch.full_like(guesses[:, :rivals], torch.inf),
        )
        for rank in range(self._rivals.shape[1]):
            eps = torch.minimum(guesses[:, rank], self.radius).clamp(max=self._largest / 4)
            self._run(torch.full_like(self._all, rank), eps, plan, most_change=5)

    def overshoot(self) -> None:
        """Follow the gradient at each unbroken image far out. A descent can stall on a step short of the boundary."""
        unbroken, ends = self._all[self.radius.isinf()], self._images.clone()
        for part in unbroken.split(self._target.batch_size) if len(unbroken) else ():
            ball = Ball(self._norm, self._images[part], self._largest / 4)
            gradient = self._target.gradient(ball.centres, self._weights(part, self._rivals[part, 0]))[1]
            ends[part] = ball.descend(ball.centres, gradient, 1)
        self._bisect(unbroken, ends)

    def press(self) -> None:
        unbroken = self.radius.isinf()
        self._cross_to_other_classes()
        self._without_gradients[unbroken] = self.radius[unbroken]
        tries = torch.zeros_like(self._rivals)
        for plan in TRIES:
            ranks = (self._hope.clamp(max=self._largest) * PENALTY**tries).argmin(dim=1)
            self._run(ranks, 0.97 * self.radius.clamp(max=self._largest), plan, most_change=0.15)
            tries[self._all, ranks] += 1
        self._run(self._hope.argmin(dim=1), self.radius.clamp(max=self._largest), POLISH, 0.1, self.adversarial)
        self._bisect(self._all[self.radius.isfinite()], self.adversarial.clone())

    def _batches(self) -> tuple[Tensor, ...]:
        return self._all.split(self._target.batch_size)

    def _weights(self, images: Tensor, rivals: Tensor) -> Tensor:
        return margin_weights(self._labels[images], rivals, self._logits.shape[1])

    def _guess(self, images: Tensor, rivals: Tensor) -> Tensor:
        """How far the boundary is if the model is linear. Pixels at 0 or 1 cannot help."""
        clean, weights = self._images[images], self._weights(images, rivals)
        logits, gradient = self._target.gradient(clean, weights)
        usable = gradient * torch.where(gradient > 0, clean > 0, clean < 1)
        fall = (usable * self._norm.steepest(usable, clean)).flatten(1).sum(dim=1)
        return (_lead(logits, weights) / fall).nan_to_num(torch.inf, torch.inf).clamp(min=1e-6)

    def _run(
        self, ranks: Tensor, eps: Tensor, plan: Schedule, most_change: float, points: Tensor | None = None
    ) -> None:
        for part in self._batches():
            self._descend(part, ranks[part], eps[part], plan, most_change, None if points is None else points[part])

    def _descend(
        self, images: Tensor, ranks: Tensor, eps: Tensor, plan: Schedule, most_change: float, current: Tensor | None
    ) -> None:
        ball, rivals = Ball(self._norm, self._images[images], per_image(eps)), self._rivals[images, ranks]
        weights = self._weights(images, rivals)
        if current is None:
            current = plan.start(
                Descent(self._target, ball, weights, lambda: self._images[examples_of(rivals, self._labels)])
            )
        velocity, hope = torch.zeros_like(current), self._hope[images, ranks]
        first_lead = _lead(self._logits[images], weights)
        for step in range(plan.steps):
            logits, gradient = self._target.gradient(current, weights)
            self._on_step(len(images))
            self._note(images, current, logits)
            if step:
                # By the secant from the image, because a repaired gradient may have any scale.
                taken = (first_lead - _lead(logits, weights)).clamp(min=1e-30)
                boundary = (self._norm.distance(current, ball.centres) * first_lead / taken).nan_to_num(torch.inf)
                boundary = torch.where(taken > 1e-30, boundary, torch.inf)
                hope = torch.minimum(hope, torch.maximum(boundary, 0.9 * eps))
                change = 1 + most_change * (1 - 0.9 * step / plan.steps) ** 2
                growth = (boundary * (1 + OVERSHOOT) / eps).clamp(1 / change, change)
                # Beyond the best radius there is nothing to gain.
                grown = torch.minimum(eps * growth, self.radius[images] * (1 - OVERSHOOT)).clamp(1e-8, self._largest)
                current = torch.lerp(ball.centres, current, per_image(grown / eps))
                eps, ball = grown, replace(ball, eps=per_image(grown))
            current = ball.descend(
                current, plan.accelerate(velocity, gradient), plan.size(step) if step or most_change < 1 else 1
            )
        self._note(images, current, self._target.logits(current))
        self._hope[images, ranks] = hope

    def _note(self, images: Tensor, points: Tensor, logits: Tensor) -> Tensor:
        """Which of them fell."""
        fell, length = (
            is_misclassified(logits, self._labels[images]),
            self._norm.distance(points, self._images[images]),
        )
        better = fell & (length < self.radius[images])
        if points.is_cpu:  # which gains by copying less, where a GPU would lose by waiting for the count
            self.radius[images[better]], self.adversarial[images[better]] = length[better], points[better]
        else:
            self.radius[images] = torch.where(better, length, self.radius[images])
            self.adversarial[images] = torch.where(per_image(better), points, self.adversarial[images])
        return fell

    def _cross_to_other_classes(self) -> None:
        """Where no gradient has led over the boundary, the way to another image does."""
        others = self._images[examples_of(self._rivals[:, 0], self._labels)]
        for ends in (others, 1 - self._images, torch.rand_like(others).round()):
            self._bisect(self._all[self.radius.isinf()], ends)

    def _bisect(self, images: Tensor, ends: Tensor) -> None:
        for part in images.split(self._target.batch_size) if len(images) else ():
            ball, end = Ball(self._norm, self._images[part], 0.0), ends[part]
            high = self._norm.distance(end, ball.centres)
            low, middle = torch.zeros_like(high), high
            for _ in range(BISECTIONS + 1):
                points = replace(ball, eps=per_image(middle)).project(end)
                fell = self._note(part, points, self._target.logits(points))
                low, high = torch.where(fell, low, middle), torch.where(fell, middle, high)
                middle = (low + high) / 2


def _lead(logits: Tensor, weights: Tensor) -> Tensor:
    return (logits * weights).nan_to_num(0).sum(dim=1)
