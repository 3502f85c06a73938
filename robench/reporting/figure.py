"""What a report's figure is, the registry of those in every report, and the parts that they share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from robench.core.registry import Registry
from robench.core.workspace import Workspace
from robench.reporting.formats import FLAG
from robench.reporting.style import Chart, bar_style, styled
from robench.results.grid import Cell, Grid
from robench.results.query import Choice, query
from robench.results.stock import read_stocks

ERROR_BARS = "Error bars: 95% interval over images."


@dataclass(frozen=True)
class FigureKind:
    name: str
    """Of its files."""
    draw: Callable[[Grid], Chart | None]
    """None where nothing that it shows was measured."""


FIGURES: Registry[FigureKind] = Registry("figure", "robench.reporting.figures")


def cell_frame(grid: Grid, points: Sequence[tuple[Mapping[str, object], Cell | None]]) -> pd.DataFrame:
    rows = [
        {"data": grid.source, **labels, "mean": cell.mean, "std": cell.std, "seeds": cell.seeds}
        | {"ci_low": cell.low, "ci_high": cell.high, "flags": "; ".join(cell.flags)}
        for labels, cell in points
        if cell
    ]
    return pd.DataFrame(rows).astype({"ci_low": float, "ci_high": float}) if rows else pd.DataFrame()


def error_bars(rows: pd.DataFrame) -> np.ndarray:
    return np.array([rows["mean"] - rows["ci_low"], rows["ci_high"] - rows["mean"]]).clip(min=0)


def flagged_label(name: str, rows: pd.DataFrame) -> str:
    return f"{name} {FLAG}" if rows["flags"].astype(bool).any() else name


def caption_for(grid: Grid, text: str, data: pd.DataFrame, intervals: str = ERROR_BARS) -> str:
    parts = [text] if grid.published else [text, intervals]
    if data["flags"].astype(bool).any():
        parts.append(f"{FLAG} Flagged: not to be trusted.")
    return " ".join(parts)


def grouped_bars(axes: Axes, data: pd.DataFrame, x: str, order: Sequence[str], series: str) -> dict[str, object]:
    groups, handles = data.groupby(series, sort=False), dict[str, object]()
    width = 0.8 / len(groups)
    for index, (name, rows) in enumerate(groups):
        positions = np.array([order.index(value) for value in rows[x]]) + (index + 0.5) * width - 0.4
        whiskers = {"elinewidth": 0.5, "ecolor": "#333333"}
        bars = axes.bar(positions, rows["mean"], width, yerr=error_bars(rows), error_kw=whiskers, **bar_style(index))
        handles[flagged_label(str(name), rows)] = bars
    axes.set_ylabel("Accuracy (%)")
    axes.set_ylim(bottom=0)
    axes.grid(axis="y")
    return handles


def write_figure(name: str, workspace: Workspace, data: str, keys: Collection[str]) -> Path | None:
    """One figure alone, of the stored results with these keys. Returns its PNG."""
    grid = query(next(read_stocks(workspace, data)), Choice(only=lambda result: result.identity.key in keys)).grid
    with styled():
        chart = FIGURES[name].draw(grid)
    if chart is None:
        return None
    chart.save(folder := workspace.report_folder(data))
    return folder / f"{name}.png"
