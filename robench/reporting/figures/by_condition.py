"""Figures of accuracy by severity, compute, corruption, class and epoch."""

import textwrap
from itertools import product

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from robench.core.class_names import describe_class
from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.core.flags import FLAG
from robench.reporting.figure import (
    BANDS,
    FIGURES,
    GREY,
    Chart,
    FigureKind,
    ModelStyles,
    Style,
    add_legend,
    caption_for,
    cell_frame,
    draw_band,
    error_bars,
    flagged_label,
    mark_chance,
    new_figure,
)
from robench.reporting.table import omission
from robench.reporting.tables.built_in import accuracies
from robench.reporting.weaknesses import gists
from robench.results.grid import GMACS, Config, Grid
from robench.results.groups import grouped
from robench.results.store import classes_of


def severity(grid: Grid) -> Chart | None:
    points = [
        (
            {"model": config.label, "corruption": name, "severity": level},
            grid.cell(config, ("corruption", name if level else "clean", level)),
        )
        for config in grid.featured or grid.configs()
        for name in CORRUPTION_SUITE
        if any(grid.cell(config, ("corruption", name, level)) for level in SEVERITIES)
        for level in (0, *SEVERITIES)
    ]
    if (data := cell_frame(grid, points)).empty:
        return None
    names = list(data["corruption"].unique())
    columns = min(5, len(names))
    rows = -(-len(names) // columns)
    title = f"Accuracy against severity ({grid.source})"
    figure, panels = new_figure(title, 1.0 + 1.0 * rows, rows, columns, sharex=True, sharey=True)
    handles, styles = {}, ModelStyles(grid)
    for model, own in data.groupby("model", sort=False):
        for name, curve in own.groupby("corruption"):
            curve = curve.set_index("severity").reindex(range(6))  # a line must not bridge what was not measured
            style = styles.line(model, markersize=2.5)
            handles[flagged_label(str(model), own)] = draw_band(panels[names.index(name)], curve.index, curve, style)
    for index, axes in enumerate(panels):
        axes.set(xticks=range(6), ylim=(0, 104), visible=index < len(names))
        axes.set_title(names[index].replace("_", " ") if index < len(names) else "", fontsize=7.5)
        axes.set_xlabel("Severity" if index >= len(names) - columns else "")
        axes.grid(axis="y")
    figure.supylabel("Accuracy (%)")
    add_legend(figure, handles | mark_chance(grid, *panels))
    text = "Accuracy at each severity of each corruption. Severity 0 is the crop that they start from, uncorrupted."
    left_out = omission(grid, grid.featured or grid.configs(), ["corruption"])
    return Chart("severity", caption_for(grid, text, data, BANDS, left_out), figure, data)


def compute(grid: Grid) -> Chart | None:
    titles = {"Clean": "Clean", "Attacks": "Mean under attack", "Corruptions": "Mean under corruption"}
    points = [
        (
            {
                "model": Config(c.model, qualifier=c.qualifier).label,
                "budget": c.budget,
                "configuration": c.label,
                "gmacs": cost.mean,
                "quantity": title,
            },
            cells[name],
        )
        for c in grid.configs()
        if (cost := grid.cell(c, GMACS)) and (cells := accuracies(grid, c))
        for name, title in titles.items()
    ]
    if (data := cell_frame(grid, points)).empty:
        return None
    shown = [title for title in titles.values() if title in set(data["quantity"])]
    figure, panels = new_figure(f"Accuracy against compute ({grid.source})", 2.3, 1, len(shown), sharex=True)
    handles, styles = {}, ModelStyles(grid)
    for (_, title), curve in data.groupby(["model", "quantity"], sort=False):
        axes = panels[shown.index(str(title))]
        axes.plot(curve["gmacs"], curve["mean"], color=GREY, linewidth=0.5)
        for label, point in curve.groupby("configuration", sort=False):
            style = styles.line(label, linestyle="none", markersize=4.5, elinewidth=0.5)
            handles[str(label)] = axes.errorbar(point["gmacs"], point["mean"], error_bars(point), **style).lines[0]
        for row in curve[curve["flags"] != ""].itertuples():
            axes.annotate(FLAG, (row.gmacs, row.mean), (4, 2), textcoords="offset points")
    for axes, title in zip(panels, shown, strict=True):
        axes.set(title=title, xlabel="GMACs")
        axes.set_xlim(0, 1.1 * data["gmacs"].max())
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.grid()
    panels[0].set_ylabel("Accuracy (%)")
    add_legend(figure, handles)
    text = "Accuracy against the cost of a clean image. Each panel has its own scale."
    text += " A line joins one model's budgets." * bool(data["budget"].notna().any())
    left_out = omission(grid, [config for config in grid.configs() if grid.cell(config, GMACS)], ["clean"])
    return Chart("compute", caption_for(grid, text, data, left_out=left_out), figure, data)


FIGURES.add(FigureKind("severity", severity))
FIGURES.add(FigureKind("compute", compute))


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
    names = [name for name in CORRUPTION_SUITE if name in set(data["corruption"])]
    columns = min(PANELS_IN_A_ROW, len(models))
    rows = -(-len(models) // columns)
    title = f"Accuracy (%) by corruption and severity ({grid.source})"
    figure, panels = new_figure(title, 0.4 + (0.6 + 0.14 * len(names)) * rows, rows, columns, sharey=True)
    for axes, (model, own) in zip(panels, models, strict=False):
        values = own.pivot(index="corruption", columns="severity", values="mean")
        values = values.reindex(index=names, columns=SEVERITIES).to_numpy()
        edges = np.arange(len(SEVERITIES) + 1) + 0.5, np.arange(len(names) + 1) - 0.5
        axes.pcolormesh(*edges, values, cmap=colormaps["cividis"], vmin=0, vmax=top)
        for (row, column), value in np.ndenumerate(values):
            text, ink = (
                ("\N{EN DASH}", GREY) if np.isnan(value) else (f"{value:.0f}", ON_LIGHT if value > top / 2 else ON_DARK)
            )
            axes.text(column + 1, row, text, color=ink, ha="center", va="center", fontsize=6.5)
        axes.set(
            title=textwrap.fill(flagged_label(str(model), own), 70 // columns), xticks=SEVERITIES, xlabel="Severity"
        )
        axes.set_yticks(range(len(values)), [name.replace("_", " ") for name in names])
        axes.set_ylim(len(values) - 0.5, -0.5)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    for axes in panels[len(models) :]:
        axes.remove()
    text = "Accuracy under each corruption. Lighter is higher, on one scale for all panels."
    gaps = "A dash was not run." if len(data) < len(models) * len(names) * len(SEVERITIES) else ""
    left_out = omission(grid, grid.featured or grid.configs(), ["corruption"])
    return Chart("heat_map", caption_for(grid, text, data, gaps, left_out), figure, data)


FIGURES.add(FigureKind("heat_map", heat_map))


MOST_SHOWN = 20


def per_class(grid: Grid) -> Chart | None:
    points, quantities = [], list(gists(grid))
    for config, gist in product(grid.featured or grid.configs(), quantities):
        if average := grid.average(config, *gist.keys):
            for name, part in average.by_group(grouped(classes_of(average.sources[0]))).items():
                labels = {"model": config.label, "quantity": gist.title, "class": name}
                points.append((labels | {"images": part.scores[0].images}, part.cell()))
    if (data := cell_frame(grid, points)).empty:
        return None
    titles = [gist.title for gist in quantities if gist.title in set(data["quantity"])]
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
        flagged = textwrap.fill(flagged_label(title, data[data["quantity"] == title]), 72 // len(titles))
        axes.set(title=flagged, xlabel="Accuracy (%)", xlim=(-3, 103), ylim=(len(shown) - 0.5, -0.5))
        axes.set_yticks(range(len(shown)), [textwrap.fill(describe_class(name)[:40], 20) for name in shown])
        axes.grid(axis="x")
    add_legend(figure, handles | mark_chance(grid, *panels, upright=True))
    which = f"The {len(shown)} hardest of {len(ranked)} classes" if len(ranked) > len(shown) else "The classes"
    text = f"{which}, the hardest first. A class without a marker had no image in that sample."
    left_out = omission(grid, grid.featured or grid.configs(), ["clean", "attack", "corruption"])
    return Chart("per_class", caption_for(grid, text, data, left_out=left_out), figure, data)


FIGURES.add(FigureKind("per_class", per_class))


def training(grid: Grid) -> Chart | None:
    runs = [(each.run, pd.DataFrame(each.metrics)) for each in grid.trainings]
    if not runs:
        return None
    titles = {"loss": "Training loss", "val_accuracy": "Validation accuracy (%)", "val_fixation": "Effective fixation"}
    data = pd.concat(
        metrics.filter(["epoch", *titles]).assign(
            data=grid.data, model=Config(run.model, run.budget).label, tinted=bool(run.tinted), seed=run.seed
        )
        for run, metrics in runs
    )
    shown = [column for column in titles if column in data]
    figure, panels = new_figure(f"Training curves ({grid.data})", 2.2, 1, len(shown), sharex=True)
    handles, styles = {}, ModelStyles(grid)
    for (model, tinted, _), curve in data.groupby(["model", "tinted", "seed"]):
        label = f"{model}, tinted" if tinted else model
        style: Style = {"markevery": max(1, len(curve) // 4), "markersize": 3, "linewidth": 0.9} | styles.line(label)
        for axes, column in zip(panels, shown, strict=True):
            (line,) = axes.plot(curve["epoch"], curve[column], **style)
            handles[label] = line
    for axes, column in zip(panels, shown, strict=True):
        axes.set(title=titles[column], xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid()
    add_legend(figure, handles)
    return Chart("training", "One line per run. Tinted runs are validated on untinted images.", figure, data)


FIGURES.add(FigureKind("training", training))
