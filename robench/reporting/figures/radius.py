"""Accuracy at every epsilon, from each image's smallest adversarial perturbation."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from robench.core.condition import Key
from robench.core.threat import THREATS, in_levels
from robench.reporting.figure import BANDS, FIGURES, FigureKind, caption_for
from robench.reporting.style import Chart
from robench.reporting.survival import Panel, draw_panels, thresholds_of
from robench.results.grid import Grid
from robench.results.radii import radii_of

POINTS = 101
SHARE_SHOWN = 0.98  # of the images of the most robust model, whose radii the axis covers
UNEVEN = 3  # on a linear axis, a curve this many times shorter than the longest is squeezed against the edge


def radius(grid: Grid) -> Chart | None:
    """A panel for each way of measuring, so that a configuration has one line in it."""
    lines = {key: thresholds_of(grid, key, radii_of) for key in grid.keys("radius")}
    if not lines:
        return None
    panels = []
    for key, own in lines.items():
        norm = _norm_of(key)
        alike = [each.by_seed for other in lines if _norm_of(other) == norm for each in lines[other].values()]
        ends = [1.05 * max(1e-6, float(np.quantile(each, SHARE_SHOWN))) for each in alike]
        end = max(ends)
        is_uneven = end > UNEVEN * min(ends)
        scale = 255 if in_levels(end, norm) else 1
        bounds = end * np.linspace(0, 1, POINTS) ** (2 if is_uneven else 1)
        label = "Epsilon, in 255ths" if scale > 1 else THREATS[norm].axis_label
        adjust = partial(_widen_small_bounds, end=scale * end) if is_uneven else Panel.adjust
        panels.append(Panel(key, own, bounds, label, scale, adjust))
    figure, data = draw_panels(grid, "Accuracy against epsilon", panels, "eps", "Accuracy (%)")
    text = (
        "Accuracy against epsilon: the share of images that stay correct under any change of that size that was "
        "found, as a mean over seeds."
    )
    return Chart("radius", caption_for(grid, text, data, BANDS), figure, data)


def _norm_of(key: Key) -> str:
    return str(key[1]).removeprefix("radius (").rstrip(")").partition(",")[0]


def _widen_small_bounds(axes: Axes, end: float) -> None:
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
    ticks = [0, *(tick for tick in LogLocator(subs=(1, 2, 5)).tick_values(end / 30, end) if end / 30 <= tick <= end)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=f"{axes.get_xlabel()} (square-root scale)", xlim=(-end / 1000, 1.06 * end))


FIGURES.add(FigureKind("radius", radius, "Accuracy against epsilon is not drawn. It needs robench radius."))
