"""A worst case is the worst that is known: every stored misclassification inside its threat counts against it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from robench.core.condition import Condition
from robench.core.errors import some
from robench.core.flags import ANSWERED_BY_ADAPTING, Stage
from robench.core.keywords import LARGEST_SIDE, group_by
from robench.core.threat import UNION, Shape, Threat
from robench.results.store import Result


def threat_of(result: Result) -> Threat:
    settings = result.identity.condition.settings
    return Threat(settings["norm"], settings["eps"])


def image_shape(result: Result) -> Shape:
    """At its largest, since a threat then never seems to lie inside another when it does not."""
    return 3, *result.identity.preprocessing.get("size", (LARGEST_SIDE, LARGEST_SIDE))


def is_random(result: Result) -> bool:
    return "random outputs" in result.details.flags


def lowered_by_others(audit: Result, others: Sequence[Result]) -> Result:
    """Return the audit, with each image that any of the model's `others` has broken inside its threat."""
    if (threat := bound_of(audit)) is None:
        return audit
    columns = audit.columns("correct", "broken_by")
    correct = columns["correct"]
    broken_by = columns.get("broken_by", np.full(len(correct), "")).astype(object)
    stages, culprits = [], []
    for other in others:
        if other.identity.key == audit.identity.key or other.details.skipped_because or not _same_task(audit, other):
            continue
        misclassified = misclassified_within(other, threat)
        if misclassified is None or (survives := _survivors(audit, correct, other, misclassified)) is None:
            continue
        stage = f"stored {other.identity.condition.label}"
        broken_by = np.where(survives, "", np.where(correct, stage, broken_by))
        stages.append(Stage(stage, removed=int(correct.sum() - survives.sum()), left=int(survives.sum())))
        culprits.append(other)
        correct = survives
    if not culprits:
        return audit
    details = audit.details
    if details.audit:
        details = replace(details, audit=replace(details.audit, stages=[*details.audit.stages, *stages]))
    revised = {"correct": correct, "broken_by": broken_by}
    return replace(audit, details=details, revised_columns=revised, revised_by=tuple(culprits))


def misclassified_within(result: Result, threat: Threat) -> np.ndarray | None:
    """For each image, whether `result` found a misclassified version of it inside `threat`. None if it cannot tell."""
    own = bound_of(result)
    if own and threat.contains(own, image_shape(result)):
        return ~result.columns("correct")["correct"]
    distances = _distances(result, threat.norm)  # an attack with a wider bound may have used little of it
    return None if distances is None else distances <= threat.eps


def bound_of(result: Result) -> Threat | None:
    """The threat that an attack or an audit kept to."""
    settings = result.identity.condition.settings
    norm = settings.get("norm") if result.is_audit else result.details.norm
    return Threat(norm, settings["eps"]) if norm and "eps" in settings else None


def _distances(result: Result, norm: str) -> np.ndarray | None:
    """How far from each image an attack or a radius found a misclassified one. It is infinite where they found none."""
    if is_random(result):  # its radii are those of its averaged outputs, which is another classifier
        return None
    if result.details.radii:
        return result.columns("radius")["radius"] if result.identity.condition.settings["norm"] == norm else None
    if result.identity.condition.kind == "attack" and norm in (columns := result.columns("correct", norm)):
        return np.where(columns["correct"], np.inf, columns[norm])
    return None


def smallest_breaks(result: Result, norm: str, others: Sequence[Result]) -> np.ndarray:
    """For each image of `result`, the least bound within which any of the `others` on its model has broken it."""
    images = pd.Index(result.columns("image").get("image", ()))
    smallest = np.full(result.identity.sample.count, np.inf)
    for other in others:
        if other.identity.model != result.identity.model or other.details.skipped_because or is_random(other):
            continue
        if not other.measurement.adversarial or not _same_task(result, other):
            continue
        found = _distances(other, norm)
        if (bound := bound_of(other)) and bound.norm == norm:
            columns = other.columns("correct", "broken_by")
            within = np.where(columns["correct"], np.inf, np.where(columns.get("broken_by") == "clean", 0, bound.eps))
            found = within if found is None else np.minimum(found, within)
        if found is not None and other.identity.sample.digest != result.identity.sample.digest:
            found = pd.Series(found, other.columns("image")["image"]).reindex(images, fill_value=np.inf).to_numpy()
        smallest = smallest if found is None else np.minimum(smallest, found)
    return smallest


def _survivors(audit: Result, correct: np.ndarray, other: Result, misclassified: np.ndarray) -> np.ndarray | None:
    """Which of the audit's images are left once `other` counts too. None if that is no fewer."""
    same_sample = other.identity.sample.digest == audit.identity.sample.digest
    if is_random(audit):
        # Each record is one draw, and an image is not broken because one of several draws was wrong.
        survives = ~misclassified if same_sample else correct
    elif same_sample:
        survives = correct & ~misclassified
    else:
        broken_images = other.columns("image")["image"][misclassified]
        survives = correct & ~pd.Index(audit.columns("image")["image"]).isin(broken_images)
    return survives if survives.sum() < correct.sum() else None


def _same_task(first: Result, second: Result) -> bool:
    """Whether an image of one name reaches the model as the same pixels in both, and among the same classes."""
    if not first.identity.same_input_as(second.identity) or first.identity.restricted != second.identity.restricted:
        return False
    if first.identity.sample.digest == second.identity.sample.digest:
        return True
    editions = {result.details.data_state and result.details.data_state.edition for result in (first, second)}
    return len(editions) == 1 and None not in editions


def unions(audits: Sequence[Result]) -> list[Result]:
    """For each sample that one model was audited on under several threats, the images that survive them all."""

    def task(audit: Result) -> object:
        identity = audit.identity
        return identity.sample, identity.seed, identity.precision, identity.outputs, identity.restricted

    groups = group_by(filter(bound_of, audits), task).values()
    return [_union(same) for same in groups if len({threat_of(audit) for audit in same}) > 1]


def _union(audits: Sequence[Result]) -> Result:
    threats = sorted({threat_of(audit) for audit in audits}, key=lambda threat: (threat.norm, threat.eps))
    thorough = {threat_of(audit) for audit in audits if not audit.identity.condition.settings.get("fast")}
    has_fast_part = thorough != set(threats)
    condition = Condition(
        kind="audit",
        name="worst_case",
        settings={UNION: [str(threat) for threat in threats], "norms": len({threat.norm for threat in threats})},
        changes=f"{UNION} of {', '.join(threat.keyed for threat in threats[:-1])} and {threats[-1].keyed}"
        + (", fast" if has_fast_part else ""),
    )
    columns = [audit.columns("correct", "share_correct") for audit in audits]
    outcomes = np.array([each["correct"] for each in columns])
    if all("share_correct" in each for each in columns):  # of a random model: each image under its worst threat
        worst = np.argmin([each["share_correct"] for each in columns], axis=0)
        correct = outcomes[worst, np.arange(outcomes.shape[1])]
    else:
        correct = outcomes.all(axis=0)
    flags = tuple(dict.fromkeys(flag for audit in audits for flag in audit.details.flags))
    first = audits[0]
    return replace(
        first,
        identity=replace(first.identity, condition=condition),
        details=replace(first.details, audit=None, flags=flags),
        revised_columns={**first.revised_columns, "correct": correct},
        revised_by=tuple(audits),
        is_derived=True,
    )


def revision_note(result: Result) -> str:
    """For a worst case that other results have lowered: which did so."""
    audits = result.revised_by if result.is_derived else [result]
    labels = dict.fromkeys(other.identity.condition.label for audit in audits for other in audit.revised_by)
    return f"lowered by the stored {some(labels, 6)}" if labels else ""


def audit_remarks(result: Result) -> list[str]:
    remarks = result.details.audit.remarks if result.details.audit else []
    return [*remarks, f"The worst case is {note}."] if (note := revision_note(result)) else remarks


def has_answered(result: Result, flag: str) -> bool:
    """Whether it got round what this flag of it says, as an audit does through a surrogate that works."""
    if result.is_derived:
        return all(has_answered(each, flag) for each in result.revised_by if flag in each.details.flags)
    return flag in ANSWERED_BY_ADAPTING and bool(result.details.audit and result.details.audit.is_adapted)


def all_answered(flags: Sequence[str], sources: Sequence[Result]) -> bool:
    """Whether there are flags, and every one of `sources` that has one of them got round it."""
    for flag in flags:
        raised_by = [result for result in sources if flag in result.details.flags]
        if not raised_by or not all(has_answered(result, flag) for result in raised_by):
            return False
    return bool(flags)
