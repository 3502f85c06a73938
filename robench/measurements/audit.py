"""The worst-case accuracy under one threat model, with checks for gradient masking."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from robench.core.condition import Condition
from robench.core.keywords import Bound, one_or_more, setting
from robench.core.threat import DEFAULT_KIND, UNION, Threat, threat_names, threats_from
from robench.core.workspace import PathLike
from robench.results.measurement import MEASUREMENTS, Measurement, ReadColumns, Workload

if TYPE_CHECKING:
    import numpy as np

    from robench.evaluation.setup import Setup
    from robench.results.store import Result

# Gradient passes for an average image, for a study's estimate of its time.
PASSES = 1000
PASSES_IF_FAST = 100


@dataclass(frozen=True)
class AuditSettings:
    eps: float | str | Sequence[float | str] | None = setting(
        None,
        "The bound, as in 8/255. Default: 4/255 for linf, 0.5 for l2. In l0 it counts pixels. "
        "An image that is broken at one bound stays broken at the larger ones.",
        Bound,
        repeatable=True,
    )
    norm: str = setting(DEFAULT_KIND, "How the size of a perturbation is measured.", choices=threat_names())
    patch: int | Sequence[int] | None = setting(
        None,
        "Instead, allow any content in one square with this side in pixels.",
        Bound,
        repeatable=True,
        metavar="SIDE",
    )
    attacks: str | Sequence[str] = setting(
        (), "Also run this attack, which may be a plug-in, within the bound.", repeatable=True, metavar="NAME"
    )
    transfer_from: Any = setting(
        (), "Also attack with this model's gradients.", metavar="MODEL", repeatable=True, in_studies=False
    )
    fast: bool = setting(
        False, "Use a cheaper search in place of AutoAttack, and widen it where a self-check gives cause."
    )
    save: PathLike | None = setting(
        None, "Keep each image's worst case there, as float32.", metavar="DIR", in_studies=False
    )

    def threats(self) -> list[Threat]:
        """Return them from the smallest bound to the largest."""
        return threats_from(self.eps, self.norm, self.patch)

    def named_attacks(self, threat: Threat) -> list[Condition]:
        if not (names := one_or_more(self.attacks)):
            return []
        from robench.attacks.conditions import conditions_within

        return conditions_within(names, threat)


class Audit(Measurement):
    """Measure worst-case accuracy, and check for gradient masking.

    Returns:
        One row for each model and bound, whose `accuracy` is the worst case. `stages` says how many images each attack
        removed, and `method` describes the attacks in a sentence. `checks` has the verdict of each check for gradient
        masking. `adapted` is true if a surrogate got round all that they found, and `unknown` if no gradient worked.
        `lowered_by` names the stored attacks that broke further images within the bound.

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.9, 0.1, 0.1], [0.1, 0.5, 0.45]]).view(2, 3, 1, 1)
        >>> labels = torch.tensor([0, 1])  # the brightest channel
        >>> robench.audit(torch.nn.Flatten(), (images, labels), eps=0.1, fast=True)[["clean_accuracy", "accuracy"]]
           clean_accuracy  accuracy
        0           100.0      50.0
    """

    name = "audit"
    kind = "audit"
    title = "Worst case"
    settings = AuditSettings
    order = 3
    examples = (
        "--fast --eps 2/255 --model net.py:build --checkpoint best.pt --data photos",
        "--norm l2 --eps 0.5 --model net.onnx --input-range 0-1 --data photos",
    )
    meaning = (
        "The share of images that survive every attack of an audit, and every other stored attack within the same "
        "bound. It is an upper bound: a better attack can only lower it. An audit marked 'fast' is a cheaper search "
        "of robench's own, and is not AutoAttack."
    )
    columns = ("correct",)  # the others are the clean image's wherever it survived
    accuracy_means = "worst-case accuracy"
    adversarial = True
    figure = "epsilon"
    aliases = MappingProxyType({"audit": "worst_case", "worst": "worst_case"})
    qualifiers = (UNION, "fast", *threat_names())

    def check(self, settings: AuditSettings) -> None:
        for threat in settings.threats():
            settings.named_attacks(threat)

    def measure(self, setup: "Setup", settings: AuditSettings) -> "list[Result]":
        from robench.evaluation.worst_cases import measure_audits

        attacks = {threat: settings.named_attacks(threat) for threat in settings.threats()}
        folder = Path(settings.save) if settings.save else None
        return measure_audits(
            setup, attacks, setup.transfer_sources(settings.transfer_from), bool(settings.fast), folder
        )

    def workload(self, settings: AuditSettings) -> Workload:
        count = len(settings.threats())
        return Workload(results=count, gradient_passes=count * (PASSES_IF_FAST if settings.fast else PASSES))

    def untouched_predictions(self, condition: Condition, read: ReadColumns) -> "np.ndarray | None":
        import numpy as np

        names = "broken_by", "prediction", "label"
        if len(columns := read(*names)) < len(names):
            return None
        return np.where(columns["broken_by"] == "clean", columns["prediction"], columns["label"])

    def adapts_to_the_model(self, condition: Condition) -> bool:
        return True

    def qualifiers_of(self, condition: Condition) -> set[str]:
        words = {word for word in (UNION, "fast") if condition.settings.get(word)}
        return words | {condition.settings.get("norm", UNION)}


MEASUREMENTS.add(Audit())
