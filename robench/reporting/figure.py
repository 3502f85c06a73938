"""What a report's figure is, the registry of those in every report, and the parts that they share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.lines import Line2D

from robench.core.registry import Registry
from robench.core.workspace import Workspace
from robench.reporting.formats import FLAG
from robench.reporting.style import GREY, Chart, Style, bar_style, line_style, styled
from robench.results.current import read_all_sets
from robench.results.grid import Cell, Config, Grid
from robench.results.query import Choice, query
from robench.results.store import Result

BANDS = "Bands: 95% interval over images."
ERROR_BARS = "Error bars: 95% interval over images."


@dataclass(frozen=True)
class FigureKind:
    name: str
    """Of its files."""
    draw: Callable[[Grid], Chart | None]
    """None where nothing that it shows was measured."""
    why_absent: str = ""
    """Where the page should say so."""
    on_page: bool = True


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


def caption_for(grid: Grid, text: str, data: pd.DataFrame, intervals: str = ERROR_BARS, left_out: str = "") -> str:
    """`intervals` explains the bars or bands, and `left_out` is the sentence of `omission`."""
    parts = [text, left_out] if grid.published else [text, intervals, left_out]
    if data["flags"].astype(bool).any():
        parts.append(f"{FLAG} Flagged: not to be trusted.")
    return " ".join(filter(None, parts))


class ModelStyles:
    """Each configuration's one colour, marker and dashes, by its full label. A tinted one is drawn hollow."""

    def __init__(self, grid: Grid) -> None:
        configs = {*grid.entries, *(Config.of(each.run) for each in grid.trainings)}
        plain = sorted({replace(config, tinted=False) for config in configs}, key=lambda config: config.order)
        plain.sort(key=lambda config: config not in grid.featured)  # they get the colours that differ most
        self._places = {
            replace(config, tinted=tinted).full_label: (index, tinted)
            for index, config in enumerate(plain)
            for tinted in (False, True)
        }

    def line(self, label: object, **changes: object) -> Style:
        index, tinted = self._places[str(label)]
        return line_style(index) | changes | ({"markerfacecolor": "white", "linewidth": 0.6} if tinted else {})

    def bar(self, label: object) -> Style:
        index, tinted = self._places[str(label)]
        style = bar_style(index)
        return {"facecolor": "none", "edgecolor": style["color"], "linewidth": 1} if tinted else style


def draw_bars(axes: Axes, positions: np.ndarray, width: float, rows: pd.DataFrame, style: Style) -> BarContainer:
    """A row without a mean is unmeasured. It and a zero both have no height, so each is spelt out."""
    whiskers = {"elinewidth": 0.5, "ecolor": "black"}
    for position, mean, flags in zip(positions, rows["mean"], rows["flags"].fillna(""), strict=True):
        text = "not run" if np.isnan(mean) else ("0" if mean == 0 else "") + (FLAG if flags else "")
        top = np.nan_to_num(rows["ci_high"].fillna(rows["mean"]).to_numpy()[positions == position][0])
        turn = 90 * np.isnan(mean)
        if text:
            axes.annotate(
                text, (position, top), (0, 2), textcoords="offset points", ha="center", fontsize=5.5, rotation=turn
            )
    axes.set_ylabel("Accuracy (%)")
    axes.grid(True, axis="y")
    return axes.bar(positions, rows["mean"].fillna(0), width, yerr=error_bars(rows), error_kw=whiskers, **style)


def mark_chance(grid: Grid, *panels: Axes, upright: bool = False) -> dict[str, Line2D]:
    """Returns its entry for the legend."""
    if len(grid.chance) != 1:
        return {}
    style: Style = {"color": GREY, "linewidth": 0.9, "linestyle": (0, (1, 1.5)), "zorder": 1.5}
    lines = [(axes.axvline if upright else axes.axhline)(grid.chance[0], **style) for axes in panels]
    return {"chance": lines[0]}


def draw_band(axes: Axes, x: pd.Series, rows: pd.DataFrame, style: Style) -> Line2D:
    axes.fill_between(x, rows["ci_low"], rows["ci_high"], color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(x, rows["mean"], **style)[0]


def write_figure(name: str, workspace: Workspace, data: str, keys: Collection[str]) -> Path | None:
    """One figure alone, of the stored results with these keys and their models' worst cases. Returns its PNG."""
    stored_set = next(read_all_sets(workspace, data))
    models = {result.identity.model for result in stored_set.results if result.identity.key in keys}

    def is_shown(result: Result) -> bool:
        is_worst_case = result.is_audit and not result.is_derived and result.identity.model in models
        return result.identity.key in keys or is_worst_case

    grid = query(stored_set, Choice(only=is_shown)).grid
    with styled():
        chart = FIGURES[name].draw(grid)
    if chart is None:
        return None
    chart.save(folder := workspace.report_folder(data))
    return folder / f"{name}.png"
