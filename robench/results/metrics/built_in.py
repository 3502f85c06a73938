"""The metrics that robench comes with: of accuracy, of radii and of cost."""

from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean

import numpy as np

from robench.core.condition import ALL_CORRUPTIONS, CORRUPTION_SUITE, SEVERITIES
from robench.core.keywords import group_by
from robench.core.zoo import in_zoo
from robench.results.grid import Cell, Config, Grid
from robench.results.measurement import Measurement
from robench.results.metric import (
    COST,
    METRICS,
    PERCENT,
    RATIO,
    MeanMetric,
    Metric,
    NumberFormat,
    Records,
    Score,
    mean_per_image,
    radius_format,
)
from robench.results.radii import median_interval, radii_of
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
        return 100 * float(records["value"].sum()) / len(records["value"])

    def interval(self, scores: Sequence[Score]) -> tuple[float, float]:
        return interval(mean_per_image(scores))

    def difference(self, first: Sequence[Score], second: Sequence[Score]) -> Difference:
        return paired_difference(mean_per_image(first), mean_per_image(second))


METRICS.add(Accuracy())


class Top5Accuracy(Accuracy):
    name = "top5"
    title = "Top-5 accuracy"
    meaning = (
        "The share of images whose class is among the model's five likeliest. Attacks aim at the first alone, so under "
        "attack it is no worst case."
    )
    needs = ("label_rank",)
    every_model_has_it = True
    requirement = "Results of earlier releases lack the true class's rank. Repeat their command with `fresh=True`."

    def per_image(self, result: Result) -> np.ndarray | None:
        ranks = result.columns("label_rank").get("label_rank")
        return None if ranks is None else ranks <= 5


METRICS.add(Top5Accuracy())
METRICS.alias("top_5", "top5")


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


# As published with ImageNet-C. Each corruption's error is the mean over its five severities.
ALEXNET_CLEAN_ERROR = 0.435
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}


def why_no_mce(classes: int, outputs: int, flavor: str) -> str | None:
    if classes != 1000 or outputs != 1000:
        return "AlexNet's errors are for ImageNet's 1000 classes"
    return None if flavor.startswith("imagenet-c") else "AlexNet's errors are for the imagenet-c flavor"


def mce(accuracy: Mapping[tuple[str, int], float], clean_accuracy: float | None = None) -> float:
    """In percent, from all 75 accuracies in percent. With the clean accuracy, the relative mCE."""
    own, alexnet = (0.0, 0.0) if clean_accuracy is None else (1 - clean_accuracy / 100, ALEXNET_CLEAN_ERROR)
    return 100 * fmean(
        (1 - fmean(accuracy[name, level] for level in SEVERITIES) / 100 - own) / (ALEXNET_ERRORS[name] - alexnet)
        for name in CORRUPTION_SUITE
    )


def mce_of(grid: Grid, config: Config, clean: Cell | None = None) -> float:
    cells = {(str(key[1]), int(key[2])): grid.cell(config, key) for key in ALL_CORRUPTIONS}
    return mce({place: cell.mean for place, cell in cells.items() if cell}, clean.mean if clean else None)


class MeanCorruptionError(MeanMetric):
    """Each error is weighted by AlexNet's, so that the plain mean over the 75 cells is the mCE."""

    name = "mce"
    title = "mCE"
    meaning = "Mean corruption error, relative to AlexNet's, which is 100. Lower is better."
    needs = ("correct",)
    higher_is_better = False
    lowest = 0
    digits = PERCENT

    def applies_to(self, measurement: Measurement) -> bool:
        return ALL_CORRUPTIONS in measurement.means.values()

    def per_image(self, result: Result) -> np.ndarray | None:
        if (alexnet_error := ALEXNET_ERRORS.get(result.identity.condition.name)) is None:
            return None
        errors: np.ndarray = 100 * ~result.columns("correct")["correct"] / alexnet_error
        return errors

    def why_undefined(self, results: Sequence[Result]) -> str | None:
        for name, same in group_by(results, lambda result: result.identity.condition.name).items():
            identity = same[0].identity
            if reason := why_no_mce(identity.sample.classes, identity.outputs, str(identity.condition.variant)):
                return reason
            if name not in ALEXNET_ERRORS or {each.identity.condition.severity for each in same} != set(SEVERITIES):
                return "AlexNet's errors are for all five severities of the 15 standard corruptions"
        return None


METRICS.add(MeanCorruptionError())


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
