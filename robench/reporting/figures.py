"""The report's figures. Each is None where nothing that it shows was measured."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
from robench.reporting.formats import FLAG
from robench.reporting.grid import ATTACK_ROWS, CLEAN, GMACS, Cell, Config, Grid, tinted_twin
from robench.reporting.style import COLOURS, Chart, add_legend, bar_style, line_style, new_figure
from robench.reporting.tables import accuracies, gain
from robench.results.trainings import Training

NAMES = ("figure5", "figure6", "severity", "compute", "training", "epsilon")
ERROR_BARS = "Error bars: 95% interval over images."


def _frame(grid: Grid, points: Sequence[tuple[dict[str, Any], Cell | None]]) -> pd.DataFrame:
    rows = [
        {"data": grid.source, **labels, "mean": cell.mean, "std": cell.std, "seeds": cell.seeds}
        | {"ci_low": cell.low, "ci_high": cell.high, "flags": "; ".join(cell.flags)}
        for labels, cell in points
        if cell
    ]
    return pd.DataFrame(rows).astype({"ci_low": float, "ci_high": float}) if rows else pd.DataFrame()


def _errors(rows: pd.DataFrame) -> np.ndarray:
    return np.array([rows["mean"] - rows["ci_low"], rows["ci_high"] - rows["mean"]]).clip(min=0)


def _label(name: str, rows: pd.DataFrame) -> str:
    return name + f" {FLAG}" * bool(rows["flags"].astype(bool).any())


def _caption(grid: Grid, text: str, data: pd.DataFrame, bars: bool = True) -> str:
    flagged = f" {FLAG} Flagged: not to be trusted." * bool(data["flags"].astype(bool).any())
    return text + f" {ERROR_BARS}" * (bars and not grid.published) + flagged


def _grouped_bars(axes: Axes, data: pd.DataFrame, x: str, order: Sequence[str], series: str) -> dict[str, Any]:
    groups, handles = data.groupby(series, sort=False), {}
    width = 0.8 / len(groups)
    for index, (name, rows) in enumerate(groups):
        positions = np.array([order.index(value) for value in rows[x]]) + (index + 0.5) * width - 0.4
        whiskers = {"elinewidth": 0.5, "ecolor": "#333333"}
        bars = axes.bar(positions, rows["mean"], width, yerr=_errors(rows), error_kw=whiskers, **bar_style(index))
        handles[_label(str(name), rows)] = bars
    axes.set_ylabel("Accuracy (%)")
    axes.set_ylim(bottom=0)
    axes.grid(axis="y")
    return handles


def figure5(grid: Grid) -> Chart | None:
    data = _frame(
        grid,
        [({"model": c.label, "attack": n}, grid.cell(c, *k)) for c in grid.headline() for n, k in ATTACK_ROWS.items()],
    )
    if data.empty:
        return None
    figure, (axes,) = new_figure(f"Adversarial robustness ({grid.source})", 2.5)
    order = [name for name in ATTACK_ROWS if name in set(data["attack"])]
    add_legend(figure, _grouped_bars(axes, data, "attack", order, "model"))
    axes.set_xticks(range(len(order)), order, rotation=40, ha="right", rotation_mode="anchor")
    return Chart("figure5", _caption(grid, "Figure 5. Accuracy under each attack.", data), figure, data)


def figure6(grid: Grid) -> Chart | None:
    configs = [config for config in grid.by_budget() if grid.cell(tinted_twin(config), CLEAN)]
    if not configs:
        return None
    bars, gains = [], []
    for training, twin in (("plain training", lambda config: config), ("tinted training", tinted_twin)):
        for config in configs:
            own, labels = grid.cell(twin(config), CLEAN), {"model": config.label, "training": training}
            bars.append((labels | {"quantity": "accuracy"}, own))
            gains.append((labels | {"quantity": "gain"}, gain([own], [grid.cell(twin(grid.baseline(config)), CLEAN)])))
    accuracy, gained, order = _frame(grid, bars), _frame(grid, gains), [config.label for config in configs]
    heights = [2] if gained.empty else [2, 1]
    title = f"Shortcut learning ({grid.source})"
    figure, panels = new_figure(title, 1.2 + 0.75 * sum(heights), len(heights), sharex=True, height_ratios=heights)
    handles = _grouped_bars(panels[0], accuracy, "model", order, "training")
    if not gained.empty:
        trainings = list(accuracy["training"].unique())
        for training, rows in gained.groupby("training"):
            panels[1].plot(
                [order.index(m) for m in rows["model"]], rows["mean"], **line_style(trainings.index(training))
            )
        panels[1].axhline(0, color="#777777", linewidth=0.6, zorder=0)
        panels[1].set_ylabel("Gain over\nDeiT (%)")
    slant: dict[str, Any] = (
        {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len("".join(order)) > 50 else {}
    )
    panels[-1].set_xticks(range(len(order)), order, **slant)
    add_legend(figure, handles)
    text = "Figure 6. Accuracy on untinted images, after training on plain and on class-tinted ones."
    return Chart("figure6", _caption(grid, text, accuracy), figure, pd.concat([accuracy, gained]))


def severity(grid: Grid) -> Chart | None:
    points = [
        (
            {"model": config.label, "corruption": name, "severity": level},
            grid.cell(config, ("corruption", name if level else "clean", level)),
        )
        for config in grid.headline()
        for name in CORRUPTION_SUITE
        if any(grid.cell(config, ("corruption", name, level)) for level in SEVERITIES)
        for level in (0, *SEVERITIES)
    ]
    if (data := _frame(grid, points)).empty:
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
            (handles[_label(str(model), own)],) = axes.plot(curve["severity"], curve["mean"], markersize=2.5, **style)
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
    text = "Accuracy at each severity of each corruption." + " Bands: 95% interval over images." * (not grid.published)
    return Chart("severity", _caption(grid, text, data, bars=False), figure, data)


def compute(grid: Grid) -> Chart | None:
    titles = {"Acc.": "Clean", "Adv.": "Mean under attack", "Corr.": "Mean under corruption"}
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
    if (data := _frame(grid, points)).empty:
        return None
    shown = [title for title in titles.values() if title in set(data["quantity"])]
    figure, panels = new_figure(f"Accuracy against compute ({grid.source})", 2.3, 1, len(shown), sharex=True)
    handles = {}
    for index, (model, own) in enumerate(data.groupby("model", sort=False)):
        for title, curve in own.groupby("quantity"):
            drawn = panels[shown.index(str(title))].errorbar(
                curve["gmacs"], curve["mean"], _errors(curve), elinewidth=0.5, **line_style(index)
            )
            handles[_label(str(model), own)] = drawn.lines[0]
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
    return Chart("compute", _caption(grid, text, data), figure, data)


def training(source: str, trainings: Sequence[Training]) -> Chart | None:
    runs = [(each.run, pd.DataFrame(each.metrics)) for each in trainings]
    if not runs:
        return None
    titles = {"loss": "Training loss", "val_accuracy": "Validation accuracy (%)", "val_fixation": "Effective fixation"}
    data = pd.concat(
        metrics.filter(["epoch", *titles]).assign(
            data=source, model=Config(run.model, run.budget).label, tinted=bool(run.tinted), seed=run.seed
        )
        for run, metrics in runs
    )
    shown = [column for column in titles if column in data]
    figure, panels = new_figure(f"Training curves ({source})", 2.2, 1, len(shown), sharex=True)
    models, handles = list(data["model"].unique()), {}
    for (model, tinted, _), curve in data.groupby(["model", "tinted", "seed"]):
        index = models.index(model)
        style: dict[str, Any] = line_style(index) | {
            "linestyle": "--" if tinted else "-",
            "markevery": max(1, len(curve) // 4),
            "markersize": 2.5,
            "linewidth": 0.9,
        }
        for axes, column in zip(panels, shown, strict=True):
            (line,) = axes.plot(curve["epoch"], curve[column], **style)
            handles[model + ", tinted" * bool(tinted)] = line
    for axes, column in zip(panels, shown, strict=True):
        axes.set(title=titles[column], xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid()
    add_legend(figure, handles)
    return Chart("training", "One line per run. Tinted runs are validated on untinted images.", figure, data)


def epsilon(source: str, audits: Sequence[dict[str, Any]]) -> Chart | None:
    """From audit summaries: their `model`, `settings`, `accuracy`, `flags` and `curve`."""
    rows = [
        {"data": source, "model": audit["model"], "norm": audit["settings"]["norm"], "flags": "; ".join(audit["flags"])}
        | point
        for audit in audits
        for point in [
            *({"attack": "pgd", **each} for each in audit["curve"]),
            {"attack": "worst case", "eps": audit["settings"]["eps"], "accuracy": audit["accuracy"]},
        ]
    ]
    if not rows:
        return None
    data = pd.DataFrame(rows).drop_duplicates(["model", "norm", "attack", "eps"]).sort_values("eps", kind="stable")
    norms, handles = sorted(data["norm"].unique()), {}
    figure, panels = new_figure(f"Accuracy against epsilon ({source})", 2.5, 1, len(norms), sharey=True)
    for index, (model, own) in enumerate(data.groupby("model")):
        for (norm, attack), curve in own.groupby(["norm", "attack"]):
            axes, style = panels[norms.index(norm)], line_style(index)
            if attack == "pgd":
                (handles[_label(str(model), own)],) = axes.plot(curve["eps"], curve["accuracy"], **style)
            else:
                ring: dict[str, Any] = {
                    "linestyle": "none",
                    "markersize": 8,
                    "markerfacecolor": "none",
                    "clip_on": False,
                }
                axes.plot(curve["eps"], curve["accuracy"], **style | ring)
    for axes, norm in zip(panels, norms, strict=True):
        ticks = sorted(data.loc[data["norm"] == norm, "eps"].unique())
        axes.set_xscale("symlog", linthresh=ticks[1], linscale=0.3)
        axes.set_xticks(ticks, [f"{tick * (255 if norm == 'linf' else 1):.3g}" for tick in ticks])
        axes.set(xlabel="Linf epsilon, in 255ths" if norm == "linf" else "L2 epsilon", ylim=(-3, 103))
        axes.minorticks_off()
        axes.grid()
    panels[0].set_ylabel("Accuracy (%)")
    (handles["worst case"],) = panels[0].plot([], [], "o", markersize=8, markerfacecolor="none", color=COLOURS[-1])
    add_legend(figure, handles)
    text = "Lines: 20 steps of PGD on the model's own gradient. Open markers: the audit's worst case."
    return Chart(
        "epsilon", text + f" {FLAG} Flagged by the audit." * bool(data["flags"].astype(bool).any()), figure, data
    )
