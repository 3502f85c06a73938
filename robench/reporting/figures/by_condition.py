"""Accuracy against severity, and against compute."""

from matplotlib.ticker import MaxNLocator

from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
from robench.reporting.figure import FIGURES, FigureKind, caption_for, cell_frame, error_bars, flagged_label
from robench.reporting.leaderboard import accuracies
from robench.reporting.style import Chart, add_legend, line_style, new_figure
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
    handles = {}
    for index, (model, own) in enumerate(data.groupby("model", sort=False)):
        for name, curve in own.groupby("corruption"):
            axes, style = panels[names.index(name)], line_style(index)
            (handles[flagged_label(str(model), own)],) = axes.plot(
                curve["severity"], curve["mean"], markersize=2.5, **style
            )
            axes.fill_between(
                curve["severity"], curve["ci_low"], curve["ci_high"], color=style["color"], alpha=0.15, linewidth=0
            )
    for index, axes in enumerate(panels):
        axes.set(xticks=range(6), ylim=(0, 104), visible=index < len(names))
        axes.set_title(names[index].replace("_", " ") if index < len(names) else "", fontsize=7.5)
        axes.set_xlabel("Severity" if index >= len(names) - columns else "")
        axes.grid(axis="y")
    figure.supylabel("Accuracy (%)")
    add_legend(figure, handles)
    text = "Accuracy at each severity of each corruption."
    return Chart("severity", caption_for(grid, text, data, "Bands: 95% interval over images."), figure, data)


def compute(grid: Grid) -> Chart | None:
    titles = {"Clean": "Clean", "Attacks": "Mean under attack", "Corruptions": "Mean under corruption"}
    points = [
        (
            {
                "model": Config(c.model, qualifier=c.qualifier).label,
                "budget": c.budget,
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
    handles = {}
    for index, (model, own) in enumerate(data.groupby("model", sort=False)):
        for title, curve in own.groupby("quantity"):
            drawn = panels[shown.index(str(title))].errorbar(
                curve["gmacs"], curve["mean"], error_bars(curve), elinewidth=0.5, **line_style(index)
            )
            handles[flagged_label(str(model), own)] = drawn.lines[0]
            for end in curve[
                curve["budget"].isin(curve["budget"].astype(float).agg(["min", "max"]).dropna())
            ].itertuples():
                axes = panels[shown.index(str(title))]
                axes.annotate(f"{end.budget:g}", (end.gmacs, end.mean), (3, -8), textcoords="offset points", fontsize=6)
    for axes, title in zip(panels, shown, strict=True):
        axes.set(title=title, xlabel="GMACs")
        axes.set_xlim(0, 1.1 * data["gmacs"].max())
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.grid()
    panels[0].set_ylabel("Accuracy (%)")
    add_legend(figure, handles)
    text = "Accuracy against the cost of a clean image. A line joins one model's budgets, labelled at its ends."
    return Chart("compute", caption_for(grid, text, data), figure, data)


FIGURES.add(FigureKind("severity", severity))
FIGURES.add(FigureKind("compute", compute))
