"""From the counts of randomised smoothing to radii and certified accuracies (Cohen et al., 2019)."""

import math

import numpy as np
from scipy import special

from robench.core.condition import Settings
from robench.results.radii import curve_of, median_interval
from robench.results.store import Result


def certified_radii(counts: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the radius for each count of draws in the selected class. It is 0 where the classifier must abstain.

    The lower bound on that class's probability is Clopper and Pearson's, one-sided.
    """
    lower_bounds = special.betaincinv(np.maximum(counts, 1), settings["samples"] - counts + 1, settings["alpha"])
    return np.where((counts > 0) & (lower_bounds > 0.5), settings["sigma"] * special.ndtri(lower_bounds), 0.0)


def largest_radius(settings: Settings) -> float:
    """Return the radius of an image on which every draw agrees. Only more draws can certify more."""
    return float(certified_radii(np.array(settings["samples"]), settings))


def radii_shown(settings: Settings) -> list[float]:
    """Return those that tables show: the multiples of sigma that so many draws can certify."""
    return [multiple * settings["sigma"] for multiple in range(math.ceil(largest_radius(settings) / settings["sigma"]))]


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
        "guarantee": result.measurement.caveat(result),
    }
