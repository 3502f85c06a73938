"""What each image's radius says, whether an attack found it or randomised smoothing certified it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from robench.core.condition import Settings
from robench.results.store import Result


@dataclass(frozen=True)
class RadiusSummary:
    norm: str
    clean_accuracy: float
    median_radius: float
    """Over all images, of which a misclassified one has 0. It is the bound that leaves half of them correct."""
    median_low: float
    median_high: float
    median_radius_of_correct: float | None
    mean_radius: float
    unbroken: int
    curve: list[list[float]]
    passes: int
    gradients: list[str]
    repair: str | None


def radii_of(result: Result) -> np.ndarray:
    """An image that nothing broke counts with the largest distance that there is."""
    radii = result.columns("radius")["radius"]
    return np.minimum(radii, result.details.radii.largest) if result.details.radii else radii


def summarize_radii(result: Result) -> RadiusSummary:
    found, radii, details = result.columns("radius")["radius"], radii_of(result), result.details.radii
    assert details is not None
    return RadiusSummary(
        result.identity.condition.settings["norm"],
        100 * float((found > 0).mean()),
        float(np.median(radii)),
        *median_interval(radii, details.largest),
        float(np.median(radii[radii > 0])) if radii.any() else None,
        float(radii.mean()),
        int(np.isinf(found).sum()),
        curve_of(found),
        details.passes,
        details.gradients,
        details.repair,
    )


def curve_of(radii: np.ndarray) -> list[list[float]]:
    """Bound and accuracy in percent, at 0 and wherever the accuracy falls."""
    bounds = np.unique(np.append(radii[np.isfinite(radii)], 0))
    left = len(radii) - np.searchsorted(np.sort(radii), bounds, side="right")
    return [[float(eps), 100 * int(count) / len(radii)] for eps, count in zip(bounds, left, strict=True)]


def median_interval(values: np.ndarray, largest: float) -> tuple[float, float]:
    """At least 95%, between two order statistics."""
    count, padded = len(values), np.concatenate([[0], np.sort(values), [largest]])
    outside = int((special.bdtr(np.arange(count), count, 0.5) <= 0.025).sum())
    return float(padded[outside]), float(padded[count + 1 - outside])


def largest_radius(settings: Settings) -> float:
    """Return the radius of an image on which every draw agrees. Only more draws can certify more."""
    lower_bound = settings["alpha"] ** (1 / settings["samples"])  # Clopper and Pearson's, where no draw differs
    return float(settings["sigma"] * special.ndtri(lower_bound))


def summarize_certificates(result: Result) -> dict[str, object]:
    """Return the columns that a row of `certify` has beside the usual ones."""
    settings = result.identity.condition.settings
    columns = result.columns("radius", "abstained")
    radii = columns["radius"]
    low, high = median_interval(radii, largest_radius(settings))
    return {
        "norm": "l2",
        "median_radius": float(np.median(radii)),
        "median_low": low,
        "median_high": high,
        "mean_radius": float(radii.mean()),
        "largest_radius": largest_radius(settings),
        "abstained": 100 * float(columns["abstained"].mean()),
        "curve": curve_of(radii),
        "guarantee": result.caveat,
    }
