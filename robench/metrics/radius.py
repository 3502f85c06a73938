"""The size of the smallest perturbation that changes a prediction."""

from collections.abc import Sequence

import numpy as np

from robench.results.metric import METRICS, MeanMetric, Metric, Records, Score
from robench.results.number_formats import NumberFormat, radius_format
from robench.results.radii import median_interval, radii_of
from robench.results.store import Result


class MeanRadius(MeanMetric):
    name = "mean_radius"
    title = "Mean radius"
    needs = ("radius",)
    higher_is_better = True
    lowest = 0

    def per_image(self, result: Result) -> np.ndarray | None:
        return radii_of(result)

    def number_format(self, norm: str | None, largest: float) -> NumberFormat:
        return radius_format(norm or "l2", largest)


class MedianRadius(Metric):
    name = "median_radius"
    title = "Median radius"
    needs = ("radius",)
    higher_is_better = True
    lowest = 0

    def records(self, result: Result) -> Records:
        return {"radius": radii_of(result)}

    def compute(self, records: Records) -> float:
        return float(np.median(records["radius"]))

    def interval(self, scores: Sequence[Score]) -> tuple[float, float] | None:
        """Order statistics give it for one run. A mean over seeds needs the bootstrap."""
        if len(scores) > 1:
            return super().interval(scores)
        low, high = median_interval(scores[0].records["radius"], np.inf)
        return (low, high) if np.isfinite(high) else None

    def number_format(self, norm: str | None, largest: float) -> NumberFormat:
        return radius_format(norm or "l2", largest)


METRICS.add(MeanRadius())
METRICS.add(MedianRadius())
