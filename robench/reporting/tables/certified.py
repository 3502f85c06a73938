"""Certified accuracy at a few radii."""

from robench.metrics.certified import certified_accuracy
from robench.reporting.table import TABLES, Table, TableKind
from robench.results.certificates import radii_shown
from robench.results.grid import Grid
from robench.results.metric import METRICS
from robench.results.number_formats import THREE_DIGITS


def certified_table(grid: Grid) -> Table:
    caption = "Accuracy (%) of the smoothed classifier that is certified at each L2 radius, and the median radius."
    table = Table.about(grid, "Certified accuracy", caption, ("Smoothing", "Model"))
    rows = {}
    for key in grid.keys("certified"):
        for config in grid.all_configs():
            if average := grid.average(config, key):
                result = average.sources[0]
                row = (f"{key[1]}; {key[2]}", config.full_label)
                rows[row] = config, key
                for radius in radii_shown(result.identity.condition.settings):
                    cell = grid.cell(config, key, metric=certified_accuracy(radius))
                    table.set(row, ("Certified at", f"{radius:g}"), cell)
    table.columns = dict(sorted(table.columns.items(), key=lambda each: float(each[0][1])))
    for row, (config, key) in rows.items():
        table.set(row, ("Radius", "Median"), grid.cell(config, key, metric=METRICS["median_radius"]), THREE_DIGITS)
    return table


TABLES.add(TableKind("certified", certified_table, "It needs robench certify.", headline=True))
