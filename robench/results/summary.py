"""One row per result."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from robench.core.files import slug
from robench.results.statistics import interval
from robench.results.store import Result, Store


def audit_flags(results: Iterable[Result]) -> dict[str, list[str]]:
    """What audits found wrong with each model, by its digest. That taints every attack on it."""
    flags: dict[str, list[str]] = {}
    for result in results:
        if result.identity.condition.kind == "audit":
            digest = result.identity.model.digest
            flags[digest] = list(dict.fromkeys([*flags.get(digest, []), *result.details.flags]))
    return flags


def flags_of(result: Result, audited: dict[str, list[str]]) -> list[str]:
    identity = result.identity
    inherited = audited.get(identity.model.digest, []) if identity.condition.kind == "attack" else []
    return [*result.details.flags] + [f"audit: {flag}" for flag in inherited if flag not in result.details.flags]


def summary_row(result: Result, columns: dict[str, np.ndarray], flags: list[str]) -> dict[str, Any]:
    identity, correct = result.identity, columns["correct"]
    low, high = interval(correct) if len(correct) else (None, None)
    return {
        "model": identity.model.name,
        "data": identity.sample.data,
        "condition": identity.condition.name,
        "severity": identity.condition.severity,
        "n": len(correct),
        "correct": int(correct.sum()),
        "accuracy": 100 * int(correct.sum()) / len(correct) if len(correct) else None,
        "ci_low": low,
        "ci_high": high,
        "gmacs": float(columns["macs"].mean()) / 1e9 if "macs" in columns else None,
        "fixation": float(columns["fixation"].mean()) if "fixation" in columns else None,
        "flags": flags,
        "kind": identity.condition.kind,
        "variant": identity.condition.variant,
        "changes": identity.condition.changes,
        "settings": identity.condition.settings,
        "classes": identity.sample.classes,
        "outputs": identity.outputs,
        "unreadable": identity.sample.skipped,
        "skipped_because": result.details.skipped_because,
        "key": identity.key,
    }


def summarize(results: Sequence[Result], store: Store) -> pd.DataFrame:
    places = {(r.identity.sample.data, r.identity.model.name) for r in results if r.identity.condition.kind == "attack"}
    audited = audit_flags(found for data, name in places for found in store.scan(data, f"{slug(name)}/worst_case-*"))
    rows = [
        summary_row(result, result.columns("correct", "macs", "fixation"), flags_of(result, audited))
        | (asdict(result.details.audit) if result.details.audit else {})
        for result in results
    ]
    return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float, "gmacs": float, "fixation": float})
