"""What a metric is, and the registry of them all.

A metric turns the per-image records of one result into a value, and knows that value's interval and paired test.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from robench.core.registry import Registry
from robench.results import bootstrap
from robench.results.classes import classes_of
from robench.results.measurement import Measurement
from robench.results.number_formats import THREE_DIGITS, NumberFormat
from robench.results.statistics import Difference, mean_difference
from robench.results.store import Result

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

    @cached_property
    def resampled(self) -> np.ndarray:
        """The value on each bootstrap sample of the images."""
        samples = bootstrap.resamples(self.images)
        return np.array([self.metric.compute({k: v[rows] for k, v in self.records.items()}) for rows in samples])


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
        if not (half_width := bootstrap.half_width(value, _mean_resampled(scores))):
            return None
        return max(self.lowest, value - half_width), min(self.highest, value + half_width)

    def difference(self, first: Sequence[Score], second: Sequence[Score]) -> Difference:
        """`first - second` on the same images, with the models held fixed."""
        value = float(np.mean([score.value for score in first]) - np.mean([score.value for score in second]))
        return bootstrap.difference(value, _mean_resampled(first) - _mean_resampled(second), first[0].images)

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


def mean_per_image(scores: Sequence[Score]) -> np.ndarray:
    """Each image's value of a `MeanMetric`, averaged over the seeds and conditions."""
    values = [score.records["value"] for score in scores]
    return values[0] if len(values) == 1 else np.mean(values, axis=0)


METRICS: Registry[Metric] = Registry("metric", "robench.metrics")


def metric_named(name: str) -> Metric:
    """As users type it, in any case and with hyphens or spaces."""
    return METRICS[name.strip().lower().replace("-", "_").replace(" ", "_")]
