"""Accuracy at every epsilon, from each image's smallest breaking perturbation."""

import numpy as np
import pandas as pd

from robench.core.threat import in_levels
from robench.reporting.figure import FIGURES, FigureKind, caption_for, cell_frame, flagged_label
from robench.reporting.style import Chart, Style, add_legend, line_style, new_figure
from robench.results.grid import Cell, Config, Grid, Key
from robench.results.statistics import interval

POINTS, SHARE_SHOWN = 101, 0.98


def radius(grid: Grid) -> Chart | None:
    found = [
        (config, key, average)
        for key in grid.keys("radius")
        for config in grid.configs() + grid.configs(tinted=True)
        if (average := grid.average(config, key))
    ]
    if not found:
        return None
    norms, handles, frames = sorted({str(key[1]).partition(",")[0] for _, key, _ in found}), {}, []
    figure, panels = new_figure(f"Accuracy against epsilon ({grid.source})", 2.6, 1, len(norms), sharey=True)
    names = list(dict.fromkeys(_name(config, key) for config, key, _ in found))
    for axes, norm in zip(panels, norms, strict=True):
        own = [(config, key, average) for config, key, average in found if str(key[1]).startswith(norm)]
        radii = [np.array([entry.correct for entry in average.entries]) for *_, average in own]
        end = 1.05 * max(1e-6, *(float(np.quantile(each, SHARE_SHOWN)) for each in radii))
        scale = 255 if in_levels(end, norm) else 1
        for (config, key, average), by_seed in zip(own, radii, strict=True):
            labels = {"model": config.full_label, "measured as": key[1]}
            points = [
                (labels | {"eps": eps}, _cell(by_seed > eps, average.flags)) for eps in np.linspace(0, end, POINTS)
            ]
            frames.append(curve := cell_frame(grid, points))
            name = _name(config, key)
            style: Style = line_style(names.index(name)) | {"markevery": POINTS // 5}
            (handles[flagged_label(name, curve)],) = axes.plot(scale * curve["eps"], curve["mean"], **style)
            axes.fill_between(
                scale * curve["eps"], curve["ci_low"], curve["ci_high"], color=style["color"], alpha=0.15, lw=0
            )
        axes.set(xlabel=f"{norm.capitalize()} epsilon" + (", in 255ths" if scale > 1 else ""), ylim=(-3, 103))
        axes.grid()
    panels[0].set_ylabel("Accuracy (%)")
    add_legend(figure, handles)
    text, data = (
        "The share of images whose smallest breaking perturbation is larger, as a mean over seeds.",
        pd.concat(frames),
    )
    return Chart("radius", caption_for(grid, text, data, "Bands: 95% interval over images."), figure, data)


def _name(config: Config, key: Key) -> str:
    """With what follows the norm in the key, such as whose gradients were used."""
    return "".join([config.full_label, *str(key[1]).partition(",")[1:]])


def _cell(holds: np.ndarray, flags: tuple[str, ...]) -> Cell:
    """From whether each image holds, by seed."""
    per_seed = 100 * holds.mean(axis=1)
    spread = float(per_seed.std(ddof=1)) if len(holds) > 1 else None
    low, high = interval(holds.mean(axis=0))
    return Cell(float(per_seed.mean()), spread, len(holds), holds.shape[1], low, high, flags)


FIGURES.add(FigureKind("radius", radius))
