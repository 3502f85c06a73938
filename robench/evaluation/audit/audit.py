"""An audit as a stored result."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from robench.attacks.catalog import parse_eps
from robench.attacks.threat import Threat
from robench.core.errors import unknown
from robench.core.suites import NORMS
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, all_stages, guides_for, run_cascade
from robench.evaluation.audit.checks import run_checks
from robench.evaluation.audit.probes import PROBED_IMAGES, curve_epsilons, explained_by_gradient, probe
from robench.evaluation.runner import Batch, Job, Rows, Runner
from robench.evaluation.subject import Subject
from robench.results.record import Condition
from robench.results.store import Result

DEFAULT_EPS = {"linf": 4 / 255, "l2": 0.5}


def threat_model(norm: str, eps: float | str | None) -> Threat:
    if (norm := norm.lower()) not in NORMS:
        raise unknown("norm", norm, NORMS)
    return Threat(norm, DEFAULT_EPS[norm] if eps is None else parse_eps(eps, norm))


def measure_audit(runner: Runner, subject: Subject, threat: Threat, surrogates: Sequence[Subject]) -> Result:
    guides = guides_for(subject, surrogates)
    stages = all_stages(subject, threat, guides)
    probed_ids = set(runner.images.sample(min(PROBED_IMAGES, len(runner.images)), runner.seed).ids)
    epsilons = curve_epsilons(threat, subject.size)

    def score(batch: Batch, jobs: list[Job]) -> Iterator[tuple[Job, Rows]]:
        images, probed = to_unit(batch.pixels), np.array([name in probed_ids for name in batch.ids])
        rows, worst = run_cascade(subject, threat, stages, images, batch.ids, batch.labels, batch.seed)
        rows["explained"] = explained_by_gradient(subject, images, worst, batch.labels, probed)
        yield jobs[0], rows | probe(subject, threat, guides, images, batch.labels, probed, batch.seed)

    def assess(_: Job, table: pa.Table) -> dict[str, Any]:
        rows = table.to_pandas()
        probed = rows[rows["probed"]]
        checks = run_checks(rows, list(guides), len(epsilons), subject.deterministic, subject.returns_probabilities)
        points = {0.0: "attacked"} | {eps: f"survives curve {index}" for index, eps in enumerate(epsilons)}
        return {
            "flags": [check.name for check in checks if check.verdict == "flag"],
            "threat": str(threat),
            "clean_accuracy": 100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
            "stages": _stage_counts(rows, [MISCLASSIFIED, *stages]),
            "checks": [asdict(check) for check in checks],
            "curve": [{"eps": eps, "accuracy": 100 * float(probed[column].mean())} for eps, column in points.items()],
            "compute": _compute_summary(probed),
        }

    settings = asdict(threat) | {"stages": list(stages), "sources": [other.model.info.digest for other in surrogates]}
    job = Job(subject, Condition("audit", "worst_case", settings=settings, changes=str(threat)))
    return runner.run([job], subject.model.preprocessing.crop, score, assess=assess)[0]


def _stage_counts(rows: pd.DataFrame, stages: list[str]) -> list[dict[str, Any]]:
    counts, left = [], len(rows)
    for stage in stages:
        removed = int((rows["broken_by"] == stage).sum())
        left -= removed
        counts.append({"stage": stage, "removed": removed, "left": left})
    return counts


def _compute_summary(probed: pd.DataFrame) -> dict[str, float | None] | None:
    if "clean_fixation" not in probed:
        return None
    summary: dict[str, float | None] = {}
    for when in ("clean", "attacked"):
        macs = probed[f"{when}_macs"].mean()
        summary[f"{when}_fixation"] = float(probed[f"{when}_fixation"].mean())
        summary[f"{when}_gmacs"] = None if np.isnan(macs) else float(macs) / 1e9
    return summary
