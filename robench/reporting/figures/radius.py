"""Accuracy at every epsilon, from each image's smallest adversarial perturbation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from robench.core.threat import in_levels
from robench.reporting.figure import (
    BANDS,
    FIGURES,
    FigureKind,
    ModelStyles,
    caption_for,
    cell_frame,
    draw_band,
    flagged_label,
    mark_chance,
)
from robench.reporting.style import Chart, add_legend, new_figure
from robench.results.grid import Cell, Grid
from robench.results.statistics import interval

POINTS, SHARE_SHOWN = 101, 0.98
# On a linear axis, a curve this many times shorter than the longest is squeezed against the edge.
UNEVEN = 3


def radius(grid: Grid) -> Chart | None:
    """A panel for each way of measuring, so that a configuration has one line in it."""
    if not (keys := grid.keys("radius")):
        return None
    radii = {
        (key, config): (np.array([score.records["value"] for score in average.scores]), average.flags)
        for key in keys
        for config in grid.all_configs()
        if (average := grid.average(config, key))
    }
    columns, styles, handles, frames = min(2, len(keys)), ModelStyles(grid), {}, []
    rows = -(-len(keys) // columns)
    figure, panels = new_figure(f"Accuracy against epsilon ({grid.source})", 0.6 + 2 * rows, rows, columns, sharey=True)
    for axes, key in zip(panels, keys, strict=False):
        norm = str(key[1]).partition(",")[0]
        alike = [by_seed for (other, _), (by_seed, _) in radii.items() if str(other[1]).startswith(norm)]
        ends = [1.05 * max(1e-6, float(np.quantile(each, SHARE_SHOWN))) for each in alike]
        end, uneven = max(ends), max(ends) > UNEVEN * min(ends)
        scale = 255 if in_levels(end, norm) else 1
        bounds = end * np.linspace(0, 1, POINTS) ** (2 if uneven else 1)
        for config in (config for other, config in radii if other == key):
            (by_seed, flags), labels = radii[key, config], {"model": config.full_label, "measured as": key[1]}
            points = [(labels | {"eps": eps}, _cell(by_seed > eps, flags)) for eps in bounds]
            frames.append(curve := cell_frame(grid, points))
            style = styles.line(config.full_label, markevery=POINTS // 5)
            handles[flagged_label(config.full_label, curve)] = draw_band(axes, scale * curve["eps"], curve, style)
        title = f"{key[1]}, {by_seed.shape[1]} images"
        axes.set(title=title, xlabel="Epsilon" + (", in 255ths" if scale > 1 else ""), ylim=(-3, 103))
        if uneven:
            _widen_small_bounds(axes, scale * end)
        axes.grid()
    for axes in panels[len(keys) :]:
        axes.remove()
    for axes in panels[::columns]:
        axes.set_ylabel("Accuracy (%)")
    add_legend(figure, handles | mark_chance(grid, *panels[: len(keys)]))
    data = pd.concat(frames)
    text = (
        "Accuracy against epsilon: the share of images that stay correct under any change of that size that was "
        "found, as a mean over seeds."
    )
    return Chart("radius", caption_for(grid, text, data, BANDS), figure, data)


def _widen_small_bounds(axes: Axes, end: float) -> None:
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
    ticks = [0, *(tick for tick in LogLocator(subs=(1, 2, 5)).tick_values(end / 30, end) if end / 30 <= tick <= end)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=f"{axes.get_xlabel()} (square-root scale)", xlim=(-end / 1000, 1.06 * end))


def _cell(holds: np.ndarray, flags: tuple[str, ...]) -> Cell:
    """From whether each image holds, by seed."""
    per_seed = 100 * holds.mean(axis=1)
    spread = float(per_seed.std(ddof=1)) if len(holds) > 1 else None
    low, high = interval(holds.mean(axis=0))
    return Cell(float(per_seed.mean()), spread, len(holds), holds.shape[1], low, high, flags)


FIGURES.add(FigureKind("radius", radius, "Accuracy against epsilon is not drawn. It needs robench radius."))
