"""The worst-case accuracy under one threat model, with checks for gradient masking."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from robench.core.condition import Condition, Settings
from robench.core.errors import some
from robench.core.settings import Bound, setting
from robench.core.threat import Threat, exact_eps, threat_names
from robench.results.measurement import MEASUREMENTS, Account, Measurement, TableColumn, Workload

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from robench.evaluation.setup import Setup
    from robench.results.selector import ConditionSelector
    from robench.results.store import Result

log = logging.getLogger(__name__)

UNION = "union"
# Gradient passes for an average image, for a study's estimate of its time.
PASSES = 1000
PASSES_IF_FAST = 150


@dataclass(frozen=True)
class AuditSettings:
    eps: float | str | None = setting(None, "The bound. Default: 4/255 for linf, 0.5 for l2.", Bound)
    norm: str = setting("linf", "How the size of a perturbation is measured.", choices=threat_names())
    transfer_from: Any = setting(
        (), "Also attack with this model's gradients.", metavar="MODEL", repeatable=True, in_studies=False
    )
    fast: bool = setting(False, "Run AutoAttack only on the survivors with the smallest margins.")


class Audit(Measurement):
    """Measure worst-case accuracy, and check for gradient masking."""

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
        Threat.parse(settings.norm, settings.eps)

    def measure(self, setup: "Setup", settings: AuditSettings) -> "list[Result]":
        from robench.evaluation.audit.measure import measure_audit

        threat = Threat.parse(settings.norm, settings.eps)
        surrogates = setup.load(settings.transfer_from, {})
        runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
        results = []
        for model in setup.models:
            others = [other for other in surrogates if other.info.digest != model.info.digest]
            if len(others) < len(surrogates) and len(setup.models) == 1:
                log.warning("`transfer_from=` names %s itself, which adds nothing.", model.info.name)
            with setup.models_under_test(runner, [model, *others]) as (under_test, *ready):
                results.append(measure_audit(runner, under_test, threat, ready, bool(settings.fast)))
        return results

    def settings_for(self, conditions: Sequence[Condition]) -> Iterator[Settings]:
        for settings in (condition.settings for condition in conditions):
            yield {"norm": settings["norm"], "eps": exact_eps(float(settings["eps"])), "fast": settings.get("fast")}

    def workload(self, settings: AuditSettings) -> Workload:
        return Workload(gradient_passes=PASSES_IF_FAST if settings.fast else PASSES)

    def clean_predictions(self, result: "Result") -> "np.ndarray | None":
        """An audit keeps the clean prediction only where that was wrong."""
        import numpy as np

        columns = result.columns("label", "prediction", "broken_by")
        if len(columns) < 3:
            return None
        return np.where(columns["broken_by"] == "clean", columns["prediction"], columns["label"])

    def flags_of_the_model(self, result: "Result") -> Sequence[str]:
        return result.details.flags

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
        audit = result.details.audit
        if audit is None:
            return {}
        lowered_by = [other.identity.condition.label for other in result.revised_by]
        return asdict(audit) | {"remarks": self._remarks(result), "lowered_by": lowered_by}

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
