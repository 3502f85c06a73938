"""The share of images that are classified correctly."""

from collections.abc import Sequence

import numpy as np

from robench.results.metric import METRICS, MeanMetric, Records, Score, mean_per_image
from robench.results.number_formats import PERCENT
from robench.results.statistics import Difference, interval, paired_difference
from robench.results.store import Result


class Accuracy(MeanMetric):
    """With Wilson's interval and McNemar's test."""

    name = "accuracy"
    title = "Accuracy"
    unit = "%"
    needs = ("correct",)
    higher_is_better = True
    digits = PERCENT

    def per_image(self, result: Result) -> np.ndarray | None:
        return result.columns("correct").get("correct")

    def compute(self, records: Records) -> float:
        return 100 * int(records["value"].sum()) / len(records["value"])

    def interval(self, scores: Sequence[Score]) -> tuple[float, float]:
        return interval(mean_per_image(scores))

    def difference(self, first: Sequence[Score], second: Sequence[Score]) -> Difference:
        return paired_difference(mean_per_image(first), mean_per_image(second))


METRICS.add(Accuracy())
