"""Certified accuracy. There is one metric for each radius, so tables ask for them and no registry lists them."""

from functools import cache

import numpy as np

from robench.metrics.accuracy import Accuracy
from robench.results.store import Result


class CertifiedAccuracy(Accuracy):
    """The share of images that are correct and certified beyond one radius."""

    title = "Certified accuracy"
    needs = ("radius",)

    def __init__(self, radius: float) -> None:
        self.name = f"certified_accuracy_at_{radius:g}"
        self._radius = radius

    def per_image(self, result: Result) -> np.ndarray:
        return result.columns("radius")["radius"] > self._radius


certified_accuracy = cache(CertifiedAccuracy)
