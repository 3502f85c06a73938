"""Stored results by model, data set, condition or key."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from robench.core.errors import unknown
from robench.core.workspace import PathLike, Workspace
from robench.results.selector import ConditionSelector
from robench.results.store import Result
from robench.results.stored_results import StoredResults, measured_on, read_named_sets, results_of
from robench.results.summary import inherited_flags, summarize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    results: list[Result]
    stored_sets: list[StoredResults]
    """That they come from."""

    def frame(self) -> pd.DataFrame:
        outdated = {key: reason for stored_set in self.stored_sets for key, reason in stored_set.outdated.items()}
        audited, rows = {stored_set.data: inherited_flags(stored_set.current) for stored_set in self.stored_sets}, []
        for result in self.results:
            identity, made = result.identity, result.details.provenance
            summary = summarize(result, audited[identity.sample.data])[0]
            if reason := outdated.get(identity.key):
                summary.flags.append(f"outdated: {reason}")
            rows.append(
                vars(summary)
                | {"label": identity.condition.label, "eval_seed": identity.seed, "precision": identity.precision}
                | {"created": made.created, "device": made.device, "command": made.command, "file": str(result.source)}
            )
        return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float}) if rows else pd.DataFrame()

    def delete(self) -> None:
        for result in self.results:
            Path(str(result.source)).unlink(missing_ok=True)


def find_results(
    workspace: Workspace,
    models: Sequence[str] = (),
    data: Sequence[PathLike] = (),
    conditions: Sequence[str] = (),
    keys: Sequence[str] = (),
    *,
    current: bool = False,
) -> Found:
    """Those that pass every filter. A name that matches no result at all is an error."""
    stored_sets = read_named_sets(workspace, data)
    for problem in (problem for stored_set in stored_sets for problem in stored_set.problems):
        log.warning("%s", problem)
    everything = [
        result
        for stored_set in stored_sets
        for result in (stored_set.current if current else stored_set.results)
        if not data or any(measured_on(each, result, stored_set.places) for each in data)
    ]
    models = list(map(workspace.places(remember=False).shareable, models))
    passing = [
        _passing(everything, models, "measured model", results_of, lambda r: r.identity.model.run.configuration),
        _passing(everything, conditions, "measured condition", _under, lambda r: r.identity.condition.name),
        _passing(everything, keys, "key", _with_key, lambda r: r.identity.key),
    ]
    return Found([result for result in everything if all(result.identity.key in each for each in passing)], stored_sets)


def _under(condition: str, results: Iterable[Result]) -> list[Result]:
    wanted = ConditionSelector.parse(condition)
    found = [result for result in results if wanted.matches(result.identity.condition)]
    # A plug-in attack may have the name of a family of corruptions, and is then meant alone.
    return [result for result in found if result.identity.condition.name == wanted.name] or found


def _with_key(key: str, results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.identity.key == key]


def _passing(
    results: list[Result],
    names: Sequence[str],
    kind: str,
    matching: Callable[[str, list[Result]], list[Result]],
    name_of: Callable[[Result], str],
) -> set[str]:
    kept = [] if names else results
    for name in names if results else ():
        if not (found := matching(name, results)):
            raise unknown(kind, name, sorted(set(map(name_of, results))))
        kept += found
    return {result.identity.key for result in kept}
