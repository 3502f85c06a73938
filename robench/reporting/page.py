"""index.html: the whole report in one file that needs no network."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from robench.reporting import formats
from robench.reporting.grid import Grid
from robench.reporting.style import Chart
from robench.reporting.tables import Table


def render_page(
    grid: Grid, board: Table, tables: Sequence[Table], charts: Sequence[tuple[Chart, bytes]], **more: Any
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pictures = [(chart, base64.b64encode(png).decode()) for chart, png in charts]
    return environment.get_template("page.html").render(
        grid=grid, board=board, tables=tables, pictures=pictures, findings=findings(board), formats=formats, **more
    )


def findings(board: Table) -> list[dict[str, Any]]:
    """For each column of the leaderboard, who leads and whether the lead is clear."""
    found = []
    for column in board.columns:
        cells = [(row[0], board.cells[row, column]) for row in board.rows if (row, column) in board.cells]
        cheapest = column[1] == "GMACs"
        (name, best), *others = sorted(cells, key=lambda pair: pair[1].mean, reverse=not cheapest)
        close = [
            other for other, cell in others if best.low is not None and cell.high is not None and cell.high >= best.low
        ]
        value = formats.number(best.mean, column) + "%" * (not cheapest) + formats.FLAG * bool(best.flags)
        found.append(
            {"title": "Fewest GMACs" if cheapest else column[1], "model": name, "value": value, "close": close}
        )
    return found
