"""The median of the smallest breaking perturbations."""

from functools import partial

import numpy as np

from robench.reporting.table import TABLES, Digits, Table, TableKind
from robench.results.grid import Cell, Grid

LENGTH = Digits(partial(np.format_float_positional, precision=3, fractional=False, trim="-"), precise_below=np.inf)


def radius_table(grid: Grid) -> Table:
    about = "Each image's smallest breaking perturbation, on pixels from 0 to 1. A misclassified image counts as 0."
    table = Table.about(grid, "Radius", about, ("Norm", "Model"))
    for key in grid.keys("radius"):
        for config in grid.all_configs():
            if average := grid.average(config, key):
                radii = np.array([entry.correct for entry in average.entries])
                for name, values in (("Median", np.median(radii, axis=1)), ("Mean", radii.mean(axis=1))):
                    spread = float(values.std(ddof=1)) if len(values) > 1 else None
                    cell = Cell(
                        float(values.mean()),
                        spread,
                        len(values),
                        radii.shape[1],
                        flags=average.flags,
                        sources=average.sources,
                    )
                    table.set((f"{key[1]}; {key[2]}", config.full_label), ("", name), cell, LENGTH)
    return table


TABLES.add(TableKind("radii", radius_table, "It needs robench radius.", headline=True))
