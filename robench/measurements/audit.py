"""The worst-case accuracy under one threat model, with checks for gradient masking."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError, some
from robench.core.keywords import Bound, one_or_more, setting
from robench.core.threat import DEFAULT_KIND, UNION, Threat, parse_eps, threat_names
from robench.core.workspace import PathLike
from robench.results.measurement import MEASUREMENTS, Account, Measurement, TableColumn, Workload

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from robench.evaluation.setup import Setup
    from robench.results.selector import ConditionSelector
    from robench.results.store import Result

PATCH = "patch"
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
    fast: bool = setting(False, "Run AutoAttack only if a quick check of the search gives cause.")
    save: PathLike | None = setting(
        None, "Keep each image's worst case there, as float32.", metavar="DIR", in_studies=False
    )

    def threats(self) -> list[Threat]:
        """Return them from the smallest bound to the largest."""
        if not (sides := one_or_more(self.patch)):
            threats = [Threat.parse(self.norm, eps) for eps in one_or_more(self.eps) or [None]]
        elif one_or_more(self.eps) or self.norm.lower() not in (DEFAULT_KIND, PATCH):
            raise RobenchError(
                "`patch=` is a threat of its own, and takes no `eps=` or `norm=`. Run an audit for each."
            )
        else:
            threats = [Threat(PATCH, parse_eps(side, PATCH, "patch")) for side in sides]
        return sorted(set(threats), key=lambda threat: threat.eps)

    def named_attacks(self, threat: Threat) -> list[Condition]:
        if not (names := one_or_more(self.attacks)):
            return []
        from robench.attacks.conditions import conditions_within

        return conditions_within([part for name in names for part in name.split(",")], threat)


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
        from robench.evaluation.audit.series import measure_audits

        attacks = {threat: settings.named_attacks(threat) for threat in settings.threats()}
        folder = Path(settings.save) if settings.save else None
        return measure_audits(setup, attacks, setup.load(settings.transfer_from, {}), bool(settings.fast), folder)

    def workload(self, settings: AuditSettings) -> Workload:
        count = len(settings.threats())
        return Workload(results=count, gradient_passes=count * (PASSES_IF_FAST if settings.fast else PASSES))

    def clean_predictions(self, result: "Result") -> "np.ndarray | None":
        """An audit keeps the clean prediction only where that was wrong."""
        import numpy as np

        columns = result.columns("label", "prediction", "broken_by")
        if len(columns) < 3:
            return None
        return np.where(columns["broken_by"] == "clean", columns["prediction"], columns["label"])

    def flags_of_the_model(self, result: "Result") -> Sequence[str]:
        return result.details.flags

    def has_answered(self, result: "Result", flag: str) -> bool:
        from robench.core.flags import ANSWERED_BY_ADAPTING

        if result.is_derived:
            return all(self.has_answered(each, flag) for each in result.revised_by if flag in each.details.flags)
        return flag in ANSWERED_BY_ADAPTING and bool(result.details.audit and result.details.audit.is_adapted)

    def is_affected_by(self, flag: str, condition: Condition) -> bool:
        return False  # each audit runs the checks itself

    def adapts_to_the_model(self, condition: Condition) -> bool:
        return True

    def misclassified_within(self, result: "Result", threat: Threat) -> "np.ndarray | None":
        from robench.results.worst_known import image_shape, threat_of

        if not _has_one_threat(result) or not threat.contains(threat_of(result), image_shape(result)):
            return None
        return ~result.columns("correct")["correct"]

    def in_light_of(self, result: "Result", others: "Sequence[Result]") -> "Result":
        from robench.results.worst_known import lowered_by_others

        return lowered_by_others(result, others) if _has_one_threat(result) else result

    def derive(self, results: "Sequence[Result]") -> "list[Result]":
        from robench.results.worst_known import unions

        return unions(list(filter(_has_one_threat, results)))

    def row_details(self, result: "Result") -> dict[str, object]:
        from robench.results.grid import all_answered

        audit = result.details.audit
        if audit is None:
            return {}
        lowered_by = [other.identity.condition.label for other in result.revised_by]
        adapted = all_answered(result.details.flags, [result])
        return asdict(audit) | {"remarks": self._remarks(result), "lowered_by": lowered_by, "adapted": adapted}

    def _remarks(self, result: "Result") -> list[str]:
        remarks = result.details.audit.remarks if result.details.audit else []
        note = self.revision_note(result)
        return [*remarks, f"The worst case is {note}."] if note else remarks

    def revision_note(self, result: "Result") -> str:
        audits = result.revised_by if result.is_derived else [result]
        labels = dict.fromkeys(other.identity.condition.label for audit in audits for other in audit.revised_by)
        return f"lowered by the stored {some(labels, 6)}" if labels else ""

    def shared_settings(self, condition: Condition) -> str:
        return ""  # an audit's stages rightly follow the model, and its threat is in the label

    def qualifiers_of(self, condition: Condition) -> set[str]:
        words = {word for word in (UNION, "fast") if condition.settings.get(word)}
        return words | {condition.settings.get("norm", UNION)}

    def is_shown_unasked(self, condition: Condition) -> bool:
        """A union of bounds in one norm only repeats the largest of them."""
        return bool(condition.settings.get("norms", 2) > 1)

    def table_columns(self, selector: "ConditionSelector", conditions: Sequence[Condition]) -> list[TableColumn]:
        single = [each for each in conditions if (UNION in each.settings) == (UNION in selector.qualifiers)]
        return super().table_columns(selector, single)

    def account(self, result: "Result") -> Account | None:
        if (audit := result.details.audit) is None:
            return None
        correct = result.columns("correct")["correct"]
        accuracy = f"{'unknown, at most ' if audit.unknown else ''}{100 * correct.mean():.1f}% of {len(correct)} images"
        removed = ", ".join(f"{stage.stage} {stage.removed}" for stage in audit.stages if stage.removed)
        return Account(
            headline=accuracy,
            text=" ".join([f"Images removed: {removed or 'none'}.", *self._remarks(result)]),
            checks=[(check.name, check.verdict, check.evidence) for check in audit.checks],
        )

    def text(self, rows: "pd.DataFrame", keywords: Settings) -> Iterator[str]:
        from robench.measurements.text.audit import audit_text

        return audit_text(rows)


def _has_one_threat(result: "Result") -> bool:
    return "eps" in result.identity.condition.settings


MEASUREMENTS.add(Audit())
