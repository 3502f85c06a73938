"""Intervals and tests. A score is one image's outcome from 0 to 1: right or wrong, or a mean over several results.

An interval is at 95%, and covers the choice of images. For a mean over conditions or seeds, each image's mean is one
observation.

- An accuracy, top-1 or top-5, has Wilson's interval. A difference has McNemar's exact test, with Bonett and Price's
  interval.
- Other means over images, such as `mce`, `gmacs`, `fixation` and `mean_radius`, have Student's t.
- The median radius of one run has an interval from order statistics.
- All else has a bootstrap of 1,000 seeded samples of the images.

In the tests' seeded simulations, the intervals of accuracies and of their differences cover the truth 93% to 97.5% of
the time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import special

ALPHA = 0.05
Z95 = 1.959963984540054  # the normal distribution's 97.5th percentile
SMALLEST_P = 1e-300
FEWEST_TO_AGREE = 6
"""So many images favour the same model by chance less than once in twenty times."""


def interval(scores: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval, in percent, for the mean score over all images like these.

    Averaged scores vary less than single outcomes, and count as that many more of them.
    """
    count = float(len(scores))
    mean = int(np.count_nonzero(scores)) / count if scores.dtype == bool else float(scores.mean())
    if scores.dtype != bool and (variance := float(scores.var())) > 1e-12:
        count *= mean * (1 - mean) / variance
    spread = Z95**2 / count
    centre = mean + spread / 2
    half_width = math.sqrt(mean * (1 - mean) * spread + spread**2 / 4)
    low = max(0.0, float(centre - half_width) / (1 + spread))
    high = min(1.0, float(centre + half_width) / (1 + spread))
    return 100 * low, 100 * high


@dataclass(frozen=True)
class Difference:
    """A difference with its 95% interval and two-sided p-value. For accuracies it is in percentage points."""

    mean: float
    low: float
    high: float
    p: float
    standard_error: float
    degrees_of_freedom: float = math.inf
    counts: tuple[float, float, float] | None = None
    """For McNemar's test: the wins, the losses and all images."""

    def on_more_images(self, factor: float) -> "Difference":
        """Its interval if there were so many times the images, and they were like these."""
        if self.counts:
            return _bonett_price(*(factor * count for count in self.counts))
        error = self.standard_error / math.sqrt(factor)
        return replace(self, low=self.mean - Z95 * error, high=self.mean + Z95 * error, standard_error=error)

    def half_width(self, alpha: float) -> float:
        """Of the interval that misses with probability `alpha`."""
        if math.isinf(self.degrees_of_freedom):
            return -float(special.ndtri(alpha / 2)) * self.standard_error
        return abs(float(special.stdtrit(self.degrees_of_freedom, alpha / 2))) * self.standard_error


def paired_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """`first - second` in percentage points, from scores on the same images.

    Where each differs wholly or not at all, that is McNemar's exact test. Otherwise it is the t-test.
    """
    count = len(first)
    if first.dtype == second.dtype == bool:
        return _mcnemar(int(np.count_nonzero(first > second)), int(np.count_nonzero(first < second)), count)
    differences = first.astype(float) - second
    if (differences == differences.round()).all():
        return _mcnemar(int((differences > 0).sum()), int((differences < 0).sum()), count)
    if count < FEWEST_TO_AGREE and np.ptp(differences) < 1e-12:  # they show no spread to go by
        return Difference(100 * float(differences.mean()), -100, 100, 1.0, 100 / Z95)
    return mean_difference(100 * first, 100 * second)


@lru_cache(maxsize=4096)  # a thousand classes have few different counts
def _mcnemar(wins: int, losses: int, count: int) -> Difference:
    return replace(_bonett_price(wins, losses, count), p=min(1.0, 2 * sign_test(max(wins, losses), min(wins, losses))))


def _bonett_price(wins: float, losses: float, count: float) -> Difference:
    """Their interval keeps its coverage when few images differ. It comes without a p-value."""
    win_rate = (wins + 1) / (count + 2)
    loss_rate = (losses + 1) / (count + 2)
    centre = win_rate - loss_rate
    error = math.sqrt((win_rate + loss_rate - centre**2) / (count + 2))
    return Difference(
        mean=100 * ((wins - losses) / count),
        low=100 * max(-1, centre - Z95 * error),
        high=100 * min(1, centre + Z95 * error),
        p=math.nan,
        standard_error=100 * error,
        counts=(wins, losses, count),
    )


def mean_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """The paired t-test, in the values' own units."""
    differences = first.astype(float) - second
    count = len(differences)
    if count < 2:
        return Difference(float(differences.mean()), -math.inf, math.inf, 1.0, math.inf)
    found = _student(float(differences.mean()), float(differences.std(ddof=1)) / math.sqrt(count), count - 1)
    return replace(found, p=max(found.p, _surest_p(int(np.count_nonzero(differences)))))


def _surest_p(differing: int) -> float:
    """No test can be surer than if every image that differs had favoured the same model."""
    return min(1.0, 0.5 ** (differing - 1))


def seed_difference(first: np.ndarray, second: np.ndarray) -> Difference | None:
    """Welch's test between two groups of runs, from each run's value, with the images held fixed."""
    if min(len(first), len(second)) < 2:
        return None
    variances = np.array([group.var(ddof=1) / len(group) for group in (first, second)])
    freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum() if variances.any() else 1
    return _student(float(first.mean() - second.mean()), float(np.sqrt(variances.sum())), float(freedom))


def _student(mean: float, error: float, freedom: float) -> Difference:
    if error == 0:
        return Difference(mean, mean, mean, float(mean == 0), 0)
    half_width = float(special.stdtrit(freedom, 0.975)) * error
    p = float(2 * special.stdtr(freedom, -abs(mean) / error))
    return Difference(mean, mean - half_width, mean + half_width, p, error, freedom)


def over_images_and_seeds(images: Difference, seeds: Difference | None) -> Difference:
    """One interval and p-value that allow for other images and other trainings at once.

    The two half-widths add in quadrature, as in Cochran and Cox's and Banerjee's solutions of the Behrens-Fisher
    problem. The p-value is the level at which that interval reaches zero, so the two cannot disagree.
    """
    if seeds is None or not math.isfinite(images.standard_error):
        return images

    def half_width(alpha: float) -> float:
        return math.hypot(images.half_width(alpha), seeds.half_width(alpha))

    # The half-width falls as alpha grows. Bisect the logarithm, since p can be tiny.
    reaches_zero, excludes_zero = math.log(SMALLEST_P), 0.0
    for _ in range(60):
        middle = (reaches_zero + excludes_zero) / 2
        if half_width(math.exp(middle)) < abs(images.mean):
            excludes_zero = middle
        else:
            reaches_zero = middle
    width = half_width(ALPHA)
    p = max(math.exp(excludes_zero), images.p, seeds.p)
    return Difference(images.mean, images.mean - width, images.mean + width, p, width / Z95)


def sign_test(wins: int, losses: int) -> float:
    """The chance of at least `wins` heads in `wins + losses` fair tosses."""
    return float(special.bdtr(losses, wins + losses, 0.5)) if wins else 1.0


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by Holm's method, which bounds the chance of any false finding among them. NaNs stay."""
    tested = np.flatnonzero(~np.isnan(p_values))
    order = tested[np.argsort(p_values[tested])]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)))
    return adjusted


# A seeded bootstrap over images, for metrics whose interval has no closed form. The interval is the symmetric
# percentile-of-error one (Hall, 1988): the estimate, plus or minus the 95th percentile of how far a resampled value
# lies from it. Resampling inflates a calibration error and deflates a minimum. A plain percentile interval can then
# miss the estimate itself, whereas this one widens.

RESAMPLES = 1000
BOOTSTRAP_SEED = 0


def resamples(images: int) -> Iterator[np.ndarray]:
    """Yield the rows of each resample. They depend only on the number of images, which keeps two models paired."""
    generator = np.random.default_rng(BOOTSTRAP_SEED)
    for _ in range(RESAMPLES):
        yield generator.integers(images, size=images)


def bootstrap_half_width(estimate: float, resampled: np.ndarray) -> float:
    """Of the 95% interval. Resamples on which the metric is undefined are left out."""
    errors = np.abs(resampled[np.isfinite(resampled)] - estimate)
    width = float(np.quantile(errors, 0.95)) if len(errors) else 0.0
    return 0.0 if math.isclose(estimate + width, estimate) else width


def bootstrap_difference(estimate: float, resampled: np.ndarray, images: int) -> Difference:
    """Test a paired difference against zero.

    The p-value is that of the normal distribution with the same 95% interval. It so agrees with the interval, and can
    fall below 1 / RESAMPLES, as an adjustment for many comparisons needs.
    """
    width = bootstrap_half_width(estimate, resampled)
    p = float(2 * special.ndtr(-Z95 * abs(estimate) / width)) if width else float(estimate == 0)
    return Difference(estimate, estimate - width, estimate + width, max(p, _surest_p(images)), width / Z95)
