"""Accuracy against severity, and against compute."""

from matplotlib.ticker import MaxNLocator

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.reporting.figure import (
    BANDS,
    FIGURES,
    FigureKind,
    ModelStyles,
    caption_for,
    cell_frame,
    draw_band,
    error_bars,
    flagged_label,
    mark_chance,
)
from robench.reporting.formats import FLAG
from robench.reporting.leaderboard import accuracies
from robench.reporting.omissions import omission
from robench.reporting.style import GREY, Chart, add_legend, new_figure
from robench.results.grid import GMACS, Config, Grid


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
    text = "Accuracy at each severity of each corruption."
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
    text = "Accuracy against the cost of a clean image. A line joins one model's budgets. Each panel has its own scale."
    left_out = omission(grid, [config for config in grid.configs() if grid.cell(config, GMACS)], ["clean"])
    return Chart("compute", caption_for(grid, text, data, left_out=left_out), figure, data)


FIGURES.add(FigureKind("severity", severity))
FIGURES.add(FigureKind("compute", compute))
