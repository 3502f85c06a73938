"""The gradients that the audit and the radius follow on a model."""

import logging
from dataclasses import dataclass

from torch import nn

from robench.attacks.adaptive import Steered, Ungated
from robench.attacks.attacked_model import AttackedModel
from robench.attacks.repairs.repaired import Repaired, choose_repair
from robench.attacks.search.model import SearchModel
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
    classifier, guides = under_test.classifier, own_gradient(under_test).by_name
    if classifier.is_gated:
        guides["straight-through"] = Ungated(classifier, "straight_through")
        guides["open gates"] = Steered(classifier, Ungated(classifier, "open"))
    if not under_test.model.users_code or (repair := _repair(runner, under_test)) is None:
        return Surrogates(under_test, guides)
    log.info("%s hides part of its gradient. It is attacked through %s.", under_test.name, repair.name)
    return Surrogates(under_test, {f"repair: {repair.name}": repair, **guides}, repair.name)


def _repair(runner: Runner, under_test: ModelUnderTest) -> Repaired | None:
    device, indices = under_test.runtime.device, runner.images.spread(min(TRIED_IMAGES, runner.batch_size))
    images = to_unit(load_batch(runner.images, under_test.preprocessing.crop, indices).to(device))
    # Against its own predictions, so that every image counts.
    predictions = under_test.run(images, runner.seed)[0].argmax(dim=1)
    with seeded(runner.seed, device):
        found = choose_repair(under_test.classifier, under_test.all_outputs, THREATS["linf"], images, predictions)
    # A GPU's sums vary, and the ranks must agree.
    if (chosen := gather_from_ranks(found and (found.tracing, found.unsquash, found.name))[0]) is None:
        return None
    return Repaired(under_test.classifier, under_test.all_outputs, *chosen)
