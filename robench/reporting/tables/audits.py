"""The worst case, by threat model."""

from robench.reporting.table import COST, RATIO, TABLES, Table, TableKind
from robench.results.grid import Grid


def worst_case_table(grid: Grid) -> Table:
    about = (
        "Accuracy (%) when an image must survive every attack of the audit. The compute attack tries to open the "
        "gates within the same bound."
    )
    table = Table.about(grid, "Worst case", about, ("Threat model", "Model"))
    for key in grid.keys("audit"):
        for config in grid.all_configs():
            if cell := grid.cell(config, key):
                row = (f"{key[1]}; {key[2]}", config.full_label)
                table.set(row, ("Accuracy", "Clean"), grid.cell(config, ("audit detail", *key[1:], "clean")))
                table.set(row, ("Accuracy", "Worst case"), cell)
                for group, quantity, digits in (("Fixation", "fixation", RATIO), ("GMACs", "gmacs", COST)):
                    for when in ("clean", "attacked"):
                        if detail := grid.cell(config, ("audit detail", *key[1:], f"{when}_{quantity}")):
                            table.set(row, (group, when.capitalize()), detail, digits)
    return table


TABLES.add(TableKind("worst_case", worst_case_table, "It needs robench audit.", headline=True))
