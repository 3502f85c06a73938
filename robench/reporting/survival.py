"""Figures of the share of images that hold out beyond each value of something, such as a radius or a query."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robench.core.condition import Key
from robench.reporting.figure import ModelStyles, cell_frame, draw_band, flagged_label, mark_chance
from robench.reporting.style import add_legend, new_figure
from robench.results.grid import Cell, Config, Grid
from robench.results.statistics import interval

MARKERS = 5  # on a line


@dataclass(frozen=True)
class Thresholds:
    """Where each image of a configuration gives way."""

    by_seed: np.ndarray
    """[seeds, images]"""
    flags: tuple[str, ...]

    def cell_at(self, value: float) -> Cell:
        holds = self.by_seed > value
        per_seed = 100 * holds.mean(axis=1)
        spread = float(per_seed.std(ddof=1)) if len(holds) > 1 else None
        low, high = interval(holds.mean(axis=0))
        return Cell(float(per_seed.mean()), spread, len(holds), holds.shape[1], low, high, self.flags)


@dataclass(frozen=True)
class Panel:
    """One way of measuring, with a line for each configuration."""

    key: Key
    lines: Mapping[Config, Thresholds]
    values: np.ndarray
    """At which the lines are drawn."""
    label: str
    scale: float = 1
    """From `values` to the units of the axis."""
    adjust: Callable[[Axes], object] = lambda axes: None


def thresholds_of(grid: Grid, key: Key, read: Callable[..., np.ndarray | None]) -> dict[Config, Thresholds]:
    """`read` returns them for one result, or None if it has none."""
    found = {}
    for config in grid.all_configs():
        if average := grid.average(config, key):
            by_seed = [values for result in average.sources if (values := read(result)) is not None]
            if len(by_seed) == len(average.sources):
                found[config] = Thresholds(np.array(by_seed), average.flags)
    return found


def draw_panels(grid: Grid, title: str, panels: list[Panel], column: str, y_label: str) -> tuple[Figure, pd.DataFrame]:
    """Return the figure, and its points with their values in `column`."""
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure, all_axes = new_figure(f"{title} ({grid.source})", 0.6 + 2 * rows, rows, columns, sharey=True)
    styles = ModelStyles(grid)
    handles = {}
    frames = []
    for axes, panel in zip(all_axes, panels, strict=False):
        for config, thresholds in panel.lines.items():
            labels = {"model": config.full_label, "measured as": panel.key[1]}
            curve = cell_frame(grid, [(labels | {column: value}, thresholds.cell_at(value)) for value in panel.values])
            frames.append(curve)
            style = styles.line(config.full_label, markevery=max(1, len(panel.values) // MARKERS))
            handles[flagged_label(config.full_label, curve)] = draw_band(
                axes, panel.scale * curve[column], curve, style
            )
        axes.set(title=f"{panel.key[1]}, {thresholds.by_seed.shape[1]} images", xlabel=panel.label, ylim=(-3, 103))
        panel.adjust(axes)
        axes.grid()
    for axes in all_axes[len(panels) :]:
        axes.remove()
    for axes in all_axes[::columns]:
        axes.set_ylabel(y_label)
    add_legend(figure, handles | mark_chance(grid, *all_axes[: len(panels)]))
    return figure, pd.concat(frames)
