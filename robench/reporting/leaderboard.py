"""The table that heads a report: every model, by every kind of result."""

from dataclasses import dataclass

from robench.reporting.formats import FLAG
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


@dataclass(frozen=True)
class Finding:
    title: str
    model: str
    value: str
    close: list[str]
    """The models whose intervals overlap the leader's."""


def findings(board: Table) -> list[Finding]:
    """For each column of the leaderboard, who leads and whether the lead is clear."""
    found = []
    for column, digits in board.columns.items():
        cells = [(row[0], board.cells[row, column]) for row in board.rows if (row, column) in board.cells]
        cheapest = digits is COST
        (name, best), *others = sorted(cells, key=lambda pair: pair[1].mean, reverse=not cheapest)
        close = [
            other for other, cell in others if best.low is not None and cell.high is not None and cell.high >= best.low
        ]
        value = digits.mean(best.mean) + ("" if cheapest else "%") + (FLAG if best.flags else "")
        found.append(Finding("Fewest GMACs" if cheapest else column[1], name, value, close))
    return found
