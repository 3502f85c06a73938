"""What each image's radius says, whether an attack found it or randomised smoothing certified it."""

import numpy as np
from scipy import special

from robench.core.condition import Settings
from robench.results.store import Result


def radii_of(result: Result) -> np.ndarray:
    """An image that nothing broke counts with the largest distance that there is."""
    radii = result.columns("radius")["radius"]
    return np.minimum(radii, result.details.radii.largest) if result.details.radii else radii


def summarize_radii(result: Result) -> dict[str, object]:
    """Return the columns that a row of `radius` has beside the usual ones."""
    found, radii, details = result.columns("radius")["radius"], radii_of(result), result.details.radii
    assert details is not None
    return {
        "norm": result.identity.condition.settings["norm"],
        "clean_accuracy": 100 * float((found > 0).mean()),
        **_middle(radii, details.largest),
        "median_radius_of_correct": float(np.median(radii[radii > 0])) if radii.any() else None,
        "unbroken": int(np.isinf(found).sum()),
        "curve": curve_of(found),
        "passes": details.passes,
        "gradients": details.gradients,
        "repair": details.repair,
    }


def _middle(radii: np.ndarray, largest: float) -> dict[str, float]:
    """Over all images, of which a misclassified one has 0. The median is the bound that leaves half of them correct."""
    low, high = median_interval(radii, largest)
    return {
        "median_radius": float(np.median(radii)),
        "median_low": low,
        "median_high": high,
        "mean_radius": float(radii.mean()),
    }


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
    return {
        "norm": "l2",
        **_middle(radii, largest_radius(settings)),
        "largest_radius": largest_radius(settings),
        "abstained": 100 * float(columns["abstained"].mean()),
        "curve": curve_of(radii),
        "guarantee": result.caveat,
    }
