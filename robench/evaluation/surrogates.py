"""The gradients that the audit and the radius follow on a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from robench.attacks.attacked_model import AttackedModel, SearchModel
from robench.attacks.surrogates.surrogate import Reordered, Steered, Ungated
from robench.attacks.surrogates.trials import Outcome, Trials
from robench.data.batches import load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.runtime.ranks import gather_from_ranks

log = logging.getLogger(__name__)

OWN = "search"
"""The name of the model's own gradient, which is also that of the audit's stage on it."""
TRIED_IMAGES = 24
MOST_FOLLOWED = 3  # of the surrogates that do well in the trials


@dataclass(frozen=True)
class Surrogates:
    under_test: ModelUnderTest
    by_name: dict[str, nn.Module]
    """Each ranks the classes as the model does. The first is the one to rely on. A black box may have none."""
    adaptation: str | None = None
    """In words, the surrogate that has clearly beaten the model's own gradient."""
    beaten: frozenset[str] = frozenset()
    """The names of those that another has clearly beaten."""
    transfers: Sequence[str] = ()
    """The names of those that are other models."""

    @property
    def best(self) -> str:
        return next(iter(self.by_name), OWN)

    def model(self, name: str = OWN) -> AttackedModel:
        return AttackedModel(self.by_name.get(name, self.under_test.classifier), self.under_test.runtime.device)

    def search_model(self, name: str, batch_size: int) -> SearchModel:
        return SearchModel(self.model(name), batch_size)


def own_gradient(under_test: ModelUnderTest) -> Surrogates:
    under_test.prepare_gradients()
    return Surrogates(under_test, {OWN: under_test.classifier})


def find_surrogates(runner: Runner, under_test: ModelUnderTest) -> Surrogates:
    """Return its own gradient, those through the gates that it declares and, for a user's code, the best of a trial."""
    classifier = under_test.classifier
    by_name = own_gradient(under_test).by_name
    if classifier.is_gated:
        by_name["straight-through"] = Ungated(classifier, "straight_through")
        by_name["open gates"] = Steered(classifier, Ungated(classifier, "open"))
    if not under_test.model.users_code or under_test.has_converted_gradient:
        return Surrogates(under_test, by_name)

    outcomes = _trials(runner, under_test)
    better = {each.surrogate.name: each.surrogate for each in outcomes if each.is_clearly_better}
    others = {each.surrogate.name: each.surrogate for each in outcomes if not each.is_clearly_better}
    if not better:
        return Surrogates(under_test, by_name | others, beaten=frozenset(others))
    adaptation = next(iter(better))
    log.info("%s hides part of its gradient. It is attacked through %s.", under_test.name, adaptation)
    return Surrogates(under_test, better | by_name | others, adaptation, frozenset([OWN, *others]))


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


def audit_surrogates(runner: Runner, under_test: ModelUnderTest, others: Sequence[ModelUnderTest] = ()) -> Surrogates:
    """Return all that an audit follows. For a model without a gradient, that is `others` alone."""
    own = Surrogates(under_test, {}) if under_test.is_black_box else find_surrogates(runner, under_test)
    return with_transfers(own, others)


def _in_the_order_of(under_test: ModelUnderTest, other: ModelUnderTest) -> nn.Module:
    classes = np.arange(len(under_test.class_outputs))
    ours = under_test.targets(classes)
    theirs = other.targets(classes)
    if under_test.outputs == other.outputs and torch.equal(ours, theirs):
        return other.for_foreign_pixels()
    return Reordered(other.for_foreign_pixels(), theirs, ours, under_test.outputs)


def _trials(runner: Runner, under_test: ModelUnderTest) -> list[Outcome]:
    indices = runner.images.spread(min(TRIED_IMAGES, runner.batch_size))
    images = to_unit(load_batch(runner.images, under_test.preprocessing.crop, indices).to(under_test.runtime.device))
    trials = Trials(
        under_test.classifier, under_test.all_outputs, images, agreed=lambda value: gather_from_ranks(value)[0]
    )
    outcomes = trials.run(is_suspect=bool(under_test.gradient_flags), is_random=not under_test.traits.deterministic)
    return outcomes[:MOST_FOLLOWED]
