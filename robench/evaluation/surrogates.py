"""The gradients that the audit and the radius follow on a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.search.model import SearchModel
from robench.attacks.surrogates.steering import Reordered, Steered, Ungated
from robench.attacks.surrogates.traced import TracedModel, choose_surrogate
from robench.core.threat import THREATS
from robench.data.batches import load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.runtime.ranks import gather_from_ranks
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)

OWN = "search"
TRIED_IMAGES = 24


@dataclass(frozen=True)
class Surrogates:
    under_test: ModelUnderTest
    by_name: dict[str, nn.Module]
    """Each ranks the classes as the model does. The first is the one to rely on."""
    adaptation: str | None = None
    """In words, the surrogate that has clearly beaten the model's own gradient."""
    beaten: frozenset[str] = frozenset()
    """The names of those that another has clearly beaten."""
    transfers: Sequence[str] = ()
    """The names of those that are other models."""

    @property
    def best(self) -> str:
        return next(iter(self.by_name))

    def model(self, name: str = OWN) -> AttackedModel:
        return AttackedModel(self.by_name.get(name, self.under_test.classifier), self.under_test.runtime.device)

    def search_model(self, name: str, batch_size: int) -> SearchModel:
        return SearchModel(self.model(name), batch_size)


def own_gradient(under_test: ModelUnderTest) -> Surrogates:
    under_test.prepare_gradients()
    return Surrogates(under_test, {OWN: under_test.classifier})


def find_surrogates(runner: Runner, under_test: ModelUnderTest) -> Surrogates:
    """Its own, those through the gates that it declares and, for a user's code, the best repair."""
    classifier, by_name = under_test.classifier, own_gradient(under_test).by_name
    if classifier.is_gated:
        by_name["straight-through"] = Ungated(classifier, "straight_through")
        by_name["open gates"] = Steered(classifier, Ungated(classifier, "open"))
    if not under_test.model.users_code or (repair := _repair(runner, under_test)) is None:
        return Surrogates(under_test, by_name)
    log.info("%s hides part of its gradient. It is attacked through %s.", under_test.name, repair.name)
    return Surrogates(under_test, {f"repair: {repair.name}": repair, **by_name}, repair.name, frozenset([OWN]))


def with_transfers(surrogates: Surrogates, others: Sequence[ModelUnderTest]) -> Surrogates:
    """Return the surrogates, and after them the real model with the gradient of each of `others`."""
    under_test = surrogates.under_test
    transfers: dict[str, nn.Module] = {}
    for other in others:
        name = f"transfer from {other.name}"
        if name in transfers:
            name = f"{name} {len(transfers)}"
        transfers[name] = Steered(under_test.classifier, _in_the_order_of(under_test, other))
    return replace(surrogates, by_name=surrogates.by_name | transfers, transfers=tuple(transfers))


def _in_the_order_of(under_test: ModelUnderTest, other: ModelUnderTest) -> nn.Module:
    classes = np.arange(len(under_test.class_outputs))
    ours = under_test.targets(classes)
    theirs = other.targets(classes)
    if under_test.outputs == other.outputs and torch.equal(ours, theirs):
        return other.for_foreign_pixels()
    return Reordered(other.for_foreign_pixels(), theirs, ours, under_test.outputs)


def _repair(runner: Runner, under_test: ModelUnderTest) -> TracedModel | None:
    device, indices = under_test.runtime.device, runner.images.spread(min(TRIED_IMAGES, runner.batch_size))
    images = to_unit(load_batch(runner.images, under_test.preprocessing.crop, indices).to(device))
    # Against its own predictions, so that every image counts.
    predictions = under_test.run(images, runner.seed)[0].argmax(dim=1)
    with seeded(runner.seed, device):
        found = choose_surrogate(under_test.classifier, under_test.all_outputs, THREATS["linf"], images, predictions)
    # A GPU's sums vary, and the ranks must agree.
    if (chosen := gather_from_ranks(found and (found.tracing, found.unsquash, found.name))[0]) is None:
        return None
    return TracedModel(under_test.classifier, under_test.all_outputs, *chosen)
