"""The paired test of two models, and its verdict. `compare`, `table` and the page all use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from robench.results.grid import Average
from robench.results.metric import Metric
from robench.results.statistics import ALPHA, Difference, holm, over_images_and_seeds, seed_difference

NO_CLEAR_DIFFERENCE = "no clear difference"


@dataclass(frozen=True)
class PairedTest:
    """`first - second` on the same images."""

    first: Average
    second: Average
    over_images: Difference
    """Would it hold on other images, for these weights?"""
    over_seeds: Difference | None
    """Would it hold for other trainings, on these images? It needs two seeds a side."""
    overall: Difference
    """Both together. The verdict rests on this."""
    is_primary: bool = False
    """Whether a study named it in advance."""
    masks_gradient: tuple[bool, bool] = (False, False)
    """For a test under attack, whether an audit has flagged each model, even if these numbers carry no flag."""

    # `with_holm` sets these.
    p: float = np.nan
    """That of `overall`, adjusted unless the test is primary."""
    images_p: float = np.nan
    seeds_p: float = np.nan
    family_size: int = 1
    """How many tests it is adjusted for."""

    @classmethod
    def between(cls, first: Average, second: Average, is_primary: bool = False) -> Self:
        over_images = first.scores[0].metric.difference(first.scores, second.scores)
        over_seeds = seed_difference(first.per_seed, second.per_seed)
        return cls(first, second, over_images, over_seeds, over_images_and_seeds(over_images, over_seeds), is_primary)

    @property
    def metric(self) -> Metric:
        return self.first.scores[0].metric

    @property
    def excludes_zero(self) -> bool:
        return not self.overall.low <= 0 <= self.overall.high

    @property
    def is_significant(self) -> bool:
        return self.excludes_zero and self.p < ALPHA

    @property
    def first_leads(self) -> bool:
        """For a metric of unknown direction, whether it is higher."""
        return (self.overall.mean > 0) != (self.metric.higher_is_better is False)

    @property
    def leader_is_flagged(self) -> bool:
        leader = 0 if self.first_leads else 1
        return bool((self.first, self.second)[leader].flags) or self.masks_gradient[leader]

    def better(self, first: str, second: str) -> str | None:
        """Which of these names it shows to be better. A flagged number may be far too good, so it cannot win."""
        if not self.is_significant or self.metric.higher_is_better is None or self.leader_is_flagged:
            return None
        return first if self.first_leads else second

    def verdict(self, first: str, second: str) -> str:
        """In words that agree with the interval, whatever the adjusted p-value is."""
        if not self.excludes_zero:
            return NO_CLEAR_DIFFERENCE
        leader = first if self.first_leads else second
        leads = "is higher" if self.metric.higher_is_better is None else "leads"
        if self.leader_is_flagged:
            return f"{leader} {leads}, but is flagged"
        if not self.is_significant:
            return f"{leader} {leads}, but that may be chance"
        return f"{leader} is better" if self.better(first, second) else f"{leader} {leads}"


def with_holm(tests: Sequence[PairedTest]) -> list[PairedTest]:
    """Adjust the tests that are not primary for one another."""
    is_adjusted = np.array([not test.is_primary for test in tests], dtype=bool)

    def adjusted(differences: Sequence[Difference | None]) -> np.ndarray:
        p_values = np.array([each.p if each else np.nan for each in differences])
        p_values[is_adjusted] = holm(p_values[is_adjusted])
        return p_values

    overall = adjusted([test.overall for test in tests])
    over_images = adjusted([test.over_images for test in tests])
    over_seeds = adjusted([test.over_seeds for test in tests])
    return [
        replace(
            test,
            p=float(overall[index]),
            images_p=float(over_images[index]),
            seeds_p=float(over_seeds[index]),
            family_size=1 if test.is_primary else int(is_adjusted.sum()),
        )
        for index, test in enumerate(tests)
    ]
