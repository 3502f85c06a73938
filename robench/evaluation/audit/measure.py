"""An audit as a stored result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from robench.core.condition import Condition
from robench.core.threat import Threat
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, all_stages, guides_for, run_cascade
from robench.evaluation.audit.checks import run_checks
from robench.evaluation.audit.probes import PROBED_IMAGES, curve_epsilons, explained_by_gradient, probe
from robench.evaluation.runner import Runner
from robench.evaluation.subject import Subject
from robench.evaluation.trial import Batch, Trial
from robench.results.details import Audit, ComputeAttack, CurvePoint, Details, Stage
from robench.results.recorder import Rows
from robench.results.store import Result

VERSION = 1


def measure_audit(runner: Runner, subject: Subject, threat: Threat, surrogates: Sequence[Subject]) -> Result:
    for each in (subject, *surrogates):
        each.prepare_gradients()
    guides = guides_for(subject, surrogates)
    stages = all_stages(subject, threat, guides)
    probed_ids = set(runner.images.sample(min(PROBED_IMAGES, len(runner.images)), runner.seed).ids)
    epsilons = curve_epsilons(threat, subject.channels * math.prod(subject.size))

    def score(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
        images, probed = to_unit(batch.pixels), np.array([name in probed_ids for name in batch.ids])
        rows, worst = run_cascade(subject, threat, stages, images, batch.ids, batch.labels, batch.seed)
        rows["explained"] = explained_by_gradient(subject, images, worst, batch.labels, probed)
        yield trials[0], rows | probe(subject, threat, guides, images, batch.labels, probed, batch.seed)

    def assess(_: Trial, table: pa.Table, details: Details) -> Details:
        rows = table.to_pandas()
        probed = rows[rows["probed"]]
        checks = run_checks(rows, list(guides), len(epsilons), subject.traits)
        points = {0.0: "attacked"} | {eps: f"survives curve {index}" for index, eps in enumerate(epsilons)}
        audit = Audit(
            str(threat),
            100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
            _stage_counts(rows, [MISCLASSIFIED, *stages]),
            checks,
            [CurvePoint(eps, 100 * float(probed[column].mean())) for eps, column in points.items()],
            _compute_attack(probed),
        )
        return replace(details, audit=audit, flags=tuple(check.name for check in checks if check.verdict == "flag"))

    settings = {
        "norm": threat.norm,
        "eps": threat.eps,
        "stages": list(stages),
        "sources": [other.model.info.digest for other in surrogates],
    }
    trial = Trial(subject, Condition("audit", "worst_case", settings=settings, changes=str(threat), version=VERSION))
    return runner.run([trial], subject.preprocessing.crop, score, rescorer=_logit_ranges, assess=assess)[0]


def _logit_ranges(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
    """The one column that every image has from before it was attacked."""
    logits = trials[0].subject.run(to_unit(batch.pixels), batch.seed)[0]
    yield trials[0], {"logit_range": (logits.amax(dim=1) - logits.amin(dim=1)).cpu().numpy()}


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
