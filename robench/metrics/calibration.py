"""Expected calibration error (Naeini et al., 2015; Guo et al., 2017)."""

import numpy as np

from robench.results.metric import METRICS, Metric, Records
from robench.results.number_formats import PERCENT

BINS = 15  # of equal width, as in Guo et al.


class CalibrationError(Metric):
    name = "ece"
    title = "Expected calibration error"
    meaning = f"How far the model's confidence lies from its accuracy, on average over {BINS} bins of confidence."
    unit = "%"
    needs = ("correct", "confidence")
    higher_is_better = False
    lowest = 0
    highest = 100
    digits = PERCENT

    def compute(self, records: Records) -> float:
        # Logits that are not finite have no confidence, and their prediction counts as wrong. Take it as sure.
        confidence = np.nan_to_num(records["confidence"].astype(float), nan=1.0)
        bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
        gap_per_bin = np.bincount(bins, weights=confidence - records["correct"])
        return 100 * float(np.abs(gap_per_bin).sum()) / len(confidence)


METRICS.add(CalibrationError())
