"""The raw error under corruption, and mCE."""

from dataclasses import replace

from robench.core.condition import ACCURACY, ALL_CORRUPTIONS, BEFORE_CORRUPTION
from robench.metrics.mce import mce_of, why_no_mce
from robench.reporting.table import TABLES, Table, TableKind
from robench.results.grid import Cell, Config, Grid


def corruption_error_table(grid: Grid) -> Table:
    caption = "The raw error (%) is 100 minus the mean accuracy over 15 corruptions at 5 severities."
    table = Table.about(grid, "Corruption error", caption, ("Model",), "corruption")
    for config in grid.configs():
        if not (mean := grid.cell(config, *ALL_CORRUPTIONS)):
            continue
        low, high = (None if bound is None else 100 - bound for bound in (mean.high, mean.low))
        error = replace(mean, mean=100 - mean.mean, low=low, high=high, sample=None)
        table.set((config.label,), ("", "Raw error"), error)
        if _has_mce(grid, config):
            clean = grid.cell(config, BEFORE_CORRUPTION) or grid.cell(config, ACCURACY)
            mce = Cell(mce_of(grid, config), seeds=mean.seeds, flags=mean.flags, sources=mean.sources)
            relative = clean and Cell(
                mce_of(grid, config, clean), flags=mean.flags, sources=mean.sources + clean.sources
            )
            table.set((config.label,), ("", "mCE"), mce)
            table.set((config.label,), ("", "Relative mCE"), relative)
    if ("", "mCE") in table.columns:
        table.legend.append(
            "mCE divides each corruption's error by AlexNet's. Relative mCE first subtracts the clean errors."
        )
    else:
        table.legend.append("There is no mCE, which is defined for ImageNet's 1000 classes in the imagenet-c flavor.")
    return table


def _has_mce(grid: Grid, config: Config) -> bool:
    average = grid.average(config, ALL_CORRUPTIONS[0])
    if not average or not (result := average.entries[0].result):
        return False
    identity = result.identity
    return not why_no_mce(identity.sample.classes, identity.outputs, str(identity.condition.variant))


TABLES.add(TableKind("corruption_error", corruption_error_table, "It needs all 75 corruption cells."))
