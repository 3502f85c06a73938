"""The median and mean of the smallest adversarial perturbations."""

from robench.core.keywords import group_by
from robench.reporting.table import TABLES, Table, TableKind
from robench.results.grid import Grid, number_format_for
from robench.results.metric import METRICS

COLUMNS = {"Median": "median_radius", "Mean": "mean_radius"}


def radius_table(grid: Grid) -> Table:
    caption = "The size of each image's smallest adversarial perturbation, where a misclassified image counts as 0."
    table = Table.about(grid, "Radius", caption, ("Norm", "Model"))
    table.legend.append("Pixels run from 0 to 1, so 1/255 is one grey level.")
    # Each norm has a unit of its own, and so columns of its own.
    by_norm = group_by(grid.keys("radius"), lambda key: str(key[1]).partition(",")[0])
    for norm, keys in by_norm.items():
        places = [(key, config) for key in keys for config in grid.all_configs() if grid.average(config, key)]
        cells = {
            (place, title): grid.cell(place[1], place[0], metric=METRICS[name])
            for place in places
            for title, name in COLUMNS.items()
        }
        digits = number_format_for(METRICS["mean_radius"], list(cells.values()))
        for ((key, config), title), cell in cells.items():
            table.set(
                (f"{key[1]}; {key[2]}", config.full_label), (norm if len(by_norm) > 1 else "", title), cell, digits
            )
    return table


TABLES.add(TableKind("radii", radius_table, "It needs robench radius.", headline=True))
