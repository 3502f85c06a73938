"""Training curves."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from robench.reporting.figure import FIGURES, FigureKind, ModelStyles
from robench.reporting.style import Chart, Style, add_legend, new_figure
from robench.results.grid import Config, Grid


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
