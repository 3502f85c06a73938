"""Which stored results a change to their files, a later measurement or a correction has outdated."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache

from robench.core.grouping import group_by
from robench.core.hashing import digest, files_digest
from robench.results.corrections import correction_of
from robench.results.inputs import DATA_CHANGED, Inputs
from robench.results.store import Result


def newest(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.last_used)


def outdated(results: list[Result], files: Inputs) -> dict[str, str]:
    """The reason for each such result, by its key."""
    reasons = {result.identity.key: reason for result in results if (reason := correction_of(result))}
    for rule in RULES:
        current = [result for result in results if result.identity.key not in reasons]
        for scope, group in group_by(current, rule.scope).items():
            if scope is not None:
                latest = rule.version(newest(group))
                reasons |= {result.identity.key: rule.reason for result in group if rule.version(result) != latest}
    # Last, so that an older model of the same name does not come back in place of one whose files have changed.
    digest_of = cache(files_digest)
    for result in results:
        state = result.details.data_state
        if changed := files.changed(result.details.inputs):
            reasons.setdefault(result.identity.key, changed.change)
        elif state and state.paths and all(map(os.path.exists, state.paths)) and digest_of(state.paths) != state.files:
            reasons.setdefault(result.identity.key, DATA_CHANGED)
    return reasons


@dataclass(frozen=True)
class Rule:
    """Within each scope, only the version that was used last is current. A scope of None is exempt."""

    scope: Callable[[Result], Hashable]
    version: Callable[[Result], Hashable]
    reason: str


def _sampling(result: Result) -> Hashable:
    """Results that were sampled in one way from one data set have the same images."""
    identity, sample = result.identity, result.identity.sample
    asked = sample.count + sample.skipped
    cell = (identity.condition.label, identity.condition.variant) if "files" in identity.condition.settings else None
    return cell, asked, identity.seed if asked < sample.available else None


def _edition(result: Result) -> str | None:
    return result.details.data_state.edition if result.details.data_state else None


def _is_of_files(result: Result) -> bool:
    return result.details.provenance.data is not None and "files" not in result.identity.condition.settings


RULES = (
    Rule(
        lambda r: _is_of_files(r) or None,
        lambda r: (r.identity.sample.available, r.identity.sample.classes),
        DATA_CHANGED,
    ),
    Rule(lambda r: bool(_edition(r)) or None, _edition, DATA_CHANGED),
    Rule(_sampling, lambda r: (r.identity.sample.digest, r.identity.condition.settings.get("files")), DATA_CHANGED),
    Rule(
        lambda r: r.identity.model.name,
        lambda r: r.identity.model,
        "its name has stood for other weights or preprocessing since; `name=` keeps models apart",
    ),
    Rule(
        lambda r: (
            r.identity.model,
            r.identity.condition.kind == "corruption",
            r.identity.condition.variant if r.identity.condition.kind == "corruption" else None,
        ),
        lambda r: digest(r.identity.preprocessing),
        "the images have reached the model in another way since",
    ),
    Rule(
        lambda r: r.identity.condition.settings.get("source_digest") and r.identity.condition.settings["source"],
        lambda r: r.identity.condition.settings["source_digest"],
        "the model that the attack was made on has changed since",
    ),
    Rule(
        lambda r: (
            (r.identity.condition.kind, r.identity.condition.name) if "code" in r.identity.condition.settings else None
        ),
        lambda r: r.identity.condition.settings["code"],
        "the plug-in has changed since",
    ),
)
