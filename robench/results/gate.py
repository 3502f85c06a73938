"""Requirements on results, for a pipeline to act on.

A gate runs over the cells that were asked for. One that is missing, or whose number cannot be trusted, fails.

- On a measurement, the cells are all that the command names. For `radius`, `fail_under` judges the clean accuracy, and
  for `certify` that of the smoothed classifier. The audit of a model without a gradient always has a flag.
- For `compare`, they are all that either model was measured on, for every seed of both. The clean accuracy counts if
  the second has it. `metric` leaves out the cells to which it does not apply, and `robench results rm` takes out one
  that should not count.
- `fail_if_worse` judges each row by its p before adjustment, so that measuring more never lets a row through. It also
  fails on one cell of a mean, or one group, with p adjusted for those.
- `tolerance` is in the unit of the metric. Without a metric, a radius is judged as by `fail_if_worse`.

A cell is missing if it was never measured, is outdated or damaged, or if a measurement had to skip it. A flagged number
cannot be trusted, with two exceptions. An adapted worst case got round its flags. And a flag that only says that plain
attacks fail, such as "zero gradients", casts no doubt on a clean or a corrupted accuracy.

When a gate fails, the rows are printed and stored as usual.
"""

import logging
import math
import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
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
from robench.results.paired_tests import Comparison, PairedTest, is_comparable, within_means
from robench.results.statistics import ALPHA, Difference, over_images_and_seeds
from robench.results.store import Result
from robench.results.summary import condition_of
from robench.results.worst_case import all_answered

log = logging.getLogger(__name__)

FAILURES_NAMED = 3
MOST_FOLD = 10**5
"""More images than so many times today's are beyond any advice."""

Percent = float | str | None


@dataclass(frozen=True)
class Gate:
    least_accuracy: float | None
    """In percent."""
    allows_flags: bool
    least_mean: float | None
    """Of each model's corrupted cells."""

    @classmethod
    def parse(cls, fail_under: Percent, fail_on_flag: bool | None, fail_under_mean: Percent = None) -> Self:
        return cls(_percent("fail_under", fail_under), not fail_on_flag, _percent("fail_under_mean", fail_under_mean))

    def enforce(self, rows: pd.DataFrame, request: Call) -> None:
        """Raise GateFailed unless a measurement has a row for all that `request` asks, and every row passes."""
        if self.least_accuracy is None and self.least_mean is None and self.allows_flags:
            return
        failures = [
            f"{row.model}, {condition_of(row).label}: {reason}"
            for row in rows.itertuples()
            if (reason := self._failure(row))
        ]
        if self.least_mean is not None:
            means = rows[rows["severity"] > 0].groupby("model", sort=False)["accuracy"].agg(["mean", "size"])
            failures += [
                f"{model}: the mean of {cells} cells, {mean:.4g}%, is under {self.least_mean:g}%"
                for model, mean, cells in means.itertuples()
                if mean < self.least_mean and not math.isclose(mean, self.least_mean)
            ]
        if absent := _absent_cells(rows, request):
            failures.append(f"The data lacks {some(absent)}, so name the corruptions that it has")
        if failures:
            raise GateFailed(f"The gate failed. {_first_few(failures)}.", rows)
        required = ["no flag"] * (not self.allows_flags)
        if self.least_accuracy is not None:
            name = measurement_of(rows["kind"].iloc[-1]).accuracy_means
            required.insert(0, f"{name} of at least {self.least_accuracy:g}%")
        met = [f"{' and '.join(required)} in every row"] * bool(required)
        met += [f"a mean of at least {self.least_mean:g}%"] if self.least_mean is not None else []
        log.info("The gate passed: %s.", ", and ".join(met))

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


def _percent(keyword: str, given: Percent) -> float | None:
    if given is None:
        return None
    text = str(given).strip()
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise RobenchError(f"`{keyword}=` takes an accuracy in percent, from 0 to 100, and not {given!r}.")
    if 0 < percent < 1 and not text.endswith("%"):
        # Taken as it stands, a fraction would let nearly every model pass.
        raise RobenchError(f"`{keyword}=` is in percent. Write {100 * percent:g}, or '{text}%' if that is meant.")
    return percent


PASSED, WORSE, OPEN = "passed", "worse", "open"


@dataclass(frozen=True)
class NoWorse:
    """The gate of `compare`, where the first model is the new one.

    Each row is judged alone, since adjusting for the others would let more through the more is measured.
    """

    tolerance: float | None
    """The loss that is allowed. With one, a row passes only where its interval rules out a larger loss."""
    metric: Metric | None
    """The one that the user chose. Without it, the tolerance is in points, and says nothing of a radius."""

    @classmethod
    def parse(cls, tolerance: float | None, metric: Metric | None) -> Self:
        is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise RobenchError(f"`tolerance=` is the loss in points that may pass, such as 2, and not {tolerance!r}.")
        if metric and metric.higher_is_better is None:
            raise RobenchError(
                f"A gate needs to know whether a higher {metric.name} is better. "
                "Register the metric with higher_is_better."
            )
        return cls(tolerance, metric)

    def outcome(self, comparison: Comparison) -> str:
        test = comparison.test
        if (tolerance := self._tolerance(test)) is not None:
            return _against(tolerance, test.overall, test.metric)
        p = test.overall.p if comparison.group is None else test.p
        return WORSE if test.excludes_zero and not test.first_leads and p < ALPHA else PASSED

    def images_needed(self, comparison: Comparison) -> int | None:
        """About how many would settle an open row, if they were like these. None if no number would."""
        test, tolerance = comparison.test, self._tolerance(comparison.test) or 0.0
        images = test.first.scores[0].images

        def settles(count: int) -> bool:
            difference = over_images_and_seeds(test.over_images.on_more_images(count / images), test.over_seeds)
            return _against(tolerance, difference, test.metric) != OPEN

        if not settles(MOST_FOLD * images):
            return None
        count = bisect_left(range(MOST_FOLD * images), True, lo=images + 1, key=settles)
        step = int(10 ** max(0, len(str(count)) - 2))
        return -(-count // step) * step

    def enforce(
        self, tested: Sequence[Comparison], gaps: Sequence[str], names: Sequence[str], rows: pd.DataFrame
    ) -> None:
        """Raise GateFailed unless all pass. `gaps` are the cells without a test."""
        wholes = [each for each in tested if each.group is None]
        outcomes = [(each, self.outcome(each)) for each in tested]
        # A mean can hide one condition that has collapsed.
        outcomes += [
            (each, WORSE)
            for each in within_means(wholes)
            if each.test.is_significant
            and _against(self._tolerance(each.test) or 0, each.test.overall, each.test.metric) == WORSE
        ]
        failed = [(each, outcome) for kind in (WORSE, OPEN) for each, outcome in outcomes if outcome == kind]
        failures = [self._in_words(*each) if place < FAILURES_NAMED else "" for place, each in enumerate(failed)]
        failures += filter(None, map(_doubt_in, wholes))
        if failures or gaps:
            advice = (
                "\nMeasure both alike, or take what should not count out with `robench results rm`." if gaps else ""
            )
            raise GateFailed(
                f"The gate failed: {names[0]} against {names[1]}. {_first_few([*failures, *gaps])}.{advice}", rows
            )
        if self.tolerance is None:
            log.info("The gate passed: %s is significantly worse than %s in none of %d rows.", *names, len(tested))
        else:
            log.info("The gate passed: a loss of over %g is ruled out, in %d rows.", self.tolerance, len(tested))

    def _tolerance(self, test: PairedTest) -> float | None:
        return self.tolerance if self.metric or test.metric.unit == "%" else None

    def _in_words(self, comparison: Comparison, outcome: str) -> str:
        found = comparison.test.overall
        text = f"{comparison.title}: {found.mean:+.3g} ({found.low:+.3g} to {found.high:+.3g})"
        if outcome == WORSE:
            return text
        if count := self.images_needed(comparison):
            return f"{text} is open, and about {count:,} images would settle it"
        return (
            f"{text} is open, and {'it takes more seeds' if comparison.test.over_seeds else 'too near the tolerance'}"
        )


def _against(tolerance: float, difference: Difference, metric: Metric) -> str:
    least_loss, most_loss = (
        (-difference.high, -difference.low) if metric.higher_is_better else (difference.low, difference.high)
    )
    return PASSED if most_loss <= tolerance else WORSE if least_loss > tolerance else OPEN


def _doubt_in(comparison: Comparison) -> str | None:
    doubts = (
        f"{comparison.name} of {result.identity.model.name}: {doubt}"
        for entry in (*comparison.test.first.entries, *comparison.test.second.entries)
        if (result := entry.result) and (doubt := _doubt(entry.flags, result.measurement, _is_adapted(result)))
    )
    return next(doubts, None)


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
        and (
            metric is None
            or (metric.applies_to(result.measurement) and (metric.every_model_has_it or metric.score(result)))
        )
    }

    def why(own: Result | None) -> str:
        if own is None:
            return "is not measured"
        if reason := stored_set.outdated.get(own.identity.key):
            return f"is outdated, as {reason}"
        if metric and not metric.score(own):
            return f"lacks {metric.name}"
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
