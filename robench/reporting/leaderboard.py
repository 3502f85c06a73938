"""The table that heads a report: every model, by every kind of result."""

from collections.abc import Iterator
from dataclasses import dataclass

from robench.core.condition import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, Key
from robench.reporting.table import Table
from robench.results.grid import GMACS, Cell, Config, Grid, number_format_for
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import METRICS, Metric


@dataclass(frozen=True)
class Headline:
    """One number that sums up a measurement."""

    title: str
    measurement: Measurement
    keys: tuple[Key, ...]

    @property
    def metric(self) -> Metric:
        return METRICS[self.measurement.metric]

    def cell(self, grid: Grid, config: Config) -> Cell | None:
        return grid.cell(config, *self.keys, metric=None if grid.published else self.metric)


def headlines(grid: Grid) -> Iterator[Headline]:
    """A suite's mean, and each result of any other measurement."""
    for measurement in all_measurements():
        if measurement.is_suite:
            yield Headline(
                measurement.title, measurement, next(iter(measurement.means.values()), ((measurement.kind,),))
            )
        else:
            title = title_in_metric(measurement, METRICS[measurement.metric])
            for key in grid.keys(measurement.kind):
                yield Headline(title_with_settings(title, key, grid), measurement, (key,))


def title_in_metric(measurement: Measurement, metric: Metric) -> str:
    """As in "Worst case", "Median radius" or "Clean GMACs". An accuracy goes without saying."""
    if metric.name == Measurement.metric:
        return measurement.title
    if measurement.title.lower() in metric.title.lower():
        return metric.title
    return f"{measurement.title} {metric.title.lower() if metric.title[1:].islower() else metric.title}"


def title_with_settings(title: str, key: Key, grid: Grid) -> str:
    """For a result that stands alone. Its images are named only where others with its settings have different ones."""
    kind, settings, images, *_ = key
    has_twins = sum(other[1] == settings for other in grid.keys(str(kind))) > 1
    return ", ".join(filter(None, [title, str(settings)])) + (f" ({images})" if has_twins else "")


def accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return {
        "Clean": grid.cell(config, ACCURACY),
        "Attacks": grid.cell(config, *ALL_ATTACKS),
        "Corruptions": grid.cell(config, *ALL_CORRUPTIONS),
        "Tinted training": grid.cell(config and config.tinted_twin, ACCURACY),
    }


def leaderboard(grid: Grid) -> Table:
    """It has only the columns in which something is measured."""
    kinds = [measurement.kind for measurement in all_measurements()]
    table = Table.about(grid, "Leaderboard", "Accuracy (%), unless a column names another metric.", ("Model",), *kinds)
    configs = grid.configs()
    columns = [(each.title, each.metric, [each.cell(grid, config) for config in configs]) for each in headlines(grid)]
    columns.append(
        ("Tinted training", METRICS["accuracy"], [grid.cell(each.tinted_twin, ACCURACY) for each in configs])
    )
    columns.append(("GMACs", METRICS["gmacs"], [grid.cell(config, GMACS) for config in configs]))
    table.rows = [(config.label,) for config in configs]
    for title, metric, cells in columns:
        if any(cells):
            table.metrics["", title] = metric
            for config, cell in zip(configs, cells, strict=True):
                table.set((config.label,), ("", title), cell, number_format_for(metric, cells))
    return table
