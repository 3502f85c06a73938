"""Accuracy under each attack that was run at several bounds."""

from robench.core.condition import BEFORE_ATTACK, Key
from robench.core.threat import format_eps, in_levels
from robench.reporting.figure import (
    BANDS,
    FIGURES,
    FigureKind,
    ModelStyles,
    caption_for,
    cell_frame,
    draw_band,
    flagged_label,
    mark_chance,
)
from robench.reporting.style import Chart, add_legend, new_figure
from robench.results.grid import Grid

PANELS_IN_A_ROW = 3


def _sweeps(grid: Grid) -> dict[str, dict[float, Key]]:
    """By the attack's name and its other changes."""
    sweeps: dict[str, dict[float, Key]] = {}
    for condition in (result.identity.condition for result in grid.results()):
        if condition.kind == "attack" and "eps" in condition.settings:
            name = " ".join(
                [condition.name, *(part for part in condition.shown_changes.split() if not part.startswith("eps="))]
            )
            sweeps.setdefault(name, {})[condition.settings["eps"]] = condition.key
    return {
        name: dict(sorted({0.0: BEFORE_ATTACK, **keys}.items()))
        for name, keys in sorted(sweeps.items())
        if len(keys) > 1
    }


def sweep(grid: Grid) -> Chart | None:
    sweeps, configs = _sweeps(grid), grid.all_configs()
    data = cell_frame(
        grid,
        [
            ({"model": config.full_label, "attack": name, "eps": eps}, grid.cell(config, key))
            for name, keys in sweeps.items()
            for config in configs
            if any(grid.cell(config, key) for key in keys.values() if key != BEFORE_ATTACK)
            for eps, key in keys.items()
        ],
    )
    if data.empty:
        return None
    rows, columns, handles = -(-len(sweeps) // PANELS_IN_A_ROW), min(len(sweeps), PANELS_IN_A_ROW), {}
    title = f"Accuracy under attack, by the bound ({grid.source})"
    figure, panels = new_figure(title, 0.7 + 1.7 * rows, rows, columns, sharey=True)
    for axes, (name, keys) in zip(panels, sweeps.items(), strict=False):
        whole_levels = any(format_eps(eps, "linf").endswith("/255") for eps in keys)
        scale = 255 if whole_levels and in_levels(max(keys), "linf") else 1
        for model, curve in data[data["attack"] == name].groupby("model", sort=False):
            label = flagged_label(str(model), data[data["model"] == model])
            handles[label] = draw_band(axes, scale * curve["eps"], curve, ModelStyles(grid).line(model))
        axes.set(title=name, xlabel="Epsilon, in 255ths" if scale > 1 else "Epsilon", ylim=(-3, 103))
        axes.grid()
    for axes in panels[len(sweeps) :]:
        axes.remove()
    for axes in panels[::columns]:
        axes.set_ylabel("Accuracy (%)")
    add_legend(figure, handles | mark_chance(grid, *panels[: len(sweeps)]))
    return Chart("sweep", caption_for(grid, "Means over seeds.", data, BANDS), figure, data)


FIGURES.add(FigureKind("sweep", sweep))
