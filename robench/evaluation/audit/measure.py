"""An audit as a stored result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from robench.attacks.definition import ATTACKS
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.flags import UNKNOWN, Audit, ComputeAttack, CurvePoint, Stage
from robench.core.hashing import digest
from robench.core.threat import Threat
from robench.evaluation.attacked import attack_fingerprinter
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade, gain_column
from robench.evaluation.audit.method import method_in_words
from robench.evaluation.audit.probes import curve_epsilons
from robench.evaluation.audit.schedule import Schedule
from robench.evaluation.audit.stages import Plan
from robench.evaluation.audit.worst_images import WorstImages
from robench.evaluation.fingerprints import joined_fingerprinter
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, for_thousands_of_steps, in_phases
from robench.evaluation.runner import Runner
from robench.evaluation.surrogates import Surrogates, audit_surrogates
from robench.evaluation.trial import Assessor, Trial
from robench.results.store import Result

VERSION = 3
BY_THE_MARGIN = "the margin of the logits, which no scale saturates"


@dataclass(frozen=True)
class Request:
    """What is asked of one audit."""

    threat: Threat
    fast: bool
    transfer_from: Sequence[ModelUnderTest] = ()
    attacks: Sequence[Condition] = ()
    """Further attacks, within the threat."""
    kept: WorstImages | None = None
    """Where its adversarial images go. A result holds none, so a stored one is then measured again."""

    @property
    def condition(self) -> Condition:
        sources = [other.model.info.digest for other in self.transfer_from]
        settings: dict[str, object] = {"norm": self.threat.norm, "eps": self.threat.eps, "sources": sources}
        changes = [self.threat.keyed]
        if self.fast:
            settings["fast"] = True
            changes.append("fast")
        if self.attacks:
            settings["attacks"] = {each.name: digest(each.settings, each.version) for each in self.attacks}
        return Condition("audit", "worst_case", settings=settings, changes=", ".join(changes), version=VERSION)


def measure_audit(runner: Runner, under_test: ModelUnderTest, request: Request) -> Result:
    """Return the audit, from the store if it is there."""
    request.threat.kind.check_fits(request.threat.eps, under_test.shape)
    attacks = [ATTACKS[each.name] for each in request.attacks]
    if not under_test.is_black_box or any(attack.uses_gradients for attack in attacks):
        under_test.prepare_gradients()
    for other in request.transfer_from:
        other.prepare_gradients()
    for attack in attacks:
        if reason := attack.why_skipped(under_test.outputs):
            raise RobenchError(f"{attack.name} cannot run, as {reason}.")

    plugins = list(filter(None, (attack_fingerprinter(runner, under_test, each) for each in request.attacks)))
    trial = Trial(
        under_test,
        request.condition,
        plugin=joined_fingerprinter(plugins),
        plugin_files=lambda: [file for attack in attacks for file in attack.files()],
        surrogates=request.transfer_from,
    )
    if not (request.fast or request.attacks or request.kept) and (earlier := _of_an_earlier_release(runner, trial)):
        return earlier
    runner = for_thousands_of_steps(runner, under_test)
    return in_phases(runner, trial, partial(_audit, under_test, request), again=request.kept is not None)


def _audit(under_test: ModelUnderTest, request: Request, phases: Phases) -> tuple[pd.DataFrame, Assessor]:
    passes_before = under_test.classifier.passes
    surrogates = audit_surrogates(phases.runner, under_test, request.transfer_from)
    passes_to_choose = under_test.classifier.passes - passes_before
    plan = Plan(surrogates, request.threat, request.fast, request.attacks)
    schedule = Schedule(phases, Cascade(plan, phases.runner.batch_size), request.kept)
    self_check = schedule.run()

    rows = schedule.rows.assign(passes=schedule.rows["passes"] + passes_to_choose / len(schedule.rows))
    if "margin" in rows:
        rows["distance"] = schedule.relative_margins().where(rows["broken_by"] == SURVIVED, 0)
        rows = rows.drop(columns=["margin", "margin_removed", *map(gain_column, plan.self_check())], errors="ignore")
    checks = schedule.evidence.checks()
    flags = [check.name for check in checks if check.verdict == "flag"]
    unknown = schedule.evidence.is_unknown()
    stages = _stage_counts(rows, [MISCLASSIFIED, *schedule.stages])
    audit = Audit(
        threat=str(request.threat),
        clean_accuracy=100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
        stages=stages,
        checks=checks,
        curve=_curve(rows[rows["probed"]], curve_epsilons(request.threat, under_test.shape)),
        compute=_compute_attack(rows[rows["probed"]]),
        fast=request.fast,
        self_check=self_check,
        passes=round(rows["passes"].sum()),
        repair=None if unknown else _what_worked(surrogates, flags),
        unknown=unknown,
        method=method_in_words(plan, stages, self_check),
    )
    if unknown:
        flags.append(UNKNOWN)
    return rows, lambda _, __, details: replace(details, audit=audit, flags=tuple(flags))


def _what_worked(surrogates: Surrogates, flags: Sequence[str]) -> str | None:
    """Return the way round a hidden gradient, if one was needed and found."""
    if surrogates.under_test.is_black_box:
        return f"the {surrogates.best}" if surrogates.transfers else None
    return surrogates.adaptation or (BY_THE_MARGIN if "saturated logits" in flags else None)


def _curve(probed: pd.DataFrame, bounds: Sequence[float]) -> list[CurvePoint]:
    columns = {0.0: "attacked"} | {eps: f"survives curve {index}" for index, eps in enumerate(bounds)}
    return [CurvePoint(eps, 100 * float(probed[column].mean())) for eps, column in columns.items() if column in probed]


def _of_an_earlier_release(runner: Runner, trial: Trial) -> Result | None:
    """Such an audit ran AutoAttack on every survivor too, so it stands unless a surrogate might now do better."""
    under_test, wanted = trial.under_test, trial.condition.settings
    if runner.fresh:
        return None
    for result in runner.store.scan(runner.sample.data, f"{slug(under_test.name)}/worst_case-*"):
        condition = result.identity.condition
        is_same = all(condition.settings.get(key) == value for key, value in wanted.items())
        is_thorough = condition.version < VERSION and not condition.settings.get("fast")
        was_in_doubt = result.details.flags or (result.details.audit and result.details.audit.repair)
        if is_same and is_thorough and not (under_test.model.users_code and was_in_doubt):
            as_then = replace(runner, batch_size=result.identity.batch_size or runner.batch_size)
            if found := as_then.find(
                Trial(under_test, condition, surrogates=trial.surrogates), under_test.preprocessing.crop
            ):
                return found
    return None


def _stage_counts(rows: pd.DataFrame, stages: list[str]) -> list[Stage]:
    counts, left = [], len(rows)
    for stage in stages:
        removed = int((rows["broken_by"] == stage).sum())
        left -= removed
        counts.append(Stage(stage, removed, left))
    return counts


def _compute_attack(probed: pd.DataFrame) -> ComputeAttack | None:
    if "clean_fixation" not in probed:
        return None

    def means(when: str) -> tuple[float, float | None]:
        macs = probed[f"{when}_macs"].mean()
        return float(probed[f"{when}_fixation"].mean()), None if np.isnan(macs) else float(macs) / 1e9

    return ComputeAttack(*means("clean"), *means("attacked"))
