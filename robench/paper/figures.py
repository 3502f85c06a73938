"""The paper's Figures 5 and 6."""

from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from robench.core.condition import ACCURACY, ATTACK_SUITE, BEFORE_ATTACK, Key
from robench.paper.tables import ATTACK_ROWS, attack_rows, baseline_of, by_budget, clean_gain, headline
from robench.reporting.figure import (
    ERROR_BARS,
    GREY,
    Chart,
    FigureKind,
    ModelStyles,
    Style,
    add_legend,
    caption_for,
    cell_frame,
    draw_bars,
    mark_chance,
    new_figure,
)
from robench.reporting.table import omission
from robench.results.grid import Grid

MOST_ATTACKS = 30  # whose names fit side by side


def figure5(grid: Grid) -> Chart | None:
    """Clean bars alone make no figure."""
    configs = [config for config in headline(grid) if set(grid.keys("attack", [config])) - {BEFORE_ATTACK}]
    if not configs:
        return None
    rows = {
        name: keys for name, keys in attack_rows(grid, configs).items() if any(grid.cell(c, *keys) for c in configs)
    }

    def stands_in(key: Key) -> bool:
        """Whether a model has this variant of an attack, and not the attack with its preset's settings."""
        standard = ATTACK_ROWS.get(grid.condition_at(key).name)
        return any(grid.cell(config, key) and not (standard and grid.cell(config, *standard)) for config in configs)

    order = [name for name, keys in rows.items() if name in ATTACK_ROWS or stands_in(keys[0])][:MOST_ATTACKS]
    handles, styles = dict[str, object](), ModelStyles(grid)
    points = [({"model": c.label, "attack": name}, grid.cell(c, *rows[name])) for c in configs for name in order]
    data, width = cell_frame(grid, points), 0.8 / len(configs)
    height = 2.5 + 0.035 * max(0, max(map(len, order)) - 8)
    figure, (axes,) = new_figure(f"Adversarial robustness ({grid.source})", height)
    for index, config in enumerate(configs):
        own = data[data["model"] == config.label].set_index("attack").reindex(order)
        positions = np.arange(len(order)) + (index + 0.5) * width - 0.4
        handles[config.label] = draw_bars(axes, positions, width, own, styles.bar(config.label))
    add_legend(figure, handles | mark_chance(grid, axes))
    axes.set_xticks(range(len(order)), order, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_ylim(0, max(10, 1.07 * axes.get_ylim()[1]))
    run = grid.names_measured("attack", configs) | rows.keys()
    text = "Figure 5. Accuracy under each attack."
    if len(rows) > len(order):
        text += f" Table 5 has {len(rows) - len(order)} more."
    if absent := [name for name in ATTACK_SUITE if name not in run]:
        text += f" Not run: {', '.join(absent)}."
    return Chart("figure5", caption_for(grid, text, data, left_out=omission(grid, configs, ["attack"])), figure, data)


def figure6(grid: Grid) -> Chart | None:
    configs = [config for config in by_budget(grid) if grid.cell(config.tinted_twin, ACCURACY)]
    if not configs:
        return None
    bars, gains = [], []
    for training, tinted in (("plain training", False), ("tinted training", True)):
        for config in configs:
            own, labels = replace(config, tinted=tinted), {"model": config.label, "training": training}
            bars.append((labels | {"quantity": "accuracy"}, grid.cell(own, ACCURACY)))
            gains.append((labels | {"quantity": "gain"}, clean_gain(grid, own, baseline_of(grid, own))))
    accuracy, gained, order = cell_frame(grid, bars), cell_frame(grid, gains), [config.label for config in configs]
    heights = [2] if gained.empty else [2, 1]
    title = f"Shortcut learning ({grid.source})"
    figure, panels = new_figure(title, 1.2 + 0.75 * sum(heights), len(heights), sharex=True, height_ratios=heights)
    styles, shifts = ModelStyles(grid), {"plain training": -0.2, "tinted training": 0.2}
    for place, config in enumerate(configs):
        own_rows = accuracy[accuracy["model"] == config.label].set_index("training")
        for (training, shift), label in zip(shifts.items(), (config.label, config.tinted_twin.full_label), strict=True):
            draw_bars(panels[0], np.array([place + shift]), 0.36, own_rows.reindex([training]), styles.bar(label))
            for row in gained.itertuples():
                if (row.model, row.training) == (config.label, training):
                    style = styles.line(label, linestyle="none", markersize=5, elinewidth=0.5)
                    whiskers = [[row.mean - row.ci_low], [row.ci_high - row.mean]]
                    panels[1].errorbar(place + shift, row.mean, whiskers, **style)
    keys = [Patch(color=GREY), Patch(facecolor="none", edgecolor=GREY)]
    handles = dict(zip(shifts, keys, strict=True)) | mark_chance(grid, panels[0])
    if not gained.empty:
        panels[1].margins(y=0.2)
        panels[1].axhline(0, color=GREY, linewidth=0.6, zorder=0)
        panels[1].set_ylabel("Gain over\nDeiT (%)")
    slant: Style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len("".join(order)) > 50 else {}
    panels[-1].set_xticks(range(len(order)), order, **slant)
    add_legend(figure, handles)
    text = "Figure 6. Accuracy on untinted images, after training on plain and on class-tinted ones."
    intervals = ERROR_BARS + ("" if gained.empty else " Those of the gains are paired.")
    if not gained.empty and accuracy["seeds"].min() > 1:
        intervals += " They allow for other seeds too."
    left_out = omission(grid, [*configs, *(config.tinted_twin for config in configs)], ["clean"])
    return Chart(
        "figure6", caption_for(grid, text, accuracy, intervals, left_out), figure, pd.concat([accuracy, gained])
    )


PAPER_FIGURES = (FigureKind("figure5", figure5), FigureKind("figure6", figure6))
