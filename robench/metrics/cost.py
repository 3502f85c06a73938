"""What an image costs a model."""

import numpy as np

from robench.core.zoo import in_zoo
from robench.results.metric import METRICS, MeanMetric, Records
from robench.results.number_formats import COST, RATIO
from robench.results.store import Result


class GigaMacs(MeanMetric):
    name = "gmacs"
    title = "GMACs"
    meaning = "Billions of multiply-accumulate operations for one image. Fewer is cheaper."
    needs = ("macs",)
    higher_is_better = False
    lowest = 0
    digits = COST
    is_cost = True

    def per_image(self, result: Result) -> np.ndarray | None:
        macs = result.columns("macs").get("macs")
        return None if macs is None else macs / 1e9


class Fixation(MeanMetric):
    name = "fixation"
    title = "Fixation"
    meaning = "The share of an image's patches on which a model with gates does its full work."
    needs = ("fixation",)
    lowest = 0
    highest = 1
    digits = RATIO
    is_cost = True

    def records(self, result: Result) -> Records | None:
        columns = result.columns("fixation")
        if "fixation" in columns:
            return {"value": columns["fixation"]}
        # A transformer of the zoo that has no gates works on every patch.
        return {"value": np.ones(result.identity.sample.count)} if in_zoo(result.identity.model.model) else None


METRICS.add(GigaMacs())
METRICS.add(Fixation())
METRICS.alias("macs", "gmacs")
