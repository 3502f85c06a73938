"""An audit as a stored result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from robench.core.condition import Condition
from robench.core.files import slug
from robench.core.threat import Threat
from robench.evaluation.audit.cascade import MISCLASSIFIED, Cascade, transfer_leads
from robench.evaluation.audit.checks import is_unknown
from robench.evaluation.audit.course import Course
from robench.evaluation.audit.probes import curve_epsilons
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, for_thousands_of_steps, in_phases
from robench.evaluation.runner import Runner
from robench.evaluation.surrogates import find_surrogates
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

    def work(phases: Phases) -> tuple[pd.DataFrame, Assessor]:
        runner = phases.runner
        before, guides = under_test.classifier.passes, find_surrogates(runner, under_test)
        choosing = under_test.classifier.passes - before
        course = Course(phases, Cascade(guides, threat, runner.batch_size, fast), transfer_leads(surrogates))
        self_check = course.self_check() if fast and not course.is_random else None
        if not fast and not course.is_random:
            course.autoattack(course.survivors())
        rows, checks = course.rows.drop(columns=["scale", "square_lead"]), course.checks()
        rows["passes"] += choosing / len(rows)
        flags, probed = [check.name for check in checks if check.verdict == "flag"], rows[rows["probed"]]
        points = {0.0: "attacked"} | {
            eps: f"survives curve {index}" for index, eps in enumerate(curve_epsilons(threat, under_test.values))
        }
        unknown = is_unknown(rows)
        audit = Audit(
            str(threat),
            100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
            _stage_counts(rows, [MISCLASSIFIED, *course.stages]),
            checks,
            [CurvePoint(eps, 100 * float(probed[column].mean())) for eps, column in points.items()],
            _compute_attack(probed),
            fast=fast,
            self_check=self_check,
            passes=round(rows["passes"].sum()),
            repair=None if unknown else guides.adaptation or (BY_THE_MARGIN if "saturated logits" in flags else None),
            unknown=unknown,
        )
        return rows, lambda _, __, details: replace(details, audit=audit, flags=(*flags, *[UNKNOWN] * unknown))

    return in_phases(runner, trial, work)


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
