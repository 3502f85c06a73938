"""Accuracy against epsilon, from audits."""

from dataclasses import asdict

import pandas as pd

from robench.core.threat import THREATS
from robench.reporting.figure import FIGURES, FigureKind, ModelStyles, flagged_label
from robench.reporting.formats import FLAG
from robench.reporting.style import COLOURS, Chart, Style, add_legend, new_figure
from robench.results.grid import Grid
from robench.results.summary import summarize


def epsilon(grid: Grid) -> Chart | None:
    source, styles = grid.data, ModelStyles(grid)
    audits = [
        (config, result)
        for key in grid.keys("audit")
        for config in grid.all_configs()
        if (average := grid.average(config, key))
        for result in average.sources
    ]
    rows: list[dict[str, object]] = []
    for config, result in audits:
        if (
            result.details.audit is None or len(result.details.audit.curve) < 2
        ):  # a union, or a model without a gradient
            continue
        summary = summarize(result, result.details.flags)
        labels: dict[str, object] = {
            "data": source,
            "model": summary.model,
            "configuration": config.full_label,
            "norm": summary.settings["norm"],
            "flags": "; ".join(summary.flags),
        }
        rows += [labels | {"attack": "pgd", **asdict(point)} for point in result.details.audit.curve]
        rows.append(labels | {"attack": "worst case", "eps": summary.settings["eps"], "accuracy": summary.accuracy})
    if not rows:
        return None
    data = pd.DataFrame(rows).drop_duplicates(["model", "norm", "attack", "eps"]).sort_values("eps", kind="stable")
    norms, handles = sorted(data["norm"].unique()), {}
    figure, panels = new_figure(f"Accuracy against epsilon ({source})", 2.5, 1, len(norms), sharey=True)
    for model, own in data.groupby("configuration"):
        for (norm, attack), runs in own.groupby(["norm", "attack"]):
            curve = runs.groupby("eps", as_index=False)["accuracy"].mean()
            axes, style = panels[norms.index(norm)], styles.line(model)
            if attack == "pgd":
                (handles[flagged_label(str(model), own)],) = axes.plot(curve["eps"], curve["accuracy"], **style)
            else:
                ring: Style = {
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
        axes.set(
            xlabel="Epsilon, in 255ths" if norm == "linf" else THREATS[norm].axis_label,
            title=THREATS[norm].title,
            ylim=(-3, 103),
        )
        axes.minorticks_off()
        axes.grid()
    panels[0].set_ylabel("Accuracy (%)")
    (handles["worst case"],) = panels[0].plot([], [], "o", markersize=8, markerfacecolor="none", color=COLOURS[-1])
    add_legend(figure, handles)
    text = "Means over seeds. Lines: a short PGD on the model's own gradient. Open markers: the audit's worst case."
    if data["flags"].astype(bool).any():
        text += f" {FLAG} Its own gradient is flagged by the audit."
    return Chart("epsilon", text, figure, data)


# It serves an audit's checks. The radius has the curve that a reader should see.
FIGURES.add(FigureKind("epsilon", epsilon, on_page=False))
