"""Certified accuracy at a few radii."""

from robench.reporting.table import TABLES, Table, TableKind
from robench.results.grid import Grid
from robench.results.measurement import measurement_of
from robench.results.metric import METRICS
from robench.results.number_formats import THREE_DIGITS
from robench.results.selector import ConditionSelector


def certified_table(grid: Grid) -> Table:
    caption = "Accuracy (%) of the smoothed classifier that is certified at each L2 radius, and the median radius."
    table = Table.about(grid, "Certified accuracy", caption, ("Smoothing", "Model"))
    conditions = {result.identity.condition.key: result.identity.condition for result in grid.results()}
    rows = {
        (f"{conditions[key].changes}; {key[2]}", config.full_label): (config, key)
        for key in grid.keys("certified")
        for config in grid.all_configs()
        if grid.average(config, key)
    }
    for row, (config, key) in rows.items():
        for column in measurement_of("certified").table_columns(ConditionSelector("certified"), [conditions[key]]):
            table.set(row, ("Certified at", column.title.split()[-1]), grid.cell(config, key, metric=column.metric))
    table.columns = dict(sorted(table.columns.items(), key=lambda each: float(each[0][1])))
    for row, (config, key) in rows.items():
        table.set(row, ("Radius", "Median"), grid.cell(config, key, metric=METRICS["median_radius"]), THREE_DIGITS)
    return table


TABLES.add(TableKind("certified", certified_table, "It needs robench certify.", headline=True))
