"""Mean corruption error, normalised by AlexNet's (Hendrycks and Dietterich, 2019)."""

from collections.abc import Mapping
from statistics import fmean

from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
from robench.results.grid import ALL_CORRUPTIONS, Cell, Config, Grid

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
    return mce(
        {(str(key[1]), int(key[2])): cell.mean for key in ALL_CORRUPTIONS if (cell := grid.cell(config, key))},
        clean.mean if clean else None,
    )
