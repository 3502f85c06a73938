"""Requirements on results, for a pipeline to act on.

A gate runs over the cells that were asked for. One that is missing, or whose number cannot be trusted, fails.
"""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import pandas as pd

from robench.core.commands import Call
from robench.core.condition import CLEAN, CORRUPTION_SUITE, SEVERITIES
from robench.core.errors import GateFailed, RobenchError, some
from robench.core.files import slug
from robench.core.flags import ANSWERED_BY_ADAPTING, UNKNOWN, plain_flag
from robench.results.current import StoredResults
from robench.results.measurement import Measurement, UnloadedMeasurement, measurement_of
from robench.results.metric import Metric
from robench.results.paired_tests import Comparison, is_comparable
from robench.results.store import Result
from robench.results.summary import condition_of
from robench.results.worst_case import all_answered

log = logging.getLogger(__name__)

FAILURES_NAMED = 3


@dataclass(frozen=True)
class Gate:
    least_accuracy: float | None
    """In percent."""
    allows_flags: bool

    @classmethod
    def parse(cls, fail_under: float | str | None, fail_on_flag: bool | None) -> Self:
        return cls(None if fail_under is None else _percent(fail_under), not fail_on_flag)

    def enforce(self, rows: pd.DataFrame, request: Call) -> None:
        """Raise GateFailed unless a measurement has a row for all that `request` asks, and every row passes."""
        if self.least_accuracy is None and self.allows_flags:
            return
        failures = [
            f"{row.model}, {condition_of(row).label}: {reason}"
            for row in rows.itertuples()
            if (reason := self._failure(row))
        ]
        if absent := _absent_cells(rows, request):
            failures.append(f"The data lacks {some(absent)}, so name the corruptions that it has")
        if failures:
            raise GateFailed(f"The gate failed. {_first_few(failures)}.", rows)
        required = ["no flag"] * (not self.allows_flags)
        if self.least_accuracy is not None:
            name = measurement_of(rows["kind"].iloc[-1]).accuracy_means
            required.insert(0, f"{name} of at least {self.least_accuracy:g}%")
        log.info("The gate passed: %s in every row.", " and ".join(required))

    def _failure(self, row: Any) -> str | None:
        measurement = measurement_of(row.kind)
        if pd.notna(row.skipped_because):
            return f"it was skipped, as {row.skipped_because}"
        if self.least_accuracy is not None and not row.accuracy >= self.least_accuracy:
            name = measurement.accuracy_means
            return f"{name} {row.accuracy:.4g}% ({row.correct} of {row.n}) is under {self.least_accuracy:g}%"
        if doubt := _doubt(row.flags, measurement, getattr(row, "adapted", False) is True):
            return doubt
        return f"it is flagged ({some(row.flags, 1)})" if row.flags and not self.allows_flags else None


def _doubt(flags: Sequence[str], measurement: Measurement, is_adapted: bool) -> str | None:
    """Why a number cannot be trusted. That plain attacks fail on a model matters only for the number that they gave."""
    harmless = ANSWERED_BY_ADAPTING if is_adapted or not measurement.adversarial else ()
    doubts = [flag for flag in map(plain_flag, flags) if flag not in harmless]
    if UNKNOWN in doubts:
        return "the worst case is unknown"
    return f"it is flagged, and cannot be trusted ({some(doubts, 1)})" if doubts else None


def _absent_cells(rows: pd.DataFrame, request: Call) -> list[str]:
    """Of all the corruptions, a set that is corrupted already may have only some."""
    if request.words[0] != "corrupt" or "--all" not in request.words:
        return []
    measured = set(zip(rows["condition"], rows["severity"], strict=True))
    asked = product(CORRUPTION_SUITE, request.flags.get("severities", SEVERITIES))
    return [f"{name} {severity}" for name, severity in asked if (name, severity) not in measured]


def _first_few(failures: Sequence[str]) -> str:
    rest = len(failures) - FAILURES_NAMED
    return "; ".join(failures[:FAILURES_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def _percent(given: float | str) -> float:
    text = str(given).strip()
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise RobenchError(f"`fail_under=` takes an accuracy in percent, from 0 to 100, and not {given!r}.")
    if 0 < percent < 1 and not text.endswith("%"):
        # Taken as it stands, a fraction would let nearly every model pass.
        raise RobenchError(f"`fail_under=` is in percent. Write {100 * percent:g}, or '{text}%' if that is meant.")
    return percent


def require_no_worse(
    comparisons: Sequence[Comparison], gaps: Sequence[str], new: str, old: str, rows: pd.DataFrame
) -> None:
    """Raise GateFailed if `new`, the first, is significantly worse anywhere. `gaps` are the cells without a test."""
    failures = []
    for comparison in comparisons:
        test = comparison.test
        if test.metric.higher_is_better is None:
            raise RobenchError(
                f"`fail_if_worse=True` needs to know whether a higher {test.metric.name} is better. "
                "Register the metric with higher_is_better."
            )
        doubts = (
            f"{comparison.name} of {result.identity.model.name}: {doubt}"
            for entry in (*test.first.entries, *test.second.entries)
            if (result := entry.result) and (doubt := _doubt(entry.flags, result.measurement, _is_adapted(result)))
        )
        if test.is_significant and not test.first_leads:
            failures.append(f"{comparison.name}: {test.overall.mean:+.3g} (adjusted p = {test.p:.2g})")
        elif doubt := next(doubts, None):
            failures.append(doubt)
    if failures or gaps:
        advice = "\nMeasure both alike, or take what should not count out with `robench results rm`." if gaps else ""
        raise GateFailed(f"The gate failed: {new} against {old}. {_first_few([*failures, *gaps])}.{advice}", rows)
    log.info("The gate passed: %s is significantly worse than %s in none of %d rows.", new, old, len(comparisons))


def _is_adapted(result: Result) -> bool:
    return all_answered([flag for flag in result.details.flags if flag in ANSWERED_BY_ADAPTING], [result])


def untested_cells(
    comparisons: Sequence[Comparison],
    new: Sequence[Result],
    old: Sequence[Result],
    stored_set: StoredResults,
    metric: Metric | None,
) -> list[str]:
    """In words, each cell that a result of either model asks of every run, and that no comparison has tested."""
    results = [*new, *old]
    # A clean result comes unasked with a training or an attack, so only the old model's sets a requirement.
    asking = [*(each for each in new if each.identity.condition.key != CLEAN.key), *old]
    runs = dict.fromkeys(each.identity.model for each in results if each.identity.key not in stored_set.outdated)
    tested = {(each.identity.model, cell_of(each)) for comparison in comparisons for each in comparison.sources}
    stored = {
        (each.identity.model.name, cell_of(each)): each for each in sorted(results, key=lambda each: each.last_used)
    }
    names = {run.name for run in runs}
    asked = {
        cell_of(result): result
        for result in filter(is_comparable, asking)
        # An attack that was made on one of the two says nothing of that one.
        if result.identity.condition.settings.get("source") not in names
        and (metric is None or (metric.applies_to(result.measurement) and metric.score(result)))
    }

    def why(own: Result | None) -> str:
        if own is None:
            return "is not measured"
        if reason := stored_set.outdated.get(own.identity.key):
            return f"is outdated, as {reason}"
        return "needs its `plugin=`" if isinstance(own.measurement, UnloadedMeasurement) else "has no counterpart"

    gaps = [
        (stored.get((run.name, cell)), f"{result.identity.condition.label} of {run.name}")
        for cell, result in asked.items()
        for run in runs
        if (run, cell) not in tested
    ]
    damaged = [problem for problem in stored_set.problems if any(f"{slug(name)}{os.sep}" in problem for name in names)]
    return [*(f"{place} {why(own)}" for own, place in sorted(gaps, key=lambda gap: gap[0] is not None)), *damaged]


def cell_of(result: Result) -> tuple[object, ...]:
    condition = result.identity.condition
    return condition.key, condition.variant
