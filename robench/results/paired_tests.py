"""The paired tests of two models, and their verdicts. `compare`, `table` and the page all use them.

With two seeds a side, Welch's test allows for other trainings, and its half-width adds to that of the images in
quadrature. `--json` also has each part alone. p is adjusted by Holm's method for the number of rows, or of a table's
cells, and intervals are not. Over several cells or seeds, `broken` and `mended` are means. Results that differ in
images, preset, flavor, settings, precision, evaluation seed or the number of competing classes are refused.

A study may name up to ten *primary* comparisons in advance. Their p is not adjusted, and all other rows are then marked
exploratory.

By group, p is adjusted for all groups under all conditions. In simulations of two equal models with 50 groups of 20 to
200 images, `compare` called some group different in 1% to 2% of the runs, and a test holds that under 5%.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from robench.core.condition import Key
from robench.results.grid import Average, Config, Grid
from robench.results.groups import Groups, group_title
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import METRICS, Metric, mean_per_image, metric_named
from robench.results.selector import ConditionSelector, columns_for
from robench.results.statistics import ALPHA, Difference, holm, over_images_and_seeds, seed_difference
from robench.results.store import Result
from robench.results.trainings import PrimaryComparison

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
        return self.metric.favours_first(self.overall.mean)

    @property
    def leader_is_flagged(self) -> bool:
        leader = 0 if self.first_leads else 1
        average = (self.first, self.second)[leader]
        return not average.is_adapted and (bool(average.flags) or self.masks_gradient[leader])

    def better(self, first: str, second: str) -> str | None:
        """Which of these names it shows to be better. A doubtful number may be far too good, so it cannot win."""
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


Side = Collection[Config]


@dataclass(frozen=True)
class Comparison:
    name: str
    measurement: Measurement
    keys: tuple[Key, ...]
    """The conditions that it averages."""
    test: PairedTest
    group: str | None = None
    """For a comparison on only some of the images."""
    changes: np.ndarray | None = field(default=None, repr=False, compare=False)
    """That group's part of its whole's `changed_images`."""

    @property
    def sources(self) -> tuple[Result, ...]:
        return self.test.first.sources + self.test.second.sources

    @property
    def title(self) -> str:
        return self.name if self.group is None else f"{self.name}, {group_title(self.group)}"

    def changed_images(self) -> np.ndarray | None:
        """[2, images]: whether only the second has each right, and whether only the first. None but for accuracies.

        Over several conditions or seeds these are means, so that they still add up to the difference.
        """
        if self.group is not None:
            return self.changes
        if any(values.dtype != bool for values in self.test.first.scores[0].records.values()):
            return None
        first, second = self.test.first.by_condition(), self.test.second.by_condition()
        shared = [key for key in first if key in second]
        shares = ([mean_per_image(side[key].scores).astype(float) for side in (first, second)] for key in shared)
        total: np.ndarray = sum(np.array([(1 - new) * old, new * (1 - old)]) for new, old in shares)  # type: ignore[assignment]
        return total / len(shared)

    def on_part(self, first: Average, second: Average) -> PairedTest:
        return replace(PairedTest.between(first, second), masks_gradient=self.test.masks_gradient)


def by_group(comparisons: Sequence[Comparison], groups_of: Callable[[Result], Groups]) -> list[Comparison]:
    """Each comparison in each group of its images, all adjusted for one another."""
    parts = []
    for whole in comparisons:
        groups, changes = groups_of(whole.sources[0]), whole.changed_images()
        first, second = whole.test.first.by_group(groups), whole.test.second.by_group(groups)
        for name in filter(second.__contains__, first):
            own = None if changes is None else changes[:, groups[name]]
            parts.append(replace(whole, test=whole.on_part(first[name], second[name]), group=name, changes=own))
    return adjusted_together(parts)


def within_means(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The conditions that `comparisons` has only as parts of a mean, all adjusted for one another."""
    alone = {(each.keys[0], each.test.metric) for each in comparisons if len(each.keys) == 1}
    parts = {}
    for whole in (each for each in comparisons if len(each.keys) > 1):
        first, second = whole.test.first.by_condition(), whole.test.second.by_condition()
        for key in filter(second.__contains__, first):
            if (key, whole.test.metric) not in alone:
                example = first[key].sources[0].identity
                test = whole.on_part(first[key], second[key])
                parts[example.key, test.metric] = Comparison(example.condition.label, whole.measurement, (key,), test)
    return adjusted_together(list(parts.values()))


def is_comparable(result: Result) -> bool:
    """Whether it is a cell of its own, with a value."""
    condition = result.identity.condition
    if result.details.skipped_because or result.measurement.is_unperturbed(condition):
        return False
    return not result.is_derived


def compare_on_shared_conditions(
    grid: Grid, first: Side, second: Side, metric: Metric | None = None
) -> list[Comparison]:
    """In `metric`, or else in each measurement's own. A study's primary comparisons in other metrics are added."""
    primary = _primary_comparisons(grid, first, second)
    comparisons: list[Comparison] = []
    for measurement in all_measurements():
        usual = metric or METRICS[measurement.tested_metric or measurement.metric]
        planned = [] if metric else [metric_named(each.metric) for each in primary if each.metric]
        for each in dict.fromkeys([usual, *planned]):
            if each.applies_to(measurement):
                comparisons += _comparisons(
                    grid, measurement, each, (first, second), primary, only_primary=each is not usual
                )
    return adjusted_together(comparisons)


def adjusted_together(comparisons: Sequence[Comparison]) -> list[Comparison]:
    adjusted = with_holm([comparison.test for comparison in comparisons])
    return [replace(comparison, test=test) for comparison, test in zip(comparisons, adjusted, strict=True)]


def _comparisons(
    grid: Grid,
    measurement: Measurement,
    metric: Metric,
    sides: tuple[Side, Side],
    primary: Sequence[PrimaryComparison],
    only_primary: bool,
) -> Iterator[Comparison]:
    def average(side: Side, *keys: Key, metric: Metric | None = None) -> Average | None:
        return next(filter(None, (grid.average(config, *keys, metric=metric) for config in side)), None)

    stored = [key for key in grid.keys(measurement.kind) if key != measurement.unperturbed_key]
    shared = [key for key in stored if all(average(side, key) for side in sides)]
    for name, keys in measurement.comparison_rows(shared, stored, metric.title):
        if (example := average(sides[0], *keys)) is None:
            continue
        is_primary = any(_is_about(each, measurement, metric, example, len(keys)) for each in primary)
        if (only_primary and not is_primary) or metric.why_undefined(example.sources):
            continue
        first, second = (average(side, *keys, metric=metric) for side in sides)
        # With other classes competing, they did not face one task.
        if first and second and len({each.identity.outputs for each in (*first.sources, *second.sources)}) == 1:
            title = f"{name}, {metric.title}" if only_primary else name
            test = PairedTest.between(first, second, is_primary)
            if measurement.adversarial:
                test = replace(test, masks_gradient=(_is_flagged(grid, sides[0]), _is_flagged(grid, sides[1])))
            yield Comparison(title, measurement, tuple(keys), test)


def _is_flagged(grid: Grid, side: Side) -> bool:
    runs = (run for config in side for run in grid.entries.get(config, {}).values())
    results = (entry.result for run in runs for entry in run.values() if entry.result)
    return any(result.is_audit and result.details.flags for result in results)


def _primary_comparisons(grid: Grid, first: Side, second: Side) -> list[PrimaryComparison]:
    pairs = [{one.name, other.name} for one in first for other in second]
    return [each for study in grid.studies for each in study.primary if {each.first, each.second} in pairs]


def _is_about(
    primary: PrimaryComparison, measurement: Measurement, metric: Metric, average: Average, conditions: int
) -> bool:
    """Whether `primary` names this very mean of so many conditions, and no larger or smaller one."""
    if metric is not metric_named(primary.metric or measurement.tested_metric or measurement.metric):
        return False
    selector = ConditionSelector.parse(primary.condition)
    measured = [result.identity.condition for result in average.sources]
    if not all(map(selector.matches, measured)):
        return False
    if selector.name in measurement.means:
        return not selector.detail and conditions == len(measurement.means[selector.name])
    return conditions == 1 and bool(columns_for(selector, measured))
