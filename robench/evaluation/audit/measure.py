"""An audit as a stored result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from robench.core.condition import Condition
from robench.core.files import slug
from robench.core.threat import Threat
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade
from robench.evaluation.audit.probes import curve_epsilons
from robench.evaluation.audit.schedule import Schedule
from robench.evaluation.audit.stages import Plan
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, for_thousands_of_steps, in_phases
from robench.evaluation.runner import Runner
from robench.evaluation.surrogates import find_surrogates, with_transfers
from robench.evaluation.trial import Assessor, Trial
from robench.results.audit_details import UNKNOWN, Audit, ComputeAttack, CurvePoint, Stage
from robench.results.store import Result

VERSION = 2
BY_THE_MARGIN = "the margin of the logits, which no scale saturates"


def measure_audit(
    runner: Runner, under_test: ModelUnderTest, threat: Threat, surrogates: Sequence[ModelUnderTest], fast: bool
) -> Result:
    sources = [other.model.info.digest for other in surrogates]
    settings = {"norm": threat.norm, "eps": threat.eps, "sources": sources, **({"fast": True} if fast else {})}
    changes = f"{threat.keyed}, fast" if fast else threat.keyed
    condition = Condition("audit", "worst_case", settings=settings, changes=changes, version=VERSION)
    trial = Trial(under_test, condition, surrogates=surrogates)
    for each in (under_test, *surrogates):
        each.prepare_gradients()
    if not fast and (earlier := _of_version_1(runner, trial)):
        return earlier
    runner = for_thousands_of_steps(runner, under_test)

    return in_phases(runner, trial, partial(_audit, trial, threat, fast))


def _audit(trial: Trial, threat: Threat, fast: bool, phases: Phases) -> tuple[pd.DataFrame, Assessor]:
    under_test = trial.under_test
    passes_before = under_test.classifier.passes
    surrogates = with_transfers(find_surrogates(phases.runner, under_test), trial.surrogates)
    passes_to_choose = under_test.classifier.passes - passes_before
    schedule = Schedule(phases, Cascade(Plan(surrogates, threat, fast), phases.runner.batch_size))
    self_check = schedule.run()

    rows = schedule.rows.assign(passes=schedule.rows["passes"] + passes_to_choose / len(schedule.rows))
    if "margin" in rows:
        rows["distance"] = schedule.relative_margins().where(rows["broken_by"] == SURVIVED, 0)
        rows = rows.drop(columns=["margin", "margin_removed"])
    checks = schedule.evidence.checks()
    flags = [check.name for check in checks if check.verdict == "flag"]
    unknown = schedule.evidence.is_unknown()
    what_worked = surrogates.adaptation or (BY_THE_MARGIN if "saturated logits" in flags else None)
    audit = Audit(
        threat=str(threat),
        clean_accuracy=100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
        stages=_stage_counts(rows, [MISCLASSIFIED, *schedule.stages]),
        checks=checks,
        curve=_curve(rows[rows["probed"]], curve_epsilons(threat, under_test.shape)),
        compute=_compute_attack(rows[rows["probed"]]),
        fast=fast,
        self_check=self_check,
        passes=round(rows["passes"].sum()),
        repair=None if unknown else what_worked,
        unknown=unknown,
    )
    if unknown:
        flags.append(UNKNOWN)
    return rows, lambda _, __, details: replace(details, audit=audit, flags=tuple(flags))


def _curve(probed: pd.DataFrame, bounds: Sequence[float]) -> list[CurvePoint]:
    columns = {0.0: "attacked"} | {eps: f"survives curve {index}" for index, eps in enumerate(bounds)}
    return [CurvePoint(eps, 100 * float(probed[column].mean())) for eps, column in columns.items()]


def _of_version_1(runner: Runner, trial: Trial) -> Result | None:
    """Such an audit ran AutoAttack on every survivor too, so it stands unless a repair might now do better."""
    under_test, wanted = trial.under_test, trial.condition.settings
    for result in (
        [] if runner.fresh else runner.store.scan(runner.sample.data, f"{slug(under_test.name)}/worst_case-*")
    ):
        condition, batch_size = result.identity.condition, result.identity.batch_size or runner.batch_size
        same = condition.version == 1 and all(condition.settings.get(key) == value for key, value in wanted.items())
        if same and not (under_test.model.users_code and result.details.flags):
            as_then = replace(runner, batch_size=batch_size)
            if found := as_then.find(Trial(under_test, condition), under_test.preprocessing.crop):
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
