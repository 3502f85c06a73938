"""Stored results by model, data set, condition or key."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from robench.core.errors import unknown
from robench.core.workspace import PathLike, Workspace
from robench.results.measurement import Measurement
from robench.results.metric import METRICS
from robench.results.old_formats import request_of
from robench.results.selector import ConditionSelector
from robench.results.store import Result
from robench.results.stored_results import StoredResults, measured_on, read_sets, results_of
from robench.results.summary import FlagFinder, summarize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    results: list[Result]
    stored_sets: list[StoredResults]
    """That they come from."""

    def frame(self) -> pd.DataFrame:
        """One row for each result, with how and when it was measured."""
        outdated = {key: reason for stored_set in self.stored_sets for key, reason in stored_set.outdated.items()}
        finders = {stored_set.data: FlagFinder(stored_set.current) for stored_set in self.stored_sets}
        rows = []
        for result in self.results:
            identity, made = result.identity, result.details.provenance
            summary = summarize(result, finders[identity.sample.data].flags_of(result))
            request = request_of(identity, result.details, self.stored_sets[0].places)
            command = "" if request.obstacle else request.lines[-1]
            if reason := outdated.get(identity.key):
                summary.flags.append(f"outdated: {reason}")
            rows.append(
                vars(summary)
                | {"label": identity.condition.label, "eval_seed": identity.seed, "precision": identity.precision}
                | {"created": made.created, "device": made.device, "command": command, "file": str(result.file)}
                | {"value": _value_in_words(result), "method": result.measurement.method(result)}
            )
        return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float}) if rows else pd.DataFrame()

    def delete(self) -> None:
        for result in self.results:
            if result.file:
                result.file.unlink(missing_ok=True)


def _value_in_words(result: Result) -> str:
    """In its measurement's own metric, which is named unless it is the accuracy."""
    metric = METRICS[result.measurement.metric]
    if not metric.applies_to(result.measurement) or (score := metric.score(result)) is None:
        return ""
    value = (
        metric.number_format(result.identity.condition.settings.get("norm"), score.value).mean(score.value)
        + metric.unit
    )
    return value if metric.name == Measurement.metric else f"{metric.title.lower()} {value}"


def find_results(
    workspace: Workspace,
    models: Sequence[str] = (),
    data: Sequence[PathLike] = (),
    conditions: Sequence[str] = (),
    keys: Sequence[str] = (),
    *,
    current: bool = False,
) -> Listing:
    """List the stored results that pass every filter. A name that matches no result at all is an error."""
    stored_sets = read_sets(workspace, data)
    for problem in (problem for stored_set in stored_sets for problem in stored_set.problems):
        log.warning("%s", problem)
    everything = [
        result
        for stored_set in stored_sets
        for result in (stored_set.current if current else stored_set.results)
        if not result.is_derived and (not data or any(measured_on(each, result, stored_set.places) for each in data))
    ]
    models = list(map(workspace.places(remember=False).shareable, models))
    passing = [
        _passing(everything, models, "measured model", results_of, lambda r: r.identity.model.run.configuration),
        _passing(everything, conditions, "measured condition", _under, lambda r: r.identity.condition.name),
        _passing(everything, keys, "key", _with_key, lambda r: r.identity.key),
    ]
    return Listing(
        [result for result in everything if all(result.identity.key in each for each in passing)], stored_sets
    )


def _under(condition: str, results: Iterable[Result]) -> list[Result]:
    selector = ConditionSelector.parse(condition)
    found = [result for result in results if selector.matches(result.identity.condition)]
    # A plug-in attack may have the name of a family of corruptions, and is then meant alone.
    return [result for result in found if result.identity.condition.name == selector.name] or found


def _with_key(key: str, results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.identity.key == key]


def _passing(
    results: list[Result],
    names: Sequence[str],
    kind: str,
    matching: Callable[[str, list[Result]], list[Result]],
    name_of: Callable[[Result], str],
) -> set[str]:
    """The keys of the results that match any of `names`. With no names, all."""
    kept = [] if names else results
    for name in names if results else ():
        if not (found := matching(name, results)):
            raise unknown(kind, name, sorted(set(map(name_of, results))))
        kept += found
    return {result.identity.key for result in kept}
