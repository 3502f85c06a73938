"""All the paired tests between two configurations: one for each condition or mean that both have."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from robench.core.condition import Key
from robench.results.columns import columns_for
from robench.results.grid import Average, Config, Grid
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import METRICS, Metric, metric_named
from robench.results.paired_tests import PairedTest, with_holm
from robench.results.selector import ConditionSelector
from robench.results.study_records import PrimaryComparison

Side = Collection[Config]


@dataclass(frozen=True)
class Comparison:
    name: str
    measurement: Measurement
    keys: tuple[Key, ...]
    """The conditions that it averages."""
    test: PairedTest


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
    for name, keys in measurement.comparison_rows(shared, stored, metric):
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
    return any(result.measurement.flags_of_the_model(result) for result in results)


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
