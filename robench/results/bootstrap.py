"""A seeded bootstrap over images, for metrics whose interval has no closed form.

The interval is the symmetric percentile-of-error one (Hall, 1988): the estimate, plus or minus the 95th percentile of
how far a resampled value lies from it. Resampling inflates a calibration error and deflates a minimum. A plain
percentile interval can then miss the estimate itself, whereas this one widens.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from robench.results.statistics import Z95, Difference

RESAMPLES = 1000
SEED = 0


def resamples(images: int) -> Iterator[np.ndarray]:
    """Yield the rows of each resample. They depend only on the number of images, which keeps two models paired."""
    generator = np.random.default_rng(SEED)
    for _ in range(RESAMPLES):
        yield generator.integers(images, size=images)


def half_width(estimate: float, resampled: np.ndarray) -> float:
    """Of the 95% interval. Resamples on which the metric is undefined are left out."""
    errors = np.abs(resampled[np.isfinite(resampled)] - estimate)
    width = float(np.quantile(errors, 0.95)) if len(errors) else 0.0
    return 0.0 if math.isclose(estimate + width, estimate) else width


def difference(estimate: float, resampled: np.ndarray, images: int) -> Difference:
    """Test a paired difference against zero.

    The p-value is that of the normal distribution with the same 95% interval. It so agrees with the interval, and can
    fall below 1 / RESAMPLES, as an adjustment for many comparisons needs.
    """
    width = half_width(estimate, resampled)
    p = float(2 * special.ndtr(-Z95 * abs(estimate) / width)) if width else float(estimate == 0)
    # No test can be surer than if every image had favoured the same model.
    p = max(p, 0.5 ** (images - 1))
    return Difference(estimate, estimate - width, estimate + width, p, width / Z95)
