"""Accuracy per class."""

import textwrap
from collections.abc import Iterator

import numpy as np

from robench.core.condition import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS
from robench.core.data_names import describe_class
from robench.reporting.figure import (
    FIGURES,
    FigureKind,
    ModelStyles,
    caption_for,
    cell_frame,
    error_bars,
    flagged_label,
    mark_chance,
)
from robench.reporting.omissions import omission
from robench.reporting.style import Chart, add_legend, new_figure
from robench.results.classes import classes_of
from robench.results.grid import Average, Cell, Grid
from robench.results.statistics import interval

QUANTITIES = {"Clean": (ACCURACY,), "Mean under attack": ALL_ATTACKS, "Mean under corruption": ALL_CORRUPTIONS}
MOST_SHOWN = 20


def per_class(grid: Grid) -> Chart | None:
    points = [
        ({"model": config.label, "quantity": title, "class": name, "images": cell.images}, cell)
        for config in grid.featured or grid.configs()
        for title, keys in QUANTITIES.items()
        if (average := grid.average(config, *keys))
        for name, cell in _by_class(average)
    ]
    if (data := cell_frame(grid, points)).empty:
        return None
    titles = [title for title in QUANTITIES if title in set(data["quantity"])]
    ranked = data[data["quantity"] == titles[0]].groupby("class")["mean"].mean().sort_values(kind="stable")
    shown, models, styles, handles = ranked.index[:MOST_SHOWN], list(data["model"].unique()), ModelStyles(grid), {}
    height = 1 + len(shown) * min(0.4, 0.08 + 0.05 * len(models))
    figure, panels = new_figure(f"Accuracy per class ({grid.source})", height, 1, len(titles), sharey=True)
    for (model, title), own in data.groupby(["model", "quantity"], sort=False):
        rows, style = own.set_index("class").reindex(shown), styles.line(model, linestyle="none")
        places = np.arange(len(shown)) + 0.7 * ((models.index(model) + 0.5) / len(models) - 0.5)
        drawn = panels[titles.index(title)].errorbar(
            rows["mean"], places, xerr=error_bars(rows), elinewidth=0.5, **style
        )
        handles[model] = drawn.lines[0]
    for axes, title in zip(panels, titles, strict=True):
        flagged = flagged_label(title, data[data["quantity"] == title])
        axes.set(title=flagged, xlabel="Accuracy (%)", xlim=(-3, 103), ylim=(len(shown) - 0.5, -0.5))
        axes.set_yticks(range(len(shown)), [textwrap.fill(describe_class(name)[:40], 20) for name in shown])
        axes.grid(axis="x")
    add_legend(figure, handles | mark_chance(grid, *panels, upright=True))
    which = f"The {len(shown)} hardest of {len(ranked)} classes" if len(ranked) > len(shown) else "The classes"
    text = f"{which}, the hardest first. A class without a marker had no image in that sample."
    left_out = omission(grid, grid.featured or grid.configs(), ["clean", "attack", "corruption"])
    return Chart("per_class", caption_for(grid, text, data, left_out=left_out), figure, data)


def _by_class(average: Average) -> Iterator[tuple[str, Cell]]:
    if average.per_image is None:
        return
    classes = classes_of(average.sources[0])
    for name in dict.fromkeys(classes):
        scores = average.per_image[classes == name]
        yield (
            str(name),
            Cell(
                100 * float(scores.mean()), None, len(average.per_seed), len(scores), *interval(scores), average.flags
            ),
        )


FIGURES.add(FigureKind("per_class", per_class))
