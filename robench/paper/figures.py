"""The paper's Figures 5 and 6."""

from dataclasses import replace

import pandas as pd

from robench.paper.lineup import baseline_of, by_budget, gain, headline
from robench.paper.tables import ATTACK_ROWS
from robench.reporting.figure import FigureKind, caption_for, cell_frame, grouped_bars
from robench.reporting.style import Chart, Style, add_legend, line_style, new_figure
from robench.results.grid import ACCURACY, Grid


def figure5(grid: Grid) -> Chart | None:
    data = cell_frame(
        grid,
        [({"model": c.label, "attack": n}, grid.cell(c, *k)) for c in headline(grid) for n, k in ATTACK_ROWS.items()],
    )
    if data.empty:
        return None
    figure, (axes,) = new_figure(f"Adversarial robustness ({grid.source})", 2.5)
    order = [name for name in ATTACK_ROWS if name in set(data["attack"])]
    add_legend(figure, grouped_bars(axes, data, "attack", order, "model"))
    axes.set_xticks(range(len(order)), order, rotation=40, ha="right", rotation_mode="anchor")
    return Chart("figure5", caption_for(grid, "Figure 5. Accuracy under each attack.", data), figure, data)


def figure6(grid: Grid) -> Chart | None:
    configs = [config for config in by_budget(grid) if grid.cell(config.tinted_twin, ACCURACY)]
    if not configs:
        return None
    bars, gains = [], []
    for training, tinted in (("plain training", False), ("tinted training", True)):
        for config in configs:
            own, labels = (
                grid.cell(replace(config, tinted=tinted), ACCURACY),
                {"model": config.label, "training": training},
            )
            baseline = baseline_of(grid, config)
            bars.append((labels | {"quantity": "accuracy"}, own))
            gains.append(
                (
                    labels | {"quantity": "gain"},
                    gain([own], [grid.cell(baseline and replace(baseline, tinted=tinted), ACCURACY)]),
                )
            )
    accuracy, gained, order = cell_frame(grid, bars), cell_frame(grid, gains), [config.label for config in configs]
    heights = [2] if gained.empty else [2, 1]
    title = f"Shortcut learning ({grid.source})"
    figure, panels = new_figure(title, 1.2 + 0.75 * sum(heights), len(heights), sharex=True, height_ratios=heights)
    handles = grouped_bars(panels[0], accuracy, "model", order, "training")
    if not gained.empty:
        trainings = list(accuracy["training"].unique())
        for training, rows in gained.groupby("training"):
            panels[1].plot(
                [order.index(m) for m in rows["model"]], rows["mean"], **line_style(trainings.index(training))
            )
        panels[1].axhline(0, color="#777777", linewidth=0.6, zorder=0)
        panels[1].set_ylabel("Gain over\nDeiT (%)")
    slant: Style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len("".join(order)) > 50 else {}
    panels[-1].set_xticks(range(len(order)), order, **slant)
    add_legend(figure, handles)
    text = "Figure 6. Accuracy on untinted images, after training on plain and on class-tinted ones."
    return Chart("figure6", caption_for(grid, text, accuracy), figure, pd.concat([accuracy, gained]))


PAPER_FIGURES = (FigureKind("figure5", figure5), FigureKind("figure6", figure6))
