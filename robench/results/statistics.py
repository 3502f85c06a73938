"""Intervals and tests. Scores are per image, from 0 to 1: right or wrong, or a mean over conditions and seeds."""

from dataclasses import dataclass

import numpy as np
from scipy import special

ALPHA = 0.05
Z95 = 1.959963984540054


def interval(scores: np.ndarray) -> tuple[float, float]:
    """The 95% interval, in percent, for the mean over all images like these.

    Wilson's. Averaged scores vary less than single outcomes, and count as that many more of them.
    """
    count, mean = float(len(scores)), float(scores.mean())
    if scores.dtype != bool and (variance := float(scores.var())) > 1e-12:
        count *= mean * (1 - mean) / variance
    spread = Z95**2 / count
    centre, half = mean + spread / 2, np.sqrt(mean * (1 - mean) * spread + spread**2 / 4)
    return 100 * max(0.0, float(centre - half) / (1 + spread)), 100 * min(1.0, float(centre + half) / (1 + spread))


@dataclass(frozen=True)
class Difference:
    """In percentage points, with a 95% interval and a two-sided p-value."""

    mean: float
    low: float
    high: float
    p: float


def paired_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """`first - second` over the same images, with the models held fixed."""
    differences = first.astype(float) - second
    count, mean = len(differences), float(differences.mean())
    if np.isin(differences, (-1, 0, 1)).all():
        wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
        # Bonett and Price's interval, which stays honest when few images differ, and McNemar's exact test.
        up, down = (wins + 1) / (count + 2), (losses + 1) / (count + 2)
        half = Z95 * np.sqrt((up + down - (up - down) ** 2) / (count + 2))
        p = min(1.0, 2 * sign_test(max(wins, losses), min(wins, losses)))
        return Difference(100 * mean, 100 * max(-1, up - down - half), 100 * min(1, up - down + half), p)
    return mean_difference(100 * first, 100 * second) if count > 1 else Difference(100 * mean, -100, 100, 1.0)


def mean_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """The paired t-test, in the values' own units."""
    differences, count = first.astype(float) - second, len(first)
    if count < 2:
        return Difference(float(differences.mean()), -np.inf, np.inf, 1.0)
    return _student(float(differences.mean()), float(differences.std(ddof=1)) / np.sqrt(count), count - 1)


def seed_difference(first: np.ndarray, second: np.ndarray) -> Difference | None:
    """Welch's test between two groups of runs, from each run's accuracy in percent, with the images held fixed."""
    if min(len(first), len(second)) < 2:
        return None
    variances = np.array([group.var(ddof=1) / len(group) for group in (first, second)])
    freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum() if variances.any() else 1
    return _student(float(first.mean() - second.mean()), float(np.sqrt(variances.sum())), float(freedom))


def sign_test(wins: int, losses: int) -> float:
    """The chance of at least `wins` heads in `wins + losses` fair tosses."""
    return float(special.bdtr(losses, wins + losses, 0.5)) if wins else 1.0


def holm(p_values: np.ndarray) -> np.ndarray:
    """p-values adjusted so that the chance of any false finding among them is controlled. NaNs stay."""
    tested = np.flatnonzero(~np.isnan(p_values))
    order = tested[np.argsort(p_values[tested])]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)))
    return adjusted


def significant(over_images: np.ndarray, over_seeds: np.ndarray) -> np.ndarray:
    """From adjusted p-values. With seeds at hand, a difference must hold for new images and for new seeds."""
    return (over_images < ALPHA) & ~(over_seeds >= ALPHA)


def _student(mean: float, error: float, freedom: float) -> Difference:
    if error == 0:
        return Difference(mean, mean, mean, float(mean == 0))
    half = float(special.stdtrit(freedom, 0.975)) * error
    return Difference(mean, mean - half, mean + half, float(2 * special.stdtr(freedom, -abs(mean) / error)))
