"""Accuracy by corruption and severity."""

import textwrap
from itertools import product

import numpy as np
from matplotlib import colormaps

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.reporting.figure import FIGURES, FigureKind, caption_for, cell_frame, flagged_label
from robench.reporting.omissions import omission
from robench.reporting.style import GREY, Chart, new_figure
from robench.results.grid import Grid

PANELS_IN_A_ROW = 4
# Not quite black and white, which a dark theme would swap.
ON_LIGHT, ON_DARK = "#111111", "#fefefe"


def heat_map(grid: Grid) -> Chart | None:
    points = [
        ({"model": config.label, "corruption": name, "severity": level}, grid.cell(config, ("corruption", name, level)))
        for config, name, level in product(grid.featured or grid.configs(), CORRUPTION_SUITE, SEVERITIES)
    ]
    if (data := cell_frame(grid, points)).empty:
        return None
    models, top = data.groupby("model", sort=False), max(1.0, data["mean"].max())
    columns = min(PANELS_IN_A_ROW, len(models))
    rows = -(-len(models) // columns)
    title = f"Accuracy (%) by corruption and severity ({grid.source})"
    figure, panels = new_figure(title, 0.4 + 2.7 * rows, rows, columns, sharey=True)
    for axes, (model, own) in zip(panels, models, strict=False):
        values = own.pivot(index="corruption", columns="severity", values="mean")
        values = values.reindex(index=CORRUPTION_SUITE, columns=SEVERITIES).to_numpy()
        axes.pcolormesh(SEVERITIES, range(len(values)), values, cmap=colormaps["cividis"], vmin=0, vmax=top)
        for (row, column), value in np.ndenumerate(values):
            text, ink = (
                ("\N{EN DASH}", GREY) if np.isnan(value) else (f"{value:.0f}", ON_LIGHT if value > top / 2 else ON_DARK)
            )
            axes.text(column + 1, row, text, color=ink, ha="center", va="center", fontsize=6.5)
        axes.set(
            title=textwrap.fill(flagged_label(str(model), own), 70 // columns), xticks=SEVERITIES, xlabel="Severity"
        )
        axes.set_yticks(range(len(values)), [name.replace("_", " ") for name in CORRUPTION_SUITE])
        axes.set_ylim(len(values) - 0.5, -0.5)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    for axes in panels[len(models) :]:
        axes.remove()
    text = "Accuracy under each corruption. Lighter is higher, on one scale for all panels."
    gaps = "A dash was not run." if len(data) < len(models) * len(CORRUPTION_SUITE) * len(SEVERITIES) else ""
    left_out = omission(grid, grid.featured or grid.configs(), ["corruption"])
    return Chart("heat_map", caption_for(grid, text, data, gaps, left_out), figure, data)


FIGURES.add(FigureKind("heat_map", heat_map))
