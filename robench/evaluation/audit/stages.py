"""An audit's stages: the registered attacks that serve its threat, each on a surrogate of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from robench.attacks.definition import ATTACKS, Attack, AuditStage, Role
from robench.core.condition import Condition, Settings
from robench.core.threat import Threat
from robench.evaluation.surrogates import OWN, Surrogates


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


@dataclass(frozen=True)
class Plan:
    """The stages of an audit of one model within one threat."""

    surrogates: Surrogates
    threat: Threat
    fast: bool
    requested: Sequence[Condition] = ()
    """The further attacks that the user has named."""

    @property
    def is_adapted(self) -> bool:
        """Whether the attacks rely on a surrogate, for want of a true gradient."""
        return bool(self.surrogates.adaptation) or self.surrogates.under_test.is_black_box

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
        return self._on_the_best_surrogate(Role.SELF_CHECK) if self.fast or self.is_adapted else []

    def thorough(self) -> list[PlannedAttack]:
        return self._on_the_best_surrogate(Role.THOROUGH)

    def expected_loss(self) -> list[PlannedAttack]:
        return [
            self._planned(stage.name, attack, stage, surrogate)
            for surrogate in self.surrogates.by_name
            if surrogate == OWN or surrogate not in self.surrogates.beaten  # a trial of a random model is noisy
            for attack, stage in self._declared(Role.EXPECTED_LOSS)
        ]

    def _on_the_best_surrogate(self, role: Role) -> list[PlannedAttack]:
        return [
            self._planned(stage.name, attack, stage, self.surrogates.best) for attack, stage in self._declared(role)
        ]

    def _declared(self, role: Role) -> list[tuple[Attack, AuditStage]]:
        classes = self.surrogates.under_test.outputs
        able = [
            (attack, stage)
            for attack in ATTACKS
            if attack.serves(self.threat.norm) and (self.surrogates.by_name or not attack.uses_gradients)
            for stage in attack.audit_stages
            if stage.role is role
            and classes >= stage.min_classes
            and self.threat.norm in (stage.norms or [self.threat.norm])
        ]
        return sorted(able, key=lambda pair: (pair[1].order, pair[1].name))

    def _planned(self, name: str, attack: Attack, stage: AuditStage, surrogate: str) -> PlannedAttack:
        settings = {**attack.settings, **stage.settings, "norm": self.threat.norm, "eps": self.threat.eps}
        if self.fast:
            settings |= stage.fast_settings
        if self.is_adapted:
            settings |= stage.adapted_settings
        if surrogate in self.surrogates.beaten:
            settings |= stage.brief_settings
        return PlannedAttack(name, attack, settings, surrogate, stage)
