"""Accuracy against the queries that a black-box attack may spend on an image."""

import numpy as np
from matplotlib.axes import Axes

from robench.reporting.figure import BANDS, FIGURES, FigureKind, caption_for
from robench.reporting.style import Chart
from robench.reporting.survival import Panel, draw_panels, thresholds_of
from robench.results.grid import Grid
from robench.results.store import Result

POINTS = 80


def queries(grid: Grid) -> Chart | None:
    panels = []
    for key in grid.keys("attack"):
        if lines := thresholds_of(grid, key, _queries_to_break):
            average = grid.average(next(iter(lines)), key)
            assert average is not None
            settings = average.sources[0].identity.condition.settings
            budget = settings["steps"] * settings.get("restarts", 1)
            counts = np.unique(np.append(0, np.geomspace(1, budget, POINTS).round()))
            panels.append(Panel(key, lines, counts, "Queries for each image", adjust=_log_axis_with_zero))
    if not panels:
        return None
    figure, data = draw_panels(grid, "Accuracy against queries", panels, "queries", "Accuracy (%)")
    text = "Accuracy against the number of times that an attack without gradients may ask for the model's scores."
    return Chart("queries", caption_for(grid, text, data, BANDS), figure, data)


def _queries_to_break(result: Result) -> np.ndarray | None:
    columns = result.columns("queries", "correct")
    return np.where(columns["correct"], np.inf, columns["queries"]) if "queries" in columns else None


def _log_axis_with_zero(axes: Axes) -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")


FIGURES.add(FigureKind("queries", queries))
