"""One row per result."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.results.audit_details import UNKNOWN
from robench.results.corrections import correction_of
from robench.results.grid import Config, Entry, Grid, key_of
from robench.results.identity import Identity
from robench.results.label_checks import collapse_flags, label_flags
from robench.results.radii import summarize_radii
from robench.results.statistics import interval
from robench.results.store import Result, Store

BEYOND_REPAIR = (UNKNOWN, "black-box beats white-box")


@dataclass(frozen=True)
class Summary:
    model: str
    data: str
    condition: str
    severity: int | None
    n: int
    correct: int
    accuracy: float | None
    ci_low: float | None
    ci_high: float | None
    gmacs: float | None
    fixation: float | None
    flags: list[str]
    kind: str
    variant: str | None
    changes: str
    settings: Settings
    classes: int
    outputs: int
    unreadable: int
    skipped_because: str | None
    key: str
    preprocessing: Settings


def inherited_flags(results: Iterable[Result]) -> dict[object, list[str]]:
    """What taints other results: what an audit found, by the model's digest, and what its clean predictions show,
    by that and the images."""
    flags: dict[object, list[str]] = {}
    for result in results:
        identity = result.identity
        if identity.condition.kind == "audit":
            digest = identity.model.digest
            flags[digest] = list(dict.fromkeys([*flags.get(digest, []), *result.details.flags]))
        elif identity.condition.kind == "clean" or identity.condition.severity == 0:
            with suppress(RobenchError):  # a damaged file is reported where it is read for its own sake
                flags[_same_predictions(identity)] = _label_flags(result)
    return flags


def _same_predictions(identity: Identity) -> tuple[object, ...]:
    return identity.model.digest, identity.sample.digest, identity.outputs, identity.condition.kind == "corruption"


def summarize(result: Result, audited: Mapping[object, list[str]]) -> tuple[Summary, np.ndarray]:
    """Its row, and whether each image was right."""
    identity, condition, columns = (
        result.identity,
        result.identity.condition,
        result.columns("correct", "macs", "fixation"),
    )
    correct, flags = columns["correct"], list(result.details.flags)
    if condition.kind == "attack":
        flags += [f"audit: {flag}" for flag in audited.get(identity.model.digest, []) if flag not in flags]
    elif condition.kind == "radius" and (doubts := audited.get(identity.model.digest, [])):
        # With adaptive gradients, only what defeated those too is a doubt.
        doubts = [flag for flag in doubts if condition.settings["own_gradients"] or flag in BEYOND_REPAIR]
        flags += [f"audit: {flag}" for flag in doubts if flag not in flags]
    if condition.kind != "attack" and not condition.severity:
        flags += _label_flags(result)
    else:
        flags += audited.get(_same_predictions(identity), [])
    low, high = interval(correct) if len(correct) else (None, None)
    summary = Summary(
        model=identity.model.name,
        data=identity.sample.data,
        condition=condition.name,
        severity=condition.severity,
        n=len(correct),
        correct=int(correct.sum()),
        accuracy=100 * int(correct.sum()) / len(correct) if len(correct) else None,
        ci_low=low,
        ci_high=high,
        gmacs=float(columns["macs"].mean()) / 1e9 if "macs" in columns else None,
        fixation=float(columns["fixation"].mean()) if "fixation" in columns else None,
        flags=flags,
        kind=condition.kind,
        variant=condition.variant,
        changes=condition.shown_changes,
        settings=condition.settings,
        classes=identity.sample.classes,
        outputs=identity.outputs,
        unreadable=identity.sample.skipped,
        skipped_because=result.details.skipped_because,
        key=identity.key,
        preprocessing=json.loads(json.dumps(identity.preprocessing)),  # the same whether it was stored or not
    )
    return summary, correct


def _label_flags(result: Result) -> list[str]:
    columns = result.columns("label", "prediction", "broken_by")
    if "label" not in columns or result.identity.model.tinted:  # falling to chance is what the shortcut test shows
        return []
    labels, predictions = columns["label"].astype(int), columns["prediction"].astype(int)
    if "broken_by" in columns:  # an audit keeps the clean prediction only where that was wrong
        predictions = np.where(columns["broken_by"] == "clean", predictions, labels)
    return label_flags(labels, predictions, result.identity.outputs) + collapse_flags(labels, predictions)


def summary_frame(results: Sequence[Result], store: Store) -> pd.DataFrame:
    places = {
        (r.identity.sample.data, r.identity.model.name)
        for r in results
        if r.identity.condition.kind in ("attack", "radius")
    }
    audits = [found for data, name in places for found in store.scan(data, f"{slug(name)}/worst_case-*")]
    audited = inherited_flags([*(audit for audit in audits if not correction_of(audit)), *results])
    rows = [vars(summarize(result, audited)[0]) | _particulars(result) for result in results]
    return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float, "gmacs": float, "fixation": float})


def _particulars(result: Result) -> dict[str, object]:
    if audit := result.details.audit:
        return asdict(audit) | {"remarks": audit.remarks}
    if result.identity.condition.settings.get("targeted"):
        columns = result.columns("prediction", "target")
        return {"target_success": 100 * float((columns["prediction"] == columns["target"]).mean())}
    return asdict(summarize_radii(result)) if result.details.radii else {}


def grid_of(frame: pd.DataFrame) -> Grid:
    """One measurement's rows, to be averaged as a report averages them. Each run is a configuration."""
    grid = Grid(frame["data"].iloc[0])
    for row in frame.itertuples():
        condition = Condition(
            row.kind, row.condition, None if pd.isna(row.severity) else row.severity, changes=row.changes
        )
        grid.put(
            Config(row.model), None, key_of(condition), Entry(row.accuracy if row.n else None, flags=tuple(row.flags))
        )
    return grid
