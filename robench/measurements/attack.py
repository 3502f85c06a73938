"""Accuracy under named attacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from robench.core.condition import (
    ABOUT_THE_RUN,
    ALL_ATTACKS,
    ATTACK_SUITE,
    BEFORE_ATTACK,
    CLEAN,
    PRESETS,
    Condition,
    Key,
)
from robench.core.errors import RobenchError
from robench.core.keywords import Bound, setting, settings_text
from robench.core.threat import format_eps, threat_names
from robench.core.workspace import PathLike
from robench.results.measurement import MEASUREMENTS, Measurement, Workload

if TYPE_CHECKING:
    from robench.evaluation.setup import Setup
    from robench.results.store import Result

SUITE = "attacks"


@dataclass(frozen=True)
class AttackSettings:
    attacks: str | Iterable[str] = setting(
        "all", 'Which to run. "all" is the 13 standard attacks.', positional=True, repeatable=True
    )
    preset: str = setting(
        "paper", "Their settings: those inferred from the FDT paper, or the customary ones.", choices=PRESETS
    )
    eps: float | str | Sequence[float | str] | None = setting(
        None,
        "Override the bound, as in 2/255. The step size follows it, and each bound gets a row.",
        Bound,
        repeatable=True,
    )
    steps: int | None = setting(None, "Override the number of steps.", int, least=1)
    alpha: float | str | None = setting(None, "Override the step size, as in 2/255.", Bound)
    norm: str | None = setting(None, "Override the kind of bound, for autoattack and square.", choices=threat_names())
    restarts: int | None = setting(None, "How many random starts an image must survive.", int, least=1)
    eot: int | None = setting(None, "Average each gradient over this many draws of a random model.", int, least=1)
    queries: int | None = setting(None, "The most queries that square may spend on an image.", int, least=1)
    stop_early: bool = setting(False, "APGD, APGDT and CW end once images are misclassified. Same accuracy.")
    save: PathLike | None = setting(
        None, "Keep the adversarial images there, as float32.", metavar="DIR", in_studies=False
    )
    targeted: bool = setting(False, "Aim each image at a random other class, and say how many get there.")
    transfer_from: Any = setting(
        (), "Make the attacks on this model instead.", metavar="MODEL", repeatable=True, in_studies=False
    )

    def conditions(self) -> list[Condition]:
        from robench.attacks.conditions import attack_conditions

        return attack_conditions(
            self.attacks,
            self.preset,
            self.eps,
            self.steps,
            self.stop_early,
            self.alpha,
            bool(self.targeted),
            restarts=self.restarts,
            eot=self.eot,
            norm=self.norm,
            queries=self.queries,
        )


class Attacks(Measurement):
    """Measure accuracy under named attacks, such as PGD. For a worst case, use `audit`.

    Returns:
        For each model, a row with the clean accuracy on the same images, and then one for each attack.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(50, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> rows = robench.attack(torch.nn.Flatten(), (images, labels), "pgd", eps=["8/255", 0.6])
        >>> rows["condition"].tolist(), float(rows["accuracy"].iloc[-1])
        (['clean', 'pgd', 'pgd'], 0.0)
    """

    name = "attack"
    kind = "attack"
    title = "Attacks"
    settings = AttackSettings
    order = 1
    examples = (
        "pgd --eps 8/255 --model net.py:build --checkpoint best.pt --data photos",
        "--all --model net.py:build --data photos --limit 200",
    )
    epilog = f"The 13 attacks: {', '.join(ATTACK_SUITE)}. Others: autoattack, square."
    adversarial = True
    meaning = (
        "An attack searches for a small change to an image that makes the model get it wrong. The column 'Attacks' is "
        "the mean accuracy under 13 fixed attacks. It mixes weak attacks with strong ones, "
        "and is no worst case."
    )
    is_suite = True
    means = MappingProxyType({SUITE: ALL_ATTACKS})
    variant_setting = "preset"
    unperturbed = CLEAN
    unperturbed_key = BEFORE_ATTACK
    aliases = MappingProxyType({"attack": SUITE})
    qualifiers = ("targeted", "transfer")

    def check(self, settings: AttackSettings) -> None:
        settings.conditions()

    def measure(self, setup: "Setup", settings: AttackSettings) -> "list[Result]":
        """The clean accuracy on the same images comes first."""
        from robench.evaluation.attacked import measure_attacks, measure_transfers
        from robench.evaluation.corrupted import measure_clean
        from robench.evaluation.saving import SavedImages

        conditions = settings.conditions()
        runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
        folder = SavedImages(Path(settings.save)) if settings.save else None
        surrogates = setup.transfer_sources(settings.transfer_from)
        results = []
        if not surrogates:
            for model in setup.models:
                with setup.models_under_test(runner, [model]) as (under_test,):
                    results += measure_clean(runner, [under_test])
                    results += measure_attacks(runner, under_test, conditions, folder)
            return results
        if len({surrogate.info.name for surrogate in surrogates}) < len(surrogates):
            raise RobenchError("Two models of `transfer_from=` have one name. Save them, or attack from one at a time.")
        with setup.models_under_test(runner, [*setup.models, *surrogates]) as ready:
            targets = ready[: len(setup.models)]
            results += measure_clean(runner, targets)
            for source in ready[len(targets) :]:
                results += measure_transfers(runner, source, targets, conditions, folder)
        return results

    def workload(self, settings: AttackSettings) -> Workload:
        from robench.attacks.definition import ATTACKS

        conditions = settings.conditions()
        gradients = sum(ATTACKS[each.name].passes(each.settings) for each in conditions)
        return Workload(results=len(conditions), forward_passes=len(conditions), gradient_passes=gradients)

    def qualifiers_of(self, condition: Condition) -> set[str]:
        holds = {"targeted": condition.settings.get("targeted"), "transfer": "source" in condition.settings}
        return {word for word, value in holds.items() if value}

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        yield from super().comparison_rows(shared, stored, metric)
        if set(ALL_ATTACKS) <= set(stored):
            yield f"mean of {len(set(ALL_ATTACKS) & set(shared))} attacks", ALL_ATTACKS

    def method(self, condition: Condition, norm: str | None) -> str:
        """The settings that decide the accuracy, the bound first."""
        settings = {key: value for key, value in condition.settings.items() if key not in ABOUT_THE_RUN}
        lengths = {
            key: format_eps(float(settings[key]), norm)
            for key in ("eps", "alpha")
            if isinstance(settings.get(key), int | float)
        }
        return settings_text(lengths | {key: value for key, value in settings.items() if key not in lengths})


MEASUREMENTS.add(Attacks())
