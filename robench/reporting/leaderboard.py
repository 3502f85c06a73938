"""The table that heads a report: every model, by every kind of result."""

from robench.reporting.table import COST, Table
from robench.results.grid import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, GMACS, Cell, Config, Grid


def accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return {
        "Clean": grid.cell(config, ACCURACY),
        "Attacks": grid.cell(config, *ALL_ATTACKS),
        "Corruptions": grid.cell(config, *ALL_CORRUPTIONS),
        "Tinted training": grid.cell(config and config.tinted_twin, ACCURACY),
    }


def leaderboard(grid: Grid) -> Table:
    table = Table.about(grid, "Leaderboard", "Accuracy (%).", ("Model",), "clean", "attack", "corruption")
    audits = grid.keys("audit")
    for config in grid.configs():
        row = (config.label,)
        for name, cell in accuracies(grid, config).items():
            table.set(row, ("", name), cell)
        for key in audits:
            twins = sum(other[1] == key[1] for other in audits) > 1
            table.set(row, ("", f"Worst case, {key[1]}" + (f" ({key[2]})" if twins else "")), grid.cell(config, key))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS), COST)
    table.columns = {
        column: digits
        for column, digits in table.columns.items()
        if any((row, column) in table.cells for row in table.rows)
    }
    return table
