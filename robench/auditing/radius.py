"""Each image's smallest adversarial perturbation, its radius.

Each is scored again on the real model. The median radius has a distribution-free 95% interval, and `--json` has the
accuracy at every bound as `curve`. `compare` tests the mean radius, which is the area under that curve. To get the
radii both with the model's own gradient and with all, run `--own-gradients` first, since the other goes on from it. An
interruption loses one pool.

A random model is measured by the mean probabilities of 16 fixed draws. A radius is flagged where a hard choice may lie
nearer than the search can see.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from robench.attacks.search.smallest import SmallestSearch
from robench.attacks.surrogates.tracing import LEAVES_TORCH, TowardsAnotherRoute, TracedModel
from robench.auditing.plan import OWN, find_surrogates, own_gradient
from robench.auditing.traits import has_a_jump
from robench.auditing.under_test import ModelUnderTest, Rows
from robench.core.errors import RobenchError
from robench.core.flags import HARD_CHOICE, UNKNOWN, Radii
from robench.core.threat import ThreatKind
from robench.runtime.seeds import seeded

# A point just past the boundary may be classified correctly in another batch. Its change then grows by these factors.
STRETCHES = (1, 1.001, 1.01, 1.1, 2)
UNKNOWN_FROM = 0.25  # the share of the images without a useful gradient, from which the radii show nothing
DRAWS_AVERAGED = 16  # of a random model
JUMP_IMAGES = 4
RADIUS_PASSES = 900  # typical, for an image and a gradient
FOUND = ("radius", "fell_to", "lost")
"""The columns that a search adds to the clean image's: the radius, the class that is predicted at that distance, and
whether no gradient did better than a straight line to another image."""


class RadiusFinder:
    """Finds one model's radii in one kind of threat, a pool of images at a time."""

    def __init__(self, under_test: ModelUnderTest, kind: ThreatKind, batch_size: int, *, own_gradients: bool) -> None:
        self._under_test = under_test
        self._kind = kind
        self._batch_size = batch_size
        # Some draw of a random model is wrong at any distance, so its radius is that of its mean probabilities.
        self._draws = 1 if under_test.traits.deterministic else DRAWS_AVERAGED
        cost, _ = under_test.classifier.cost, under_test.static_macs  # counted now, or the first pool would pay
        passes_before = cost.passes
        with under_test.classifier.averaging(self._draws):
            self.surrogates = own_gradient(under_test) if own_gradients else find_surrogates(under_test, batch_size)
            self._flags = [] if self.surrogates.adaptation else self._doubts(own_gradients)
        self._passes_to_choose = cost.passes - passes_before

    def _doubts(self, own_gradients: bool) -> list[str]:
        """Return the flags on a gradient that no surrogate has improved on."""
        under_test, classifier = self._under_test, self._under_test.classifier
        if under_test.gradient_flags or not (classifier.users_code and under_test.traits.per_image):
            return under_test.gradient_flags
        if classifier.is_gated and len(self.surrogates.by_name) > 1:  # its jumps are declared, and followed
            return []
        images = under_test.images.load(under_test.images.spread(JUMP_IMAGES))
        traced = TracedModel(classifier, under_test.all_outputs, TowardsAnotherRoute, unsquash=False)
        with seeded(0, images.device):
            with suppress(RobenchError), torch.enable_grad():  # a model need not survive being watched
                traced(images.clone().requires_grad_())
            is_unseen = LEAVES_TORCH in traced.operations or (own_gradients and bool(traced.name))
            logits_of = self.surrogates.search_model(OWN, self._batch_size).logits
            return [HARD_CHOICE] if is_unseen or has_a_jump(logits_of, images) else []

    def search(
        self, indices: Sequence[int], images: Tensor, seed: int, on_own_gradient: Rows | None = None
    ) -> tuple[Tensor, Rows]:
        """Return each image's nearest misclassified version, or the image itself, and its record.

        `on_own_gradient` has their records from a search with the model's own gradient, which is then not repeated.
        """
        cost, targets = self._under_test.classifier.cost, self._under_test.images.targets[indices]
        passes_before, nearest = cost.passes, images.clone()
        with self._under_test.classifier.averaging(self._draws), self._under_test.at_full_speed():
            rows = self._under_test.records_in_batches(images, targets, seed, self._batch_size)
            rows["radius"] = np.where(rows["correct"], np.inf, 0)
            rows["fell_to"] = rows["prediction"].copy()
            rows["lost"] = rows["correct"].copy()
            rows |= {name: on_own_gradient[name].copy() for name in FOUND} if on_own_gradient else {}
            correct = np.flatnonzero(rows["correct"])
            for name in self.surrogates.by_name if len(correct) else ():
                if name == OWN and on_own_gradient:
                    continue
                search = self._search(name, images[correct], targets[correct], seed)
                rows["lost"][correct] &= ~search.found_by_gradient.cpu().numpy()
                is_smaller = search.radius.cpu().numpy() < rows["radius"][correct]
                self._confirm(rows, nearest, images, targets, seed, correct[is_smaller], search.adversarial[is_smaller])
        earlier = on_own_gradient["passes"] if on_own_gradient else 0
        return nearest, rows | {"passes": np.full(len(images), (cost.passes - passes_before) / len(images)) + earlier}

    def _search(self, name: str, images: Tensor, targets: np.ndarray, seed: int) -> SmallestSearch:
        model = self.surrogates.search_model(name, self._batch_size)
        first_look_only = name == OWN and bool(self.surrogates.adaptation)  # which has beaten it already
        with seeded(seed, images.device):
            search = SmallestSearch(model, self._kind, images, self._under_test.on_device(targets))
            search.first_look()
            if not first_look_only:
                search.refine()
        return search

    def _confirm(
        self,
        rows: Rows,
        nearest: Tensor,
        images: Tensor,
        targets: np.ndarray,
        seed: int,
        places: np.ndarray,
        adversarial: Tensor,
    ) -> None:
        """Score the adversarial images anew on the real model, and lower the radii of those that it gets wrong."""
        for stretch in STRETCHES:
            if not len(places):
                return
            points = torch.lerp(images[places], adversarial, stretch).clamp(0, 1)
            scored = self._under_test.records_in_batches(points, targets[places], seed, self._batch_size)
            distances = self._kind.distance(points, images[places]).cpu().numpy()
            better = ~scored["correct"] & (distances < rows["radius"][places])
            rows["radius"][places[better]] = distances[better]
            rows["fell_to"][places[better]] = scored["prediction"][better]
            nearest[places[better]] = points[better]
            places = places[scored["correct"]]
            adversarial = adversarial[scored["correct"]]

    def verdict(self, rows: Rows) -> tuple[Radii, tuple[str, ...]]:
        """Return what the records of all pools show, and the flags on their radii."""
        radii = Radii(
            largest=self._kind.diameter(self._under_test.shape),
            passes=round(rows["passes"].sum() + self._passes_to_choose),
            gradients=list(self.surrogates.by_name),
            repair=self.surrogates.adaptation,
        )
        if rows["lost"].sum() >= max(2, UNKNOWN_FROM * rows["correct"].sum()):
            return radii, (UNKNOWN,)
        return radii, tuple(self._flags)
