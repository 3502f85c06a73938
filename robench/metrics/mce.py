"""Mean corruption error, normalised by AlexNet's (Hendrycks and Dietterich, 2019)."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from robench.core.condition import ALL_CORRUPTIONS, CORRUPTION_SUITE, SEVERITIES
from robench.core.keywords import group_by
from robench.results.grid import Cell, Config, Grid
from robench.results.measurement import Measurement
from robench.results.metric import METRICS, MeanMetric
from robench.results.number_formats import PERCENT
from robench.results.store import Result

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
