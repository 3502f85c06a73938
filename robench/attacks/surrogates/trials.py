"""Finding out which surrogates work on a model: those that lead a short search to smaller perturbations."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel, SearchModel, likeliest_targets, margin_weights
from robench.attacks.search.smallest import SmallestSearch
from robench.attacks.search.starts import Schedule, at_the_image
from robench.attacks.surrogates.smoothing import Smoothing
from robench.attacks.surrogates.surrogate import InnerNetworks, NoiseAveraged, Surrogate, inner_networks
from robench.attacks.surrogates.tracing import (
    DECIDING,
    FiniteDifferences,
    IdentityBeforeFirstLayer,
    TowardsAnotherRoute,
    TracedModel,
    Tracing,
)
from robench.core.errors import RobenchError, first_line, is_device_fault, is_out_of_memory
from robench.core.threat import THREATS
from robench.runtime.classifier import Classifier
from robench.runtime.seeds import seeded
from robench.threats.dense import to_unit_length

log = logging.getLogger(__name__)

SEARCH = Schedule(steps=16, first_size=0.8, start=at_the_image, momentum=0.5, last_size=0.1)
CLEARLY_SMALLER = 0.95  # than the typical radius on the model's own gradient
SAME_DIRECTION = 0.99  # the cosine from which two gradients count as one
PLAINNESS = 1.02  # a later and more elaborate surrogate must be this much better to rank above an earlier one
NARROWER_STEPS = (0.3, 0.1)  # the widths of smooth derivatives, beside 1
NOISE_WIDTHS = (0.3, 1.0)  # as multiples of the smallest typical radius so far
WIDEST = 0.25  # of a pixel's range, for noise and for finite differences
SCREENED = 6  # images on which a surrogate's gradient is compared with the earlier ones
SEED = 0


@dataclass(frozen=True)
class Outcome:
    """A surrogate that led to smaller perturbations than the model's own gradient did."""

    surrogate: Surrogate
    is_clearly_better: bool


class Trials:
    """Tries surrogates on a few images, against the model's own predictions, so that every image counts.

    A surrogate whose gradient points as an earlier one's does is not searched with. So a sound model pays one pass for
    each, and no more.
    """

    def __init__(
        self, classifier: Classifier, outputs: int, images: Tensor, agreed: Callable[[Any], Any] = lambda value: value
    ) -> None:
        """`outputs` counts all that the network has. `agreed` returns the first rank's value, as a GPU's sums vary."""
        self._agreed = agreed
        self._classifier = classifier
        self._outputs = outputs
        self._images = images
        self._screened = images[:: max(1, len(images) // SCREENED)][:SCREENED]
        with seeded(SEED, images.device):
            logits = self._searched(classifier).logits(self._screened)
        labels = logits.argmax(dim=1)
        self._weights = margin_weights(labels, likeliest_targets(logits, labels, 1)[:, 0], logits.shape[1])
        self._gradients = [self._gradient(classifier)]
        self._failed: set[str] = set()
        self._radii: dict[Surrogate, float] = {}

    def run(self, *, is_suspect: bool = False, is_random: bool = False) -> list[Outcome]:
        """Return the surrogates that did better than the model's own gradient, the best first.

        `is_suspect` says that the gradient is known to miss part of the model.
        """
        traced = partial(TracedModel, self._classifier, self._outputs)
        unsquashed = traced(Tracing, unsquash=True)
        self._try(unsquashed, "its logits before they are squashed", has_other_scores=True)
        for unsquash in (True, False) if unsquashed.name else (False,):
            for width in (1, *NARROWER_STEPS):
                smoothed = traced(partial(Smoothing, width=width), unsquash=unsquash)
                self._try(smoothed, "smooth derivatives")
                if not smoothed.name:
                    break
            self._try(
                traced(IdentityBeforeFirstLayer, unsquash=unsquash), "the identity for all before its first layer"
            )
        if unsquashed.operations & DECIDING:
            self._try(traced(TowardsAnotherRoute, unsquash=False), "the scores behind a hard choice")
        self._try_inner_networks()
        if self._radii or is_suspect:
            self._try_wider_views(unsquash=bool(unsquashed.name), is_random=is_random)

        outcomes = []
        for surrogate in self._ranked():
            share = self._radii[surrogate] / self._own_radius
            # Squashed scores are a poorer measure of what is left to do, even where they lead as well.
            is_clearly_better = share < (1 / CLEARLY_SMALLER if surrogate is unsquashed else CLEARLY_SMALLER)
            if is_clearly_better or share < 1:
                outcomes.append(Outcome(surrogate, is_clearly_better))
        return outcomes

    def _try_inner_networks(self) -> None:
        networks = inner_networks(self._classifier, self._outputs, self._screened)
        for network in networks:
            self._try(InnerNetworks(self._classifier, [network]), f"its part {network.name}")
        members = [
            network
            for network in networks
            if not any(other is not network and other.module in network.module.modules() for other in networks)
        ]
        if len(members) > 1:
            self._try(InnerNetworks(self._classifier, members), "the mean of its parts")

    def _try_wider_views(self, *, unsquash: bool, is_random: bool) -> None:
        """These two kinds see what happens at some distance, and so need to know how far the boundary is."""
        radius = min([self._own_radius, *self._radii.values()])
        best = next((each for each in self._ranked() if self._radii[each] < self._own_radius), None)
        self._try(
            FiniteDifferences(self._classifier, self._outputs, min(radius, WIDEST), unsquash=unsquash),
            "finite differences",
        )
        for factor in () if is_random else NOISE_WIDTHS:  # a random model's gradients are averaged anyway
            self._try(NoiseAveraged(self._classifier, best, min(factor * radius, WIDEST)), "noisy copies of its images")

    def _ranked(self) -> list[Surrogate]:
        handicaps = {surrogate: PLAINNESS ** math.sqrt(place) for place, surrogate in enumerate(self._radii)}
        return sorted(self._radii, key=lambda surrogate: self._radii[surrogate] * handicaps[surrogate])

    def _try(self, surrogate: Surrogate, method: str, *, has_other_scores: bool = False) -> None:
        """`method` names it if it fails, which may be before it knows its own name."""
        with self._given_up_on_failure(method):
            gradient = self._gradient(surrogate)
            is_new = has_other_scores or not any(_agree(gradient, each) for each in self._gradients)
            if self._agreed(bool(surrogate.name and gradient.any() and is_new)):
                self._gradients.append(gradient)
                self._radii[surrogate] = self._typical_radius(surrogate)
                log.debug("Typical radius %.4g through %s.", self._radii[surrogate], surrogate.name)

    def _searched(self, model: nn.Module) -> SearchModel:
        return SearchModel(AttackedModel(model, self._images.device), len(self._images))

    def _gradient(self, model: nn.Module) -> Tensor:
        with seeded(SEED, self._images.device):  # a random model then draws the same for all
            return self._searched(model).gradient(self._screened, self._weights)[1]

    @cached_property
    def _labels(self) -> Tensor:
        with seeded(SEED, self._images.device):
            return self._searched(self._classifier).logits(self._images).argmax(dim=1)

    @cached_property
    def _own_radius(self) -> float:
        return self._typical_radius(self._classifier)

    def _typical_radius(self, model: nn.Module) -> float:
        """Return the geometric mean, in L-infinity. An image that stays correct counts as twice the pixels' range."""
        with seeded(SEED, self._images.device):
            search = SmallestSearch(self._searched(model), THREATS["linf"], self._images, self._labels)
            search.first_look(1, SEARCH)
            search.overshoot()
        return float(self._agreed(float(search.radius.clamp(1e-4, 2).log().mean().exp())))

    @contextmanager
    def _given_up_on_failure(self, method: str) -> Iterator[None]:
        """A model need not survive being tampered with. But a surrogate that only this device denies is a loss."""
        try:
            yield
        except (RobenchError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            culprit = self._classifier.name
            cause = first_line(error.__cause__ or error)[:160]
            if is_device_fault(error):
                raise RobenchError(
                    f"{culprit} fails on {self._images.device} while its gradient is approximated: {cause}\n"
                    "Without that its robustness could be overstated. Use `device=cpu`."
                ) from error
            if method not in self._failed:
                self._failed.add(method)
                log.warning("%s cannot be attacked through %s: %s", culprit, method, cause)


def _agree(one: Tensor, other: Tensor) -> bool:
    """Return whether the two gradients point the same way on every image on which either is not zero."""
    cosines = F.cosine_similarity(to_unit_length(one).flatten(1), to_unit_length(other).flatten(1))
    are_zero = ~(one.flatten(1).any(dim=1) | other.flatten(1).any(dim=1))
    return bool(((cosines > SAME_DIRECTION) | are_zero).all())
