"""An audit's plan: which gradients it follows on a model, and which registered attacks it runs on each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from robench.attacks.attacked_model import AttackedModel, SearchModel
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Role
from robench.attacks.surrogates.surrogate import Steered, Ungated
from robench.attacks.surrogates.trials import Trials
from robench.auditing.under_test import ModelUnderTest
from robench.core.condition import Condition, Settings
from robench.core.threat import Threat
from robench.runtime.ranks import gather_from_ranks

log = logging.getLogger(__name__)

OWN = "search"
"""The name of the model's own gradient, which is also that of the audit's stage on it."""
THROUGH_GATES = {
    "straight-through": "straight-through gradients of its gates",
    "open gates": "its gradient with every gate open",
}
TRIED_IMAGES = 24
MOST_FOLLOWED = 3  # of the surrogates that do well in the trials

Transfers = Sequence[tuple[str, nn.Module]]
"""Other models by name, each from the pixels of the model under test to logits in its order."""


@dataclass(frozen=True)
class Surrogates:
    """The gradients that the audit and the radius follow on a model."""

    under_test: ModelUnderTest
    by_name: dict[str, nn.Module]
    """Each ranks the classes as the model does. The first is the one to rely on. A black box may have none."""
    adaptation: str | None = None
    """In words, the surrogate that has clearly beaten the model's own gradient."""
    beaten: frozenset[str] = frozenset()
    """The names of those that another has clearly beaten."""
    transfers: Mapping[str, str] = field(default_factory=dict)
    """For those that are other models, the name of that model."""

    @property
    def best(self) -> str:
        return next(iter(self.by_name), OWN)

    def model(self, name: str = OWN) -> AttackedModel:
        return AttackedModel(self.by_name.get(name, self.under_test.classifier), self.under_test.device)

    def search_model(self, name: str, batch_size: int) -> SearchModel:
        return SearchModel(self.model(name), batch_size)

    def in_words(self, name: str) -> str:
        """Complete "attacked through ..."."""
        if name in self.transfers:
            return f"the gradient of {self.transfers[name]}"
        if name != OWN:
            return THROUGH_GATES.get(name, name)
        is_converted = self.under_test.has_converted_gradient
        return "the gradient of a checked PyTorch copy of the file" if is_converted else "its own gradient"


def own_gradient(under_test: ModelUnderTest) -> Surrogates:
    under_test.prepare_gradients()
    return Surrogates(under_test, {OWN: under_test.classifier})


def find_surrogates(under_test: ModelUnderTest, batch_size: int) -> Surrogates:
    """Return its own gradient, those through the gates that it declares and, for a user's code, the best of a trial."""
    classifier = under_test.classifier
    by_name = own_gradient(under_test).by_name
    if classifier.is_gated:
        by_name["straight-through"] = Ungated(classifier, "straight_through")
        by_name["open gates"] = Steered(classifier, Ungated(classifier, "open"))
    if not classifier.users_code or under_test.has_converted_gradient:
        return Surrogates(under_test, by_name)
    images = under_test.images.load(under_test.images.spread(min(TRIED_IMAGES, batch_size)))
    trials = Trials(classifier, under_test.all_outputs, images, agreed=lambda value: gather_from_ranks(value)[0])
    outcomes = trials.run(is_suspect=bool(under_test.gradient_flags), is_random=not under_test.traits.deterministic)
    better = {each.surrogate.name: each.surrogate for each in outcomes[:MOST_FOLLOWED] if each.is_clearly_better}
    others = {each.surrogate.name: each.surrogate for each in outcomes[:MOST_FOLLOWED] if not each.is_clearly_better}
    if not better:
        return Surrogates(under_test, by_name | others, beaten=frozenset(others))
    adaptation = next(iter(better))
    log.info("%s hides part of its gradient. It is attacked through %s.", under_test.name, adaptation)
    return Surrogates(under_test, better | by_name | others, adaptation, frozenset([OWN, *others]))


def audit_surrogates(under_test: ModelUnderTest, batch_size: int, others: Transfers = ()) -> Surrogates:
    """Return all that an audit follows: those of the model, and then the real model with each other's gradient."""
    found = Surrogates(under_test, {}) if under_test.is_black_box else find_surrogates(under_test, batch_size)
    for other_name, other in others:
        name = f"transfer from {other_name}"
        if name in found.transfers:
            name = f"{name} {len(found.transfers)}"
        by_name = found.by_name | {name: Steered(under_test.classifier, other)}
        found = replace(found, by_name=by_name, transfers={**found.transfers, name: other_name})
    return found


@dataclass(frozen=True)
class PlannedAttack:
    """One stage of one audit."""

    name: str
    """As the column `broken_by` shows it."""
    attack: Attack
    settings: Settings
    surrogate: str
    """The name of what it attacks. The real model scores the images that it returns."""
    declared: AuditStage | None = None
    """None for an attack that the user has named."""

    @property
    def title(self) -> str:
        return (self.declared.title or self.name) if self.declared else self.attack.name

    @property
    def gain_column(self) -> str:
        """It has roughly the share of each clean margin that a stage of the self-check took off, or NaN if untried."""
        return f"gain of {self.name}"


@dataclass(frozen=True)
class Plan:
    """The stages of an audit of one model within one threat."""

    surrogates: Surrogates
    threat: Threat
    fast: bool
    batch_size: int
    """The most rows for one call of the model."""
    requested: Sequence[Condition] = ()
    """The further attacks that the user has named."""

    @property
    def under_test(self) -> ModelUnderTest:
        return self.surrogates.under_test

    @property
    def is_adapted(self) -> bool:
        """Whether the attacks rely on a surrogate, for want of a true gradient."""
        return bool(self.surrogates.adaptation) or self.under_test.is_black_box

    def searches(self) -> list[PlannedAttack]:
        """Each search on each surrogate, and then the requested attacks, which get the model as it is."""
        declared = self._declared(Role.SEARCH)
        planned = []
        for surrogate in self.surrogates.by_name:
            for attack, stage in declared:
                if surrogate == OWN:
                    name = stage.name
                else:
                    name = surrogate if len(declared) == 1 else f"{stage.name}, {surrogate}"
                planned.append(self._planned(name, attack, stage, surrogate))
        return planned + self.named()

    def named(self) -> list[PlannedAttack]:
        return [PlannedAttack(f"attack {each.name}", ATTACKS[each.name], each.settings, OWN) for each in self.requested]

    def self_check(self) -> list[PlannedAttack]:
        """Where a surrogate leads, they also finish what it nearly broke, which AutoAttack would not."""
        return self.on_the_best_surrogate(Role.SELF_CHECK) if self.fast or self.is_adapted else []

    def thorough(self) -> list[PlannedAttack]:
        return self.on_the_best_surrogate(Role.THOROUGH)

    def expected_loss(self) -> list[PlannedAttack]:
        return [
            self._planned(stage.name, attack, stage, surrogate)
            for surrogate in self.surrogates.by_name
            if surrogate == OWN or surrogate not in self.surrogates.beaten  # a trial of a random model is noisy
            for attack, stage in self._declared(Role.EXPECTED_LOSS)
        ]

    def on_the_best_surrogate(self, role: Role) -> list[PlannedAttack]:
        return [
            self._planned(stage.name, attack, stage, self.surrogates.best) for attack, stage in self._declared(role)
        ]

    def _declared(self, role: Role) -> list[tuple[Attack, AuditStage]]:
        able = [
            (attack, stage)
            for attack in ATTACKS
            if attack.serves(self.threat.norm) and (self.surrogates.by_name or not attack.uses_gradients)
            for stage in attack.audit_stages
            if stage.role is role and self.under_test.outputs >= stage.min_classes
        ]
        chosen = [(attack, stage) for attack, stage in able if not stage.is_a_fallback] or able
        return sorted(chosen, key=lambda pair: (pair[1].order, pair[1].name))

    def _planned(self, name: str, attack: Attack, stage: AuditStage, surrogate: str) -> PlannedAttack:
        settings = {**attack.settings, **stage.settings, "norm": self.threat.norm, "eps": self.threat.eps}
        if self.fast:
            settings |= stage.fast_settings
        if self.is_adapted:
            settings |= stage.adapted_settings
        if surrogate in self.surrogates.beaten:
            settings |= stage.brief_settings
        return PlannedAttack(name, attack, settings, surrogate, stage)
