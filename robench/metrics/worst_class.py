"""The accuracy on the hardest class."""

import numpy as np

from robench.results.metric import METRICS, Metric, Records
from robench.results.number_formats import PERCENT


class WorstClassAccuracy(Metric):
    name = "worst_class_accuracy"
    title = "Worst-class accuracy"
    meaning = "The accuracy on the class with the lowest one. With few images a class, chance alone makes it low."
    unit = "%"
    needs = ("correct", "class")
    higher_is_better = True
    lowest = 0
    highest = 100
    digits = PERCENT

    def compute(self, records: Records) -> float:
        images = np.bincount(records["class"])
        correct = np.bincount(records["class"], weights=records["correct"])
        return 100 * float((correct[images > 0] / images[images > 0]).min())


METRICS.add(WorstClassAccuracy())
