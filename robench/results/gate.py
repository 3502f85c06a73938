"""Requirements on results, for a pipeline to act on."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from robench.core.errors import GateFailed, RobenchError, some
from robench.core.flags import UNKNOWN, plain_flag
from robench.results.measurement import measurement_of
from robench.results.shared_conditions import Comparison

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

    def enforce(self, rows: pd.DataFrame) -> None:
        """Raise GateFailed unless every row of a measurement passes."""
        if self.least_accuracy is None and self.allows_flags:
            return
        failures = [
            f"{row.model}, {_label(row)}: {reason}" for row in rows.itertuples() for reason in self._failures(row)
        ]
        if failures:
            raise GateFailed(f"The gate failed. {_first_few(failures)}.", rows)
        required = ["no flag"] * (not self.allows_flags)
        if self.least_accuracy is not None:
            name = measurement_of(rows["kind"].iloc[-1]).accuracy_means
            required.insert(0, f"{name} of at least {self.least_accuracy:g}%")
        log.info("The gate passed: %s in every row.", " and ".join(required))

    def _failures(self, row: Any) -> Iterator[str]:
        """At most one. What is not known does not pass."""
        if pd.notna(row.skipped_because):
            yield f"it was skipped, as {row.skipped_because}"
        elif UNKNOWN in map(plain_flag, row.flags):
            yield "the worst case is unknown"
        elif self.least_accuracy is not None and not row.accuracy >= self.least_accuracy:
            name = measurement_of(row.kind).accuracy_means
            yield f"{name} {row.accuracy:.4g}% ({row.correct} of {row.n}) is under {self.least_accuracy:g}%"
        elif row.flags and not self.allows_flags:
            yield f"it is flagged ({some(row.flags, 1)})"


def _first_few(failures: Sequence[str]) -> str:
    rest = len(failures) - FAILURES_NAMED
    return "; ".join(failures[:FAILURES_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def _label(row: Any) -> str:
    severity = "" if pd.isna(row.severity) or not row.severity else f" {row.severity}"
    return f"{row.condition}{severity}" + (f" ({row.changes})" if row.changes else "")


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


def require_no_worse(comparisons: Sequence[Comparison], new: str, old: str, rows: pd.DataFrame) -> None:
    """Raise GateFailed if `new`, the first of the two, is significantly worse in any comparison."""
    failures = []
    for comparison in comparisons:
        test = comparison.test
        if test.metric.higher_is_better is None:
            raise RobenchError(
                f"`fail_if_worse=True` needs to know whether a higher {test.metric.name} is better. "
                "Register the metric with higher_is_better."
            )
        if UNKNOWN in map(plain_flag, test.first.flags):
            failures.append(f"{comparison.name}: the worst case of {new} is unknown")
        elif test.is_significant and not test.first_leads:
            failures.append(f"{comparison.name}: {test.overall.mean:+.3g} (adjusted p = {test.p:.2g})")
    if failures:
        raise GateFailed(f"The gate failed: {new} against {old}. {_first_few(failures)}.", rows)
    log.info("The gate passed: %s is significantly worse than %s in none of %d rows.", new, old, len(comparisons))
