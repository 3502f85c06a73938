"""What a metric is, and the registry of them all. It gives a result's value, interval and paired test."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from robench.core.errors import RobenchError, some
from robench.core.registry import Registry
from robench.core.threat import in_levels
from robench.core.user_code import blamed_on, origin_of
from robench.results.measurement import Measurement
from robench.results.statistics import (
    Difference,
    bootstrap_difference,
    bootstrap_half_width,
    mean_difference,
    resamples,
)
from robench.results.store import Result, classes_of


@dataclass(frozen=True)
class NumberFormat:
    mean: Callable[[float], str]
    precise_below: float = 0
    """A smaller mean has its standard deviation written like itself, and not with two decimals."""

    def deviation(self, mean: float, std: float | None) -> str:
        if std is None:
            return ""
        return self.mean(std) if abs(mean) < self.precise_below else f"{std:.2f}"

    def signed(self, value: float) -> str:
        """For a difference."""
        text = self.mean(value)
        return text if text.startswith(("-", "+")) else f"+{text}"


def three_digits(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


PERCENT = NumberFormat("{:.1f}".format)
RATIO = NumberFormat("{:.2f}".format)
COUNT = NumberFormat("{:.0f}".format)
CHANGE = NumberFormat(lambda value: f"{value:+.2f}" if value else "0")
COST = NumberFormat(lambda value: f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.4f}", precise_below=0.1)
THREE_DIGITS = NumberFormat(three_digits, precise_below=np.inf)
GREY_LEVELS = NumberFormat(lambda value: f"{three_digits(255 * value)}/255", precise_below=np.inf)
P_VALUE = NumberFormat(lambda value: f"{value:.3f}" if value >= 0.001 else "<0.001")


def radius_format(norm: str, largest: float) -> NumberFormat:
    """In 255ths, where people would give radii up to `largest` in that way."""
    return GREY_LEVELS if in_levels(largest, norm) else THREE_DIGITS


Records = Mapping[str, np.ndarray]
"""Columns by name, with one value for each image."""


@dataclass(frozen=True, eq=False)
class Score:
    """One result in one metric."""

    metric: "Metric"
    value: float
    records: Records = field(repr=False)
    """What the value was computed from."""

    @property
    def images(self) -> int:
        return len(next(iter(self.records.values())))

    def among(self, places: np.ndarray) -> "Score":
        """On only these of its images."""
        records = {name: values[places] for name, values in self.records.items()}
        return Score(self.metric, self.metric.compute(records), records)

    @cached_property
    def resampled(self) -> np.ndarray:
        """The value on each bootstrap sample of the images."""
        return np.array([self.among(places).value for places in resamples(self.images)])


class Metric:
    """A subclass needs `name`, `title` and `compute`. Its interval and paired test then come from a bootstrap.

    Where a method takes several scores, they are the seeds and conditions of one cell, which shows their mean.
    """

    name: str
    title: str
    """As it would start a sentence."""
    meaning: str = ""
    """For a reader who does not know it."""
    unit: str = ""
    needs: tuple[str, ...] = ()
    """The per-image columns that it reads."""
    higher_is_better: bool | None = None
    """None if that is not known. No model is then called better."""
    lowest: float = -math.inf
    highest: float = math.inf
    digits: NumberFormat = THREE_DIGITS
    is_cost: bool = False
    """Whether it measures compute. Reports show it for the clean images."""
    every_model_has_it: bool = False
    """Then a result without it is only too old, and a gate counts it as missing."""

    def compute(self, records: Records) -> float:
        raise NotImplementedError

    def records(self, result: Result) -> Records | None:
        """Read what `compute` takes. None if the result lacks it."""
        columns = result.columns(*self.needs)
        if "class" in self.needs:
            columns["class"] = np.unique(classes_of(result), return_inverse=True)[1]  # numbers are quicker to group by
        return columns if len(columns) == len(self.needs) else None

    def score(self, result: Result) -> Score | None:
        if result.details.skipped_because or (records := self.records(result)) is None:
            return None
        value = self.compute(records)
        return None if math.isnan(value) else Score(self, value, records)

    def applies_to(self, measurement: Measurement) -> bool:
        return bool(measurement.columns) and set(self.needs) <= {*measurement.columns, "image", "class", "label"}

    def why_undefined(self, results: Sequence[Result]) -> str | None:
        """Why the mean over these results would mean nothing, although each has the columns."""
        return None

    def interval(self, scores: Sequence[Score]) -> tuple[float, float] | None:
        """The 95% interval over the choice of images. None where the sample shows no spread to go by."""
        value = float(np.mean([score.value for score in scores]))
        if not (half_width := bootstrap_half_width(value, _mean_resampled(scores))):
            return None
        return max(self.lowest, value - half_width), min(self.highest, value + half_width)

    def difference(self, first: Sequence[Score], second: Sequence[Score]) -> Difference:
        """`first - second` on the same images, with the models held fixed."""
        value = float(np.mean([score.value for score in first]) - np.mean([score.value for score in second]))
        return bootstrap_difference(value, _mean_resampled(first) - _mean_resampled(second), first[0].images)

    def pooled(self, scores: Sequence[Score]) -> Sequence[Score]:
        """As few scores as give the same mean on any of the images."""
        return scores

    def favours_first(self, difference: float) -> bool:
        """Of `first - second`. For a metric of unknown direction, whether the first is higher."""
        return (difference > 0) != (self.higher_is_better is False)

    def number_format(self, norm: str | None, largest: float) -> NumberFormat:
        """How to write values up to `largest`. `norm` is the results' setting of that name, if they have one."""
        return self.digits

    @property
    def requirement(self) -> str:
        """Why some results may have no value, as a sentence."""
        return f"It needs each image's {' and '.join(self.needs)}."

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title


def _mean_resampled(scores: Sequence[Score]) -> np.ndarray:
    mean: np.ndarray = np.mean([score.resampled for score in scores], axis=0)
    return mean


class MeanMetric(Metric):
    """The mean of one value per image. Student's t gives its interval and paired test."""

    def per_image(self, result: Result) -> np.ndarray | None:
        raise NotImplementedError

    def records(self, result: Result) -> Records | None:
        values = self.per_image(result)
        return None if values is None or not len(values) else {"value": values}

    def compute(self, records: Records) -> float:
        return float(records["value"].mean())

    def interval(self, scores: Sequence[Score]) -> tuple[float, float] | None:
        values = mean_per_image(scores)
        if values.min() == values.max():
            return None
        from_zero = mean_difference(values, np.zeros(len(values)))
        return max(self.lowest, from_zero.low), min(self.highest, from_zero.high)

    def difference(self, first: Sequence[Score], second: Sequence[Score]) -> Difference:
        return mean_difference(mean_per_image(first), mean_per_image(second))

    def pooled(self, scores: Sequence[Score]) -> Sequence[Score]:
        records = {"value": mean_per_image(scores)}
        return [Score(self, self.compute(records), records)]


def mean_per_image(scores: Sequence[Score]) -> np.ndarray:
    """Each image's value of a `MeanMetric`, averaged over the seeds and conditions."""
    values = [score.records["value"] for score in scores]
    return values[0] if len(values) == 1 else np.mean(values, axis=0)


METRICS: Registry[Metric] = Registry("metric", "robench.results.metrics")


def metric_named(name: str) -> Metric:
    """As users type it, in any case and with hyphens or spaces."""
    return METRICS[name.strip().lower().replace("-", "_").replace(" ", "_")]


def too_old_for(metric: Metric, results: Iterable[Result]) -> str | None:
    """A sentence on those of `results` that lack a metric which every model has."""
    own = (each for each in results if metric.every_model_has_it and metric.applies_to(each.measurement))
    old = [each for each in own if not (each.details.skipped_because or metric.records(each))]
    names = dict.fromkeys(each.identity.model.name for each in old)
    return f"{len(old)} results of {some(names)} are left out.\n{metric.requirement}" if old else None


def register_metric(
    name: str,
    function: Callable[[pd.DataFrame], float],
    *,
    higher_is_better: bool | None = None,
    title: str | None = None,
) -> None:
    """Add a metric that `table` and `compare` can show for results that are stored already.

    Its 95% interval and its paired test come from a seeded bootstrap, which calls `function` 1,000 times a result.

    Args:
        name: What `metric=` will call it: lower-case letters, digits and "_".
        function: From the records of one result to a number. It gets a DataFrame with a row for each image, and the
            stored columns, which docs/formats.md lists. It has no value for a result that lacks a column it reads,
            or where it returns NaN.
        higher_is_better: Without it, no model is called better in this metric, and no cell is bold.
        title: For tables. By default the name.

    Example:
        >>> import robench, torch
        >>> robench.register_metric("errors", lambda records: (~records["correct"]).sum(), higher_is_better=False)
        >>> images = torch.eye(3).repeat(4, 1).view(12, 3, 1, 1)
        >>> labels = torch.tensor([0, 1, 2] * 3 + [0, 0, 0])
        >>> _ = robench.evaluate(torch.nn.Flatten(), (images, labels), name="brightest", root=".")
        >>> robench.table("brightest", metric="errors")["mean"].tolist()
        [2.0]
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"A metric's name is made of lower-case letters, digits and '_', unlike {name!r}.")
    if name in METRICS and not isinstance(METRICS[name], UserMetric):
        raise RobenchError(f"'{name}' is one of robench's own metrics. Choose another name.")
    if not callable(function):
        raise RobenchError(f"The metric '{name}' needs a function from a DataFrame to a number.")
    METRICS.replace(UserMetric(name, function, higher_is_better, title or name))


class UserMetric(Metric):
    def __init__(
        self, name: str, function: Callable[[pd.DataFrame], float], higher_is_better: bool | None, title: str
    ) -> None:
        self.name = name
        self.title = title
        self.higher_is_better = higher_is_better
        self._function = function
        self._among_its_modules = origin_of(function).context
        self._absent_columns: dict[str, None] = {}

    def records(self, result: Result) -> Records:
        # An audit's `confidence`, for one, is the clean image's wherever that survived. It would mislead.
        misleading = set(Measurement.columns) - set(result.measurement.columns)
        rows = result.rows().assign(**{"class": classes_of(result)})
        return {name: rows[name].to_numpy() for name in rows if name not in misleading}

    def compute(self, records: Records) -> float:
        with self._among_its_modules(), blamed_on(f"The metric '{self.name}'"):
            try:
                value: Any = self._function(pd.DataFrame(records))
            except KeyError as error:
                if not isinstance(column := error.args[0], str) or column in records:
                    raise
                self._absent_columns[column] = None
                return math.nan
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, Real | float):
            raise RobenchError(f"The metric '{self.name}' must return one number, and not a {type(value).__name__}.")
        return float(value)

    @property
    def requirement(self) -> str:
        columns = ", ".join(map(repr, self._absent_columns))
        return f"It reads {columns}, which their records lack." if columns else "It returned NaN."
