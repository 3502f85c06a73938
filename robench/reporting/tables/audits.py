"""The worst case, by threat model."""

from collections.abc import Callable, Sequence

import numpy as np

from robench.core.flags import Audit
from robench.reporting.table import TABLES, Table, TableKind
from robench.results.grid import Cell, Grid
from robench.results.number_formats import COST, PERCENT, RATIO, NumberFormat

DETAILS: Sequence[tuple[tuple[str, str], Callable[[Audit], float | None], NumberFormat]] = (
    (("Fixation", "Clean"), lambda audit: audit.compute.clean_fixation if audit.compute else None, RATIO),
    (("Fixation", "Attacked"), lambda audit: audit.compute.attacked_fixation if audit.compute else None, RATIO),
    (("GMACs", "Clean"), lambda audit: audit.compute.clean_gmacs if audit.compute else None, COST),
    (("GMACs", "Attacked"), lambda audit: audit.compute.attacked_gmacs if audit.compute else None, COST),
)


def worst_case_table(grid: Grid) -> Table:
    caption = "Accuracy (%) when an image must survive every attack within the bound."
    table = Table.about(grid, "Worst case", caption, ("Threat model", "Model"))
    for key in grid.keys("audit"):
        for config in grid.all_configs():
            if cell := grid.cell(config, key):
                row = (f"{key[1]}; {key[2]}", config.full_label)
                table.set(row, ("Accuracy", "Clean"), _detail(cell, lambda audit: audit.clean_accuracy), PERCENT)
                table.set(row, ("Accuracy", "Worst case"), cell)
                for column, read, digits in DETAILS:
                    if detail := _detail(cell, read):
                        table.set(row, column, detail, digits)
    if DETAILS[0][0] in table.columns:
        table.legend.append(
            "'Attacked' is after an attack within the same bound that tries to raise the model's compute."
        )
    return table


def _detail(worst_case: Cell, read: Callable[[Audit], float | None]) -> Cell | None:
    """The mean over the seeds of something that their audits stored."""
    audits = [result.stored_parts[0].details.audit for result in worst_case.sources]
    values = [value for audit in audits if audit and (value := read(audit)) is not None]
    if len(values) < len(audits):
        return None
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Cell(float(np.mean(values)), std, len(values), sources=worst_case.sources)


TABLES.add(TableKind("worst_case", worst_case_table, "It needs robench audit.", headline=True))
