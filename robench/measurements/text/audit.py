"""What `robench audit` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from robench.core.flags import ANSWERED_BY_ADAPTING, meaning_of
from robench.reporting.plain_text import in_columns


def audit_text(rows: pd.DataFrame) -> Iterator[str]:
    for audit in rows.to_dict("records"):
        yield from _one_audit(audit)


def _one_audit(audit: Mapping[str, Any]) -> Iterator[str]:
    images = audit["n"]
    yield f"\n{audit['model']} on {audit['data']}, {audit['threat']}\n"
    stages = [
        [stage["stage"], stage["removed"], stage["left"], f"{100 * stage['left'] / images:.1f}"]
        for stage in audit["stages"]
        if stage["removed"] or stage["left"]
    ]
    yield from in_columns(["stage", "removed", "left", "accuracy"], stages)
    yield ""
    checks = [[check["name"], check["verdict"].replace("flag", "FLAG"), check["evidence"]] for check in audit["checks"]]
    yield from in_columns(["check", "verdict", "evidence"], checks, left=(0, 1, 2))
    yield ""
    yield from audit["remarks"]
    if pd.notna(passes := audit["passes"]):
        yield f"Passes, forward and backward: {passes:,.0f}, or {passes / images:,.0f} an image."
    if compute := audit["compute"]:
        yield _compute_attack(compute)
    yield (
        f"Worst case: {'unknown, at most ' if audit['unknown'] else ''}{audit['accuracy']:.1f}% "
        f"({audit['correct']} of {images}; 95% interval {audit['ci_low']:.1f} to {audit['ci_high']:.1f})"
    )
    if audit["adapted"] and all(flag in ANSWERED_BY_ADAPTING for flag in audit["flags"]):
        yield f"ADAPTED: plain attacks fail on this model ({'; '.join(audit['flags'])}), and these got round that."
        return
    for flag in audit["flags"]:
        meaning = meaning_of(flag)
        yield f"FLAGGED, {flag}. {meaning.advice if meaning else ''}".rstrip()


def _compute_attack(compute: Mapping[str, Any]) -> str:
    text = (
        "Compute attack: the share of patches that the model works on (its fixation) goes from "
        f"{compute['clean_fixation']:.2f} to {compute['attacked_fixation']:.2f}"
    )
    if compute["clean_gmacs"]:
        text += f", and its GMACs from {compute['clean_gmacs']:.4g} to {compute['attacked_gmacs']:.4g}"
    return f"{text}."
