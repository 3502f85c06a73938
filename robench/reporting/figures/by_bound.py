"""Figures of accuracy against what an attacker may spend: the size of a change, or queries.

- `radius` counts an image as broken from the least bound at which the radius, an audit or any stored attack broke it. A
  line on the model's "own gradients" is lowered likewise, and left out beside an adaptive one. The axis is a square
  root where one curve is over three times as long as another.
- `sweep` is one named attack's accuracy, lowered to any audited worst case within the bound. Rings mark the audits, and
  crosses the attack alone where it leaves more.
- `epsilon` is the short PGD that an audit's checks run on a few images, lowered to any worst case that is known. It is
  not on the page.
- `certified` and `queries` are the accuracy against the certified radius, and against Square's queries.
"""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import attrgetter

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from robench.core.condition import BEFORE_ATTACK, Key
from robench.core.flags import FLAG
from robench.core.threat import THREATS, format_eps, in_levels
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
    flagged_label,
    mark_chance,
    new_figure,
)
from robench.results.grid import Cell, Config, Grid
from robench.results.measurement import measurement_of
from robench.results.radii import largest_radius, radii_of
from robench.results.statistics import interval
from robench.results.store import Result
from robench.results.worst_case import bound_of, is_random, smallest_breaks, threat_of

MARKERS = 5  # on a line
AT_MOST = "pgd, or less where known"


@dataclass(frozen=True)
class Thresholds:
    """Where each image of a configuration gives way."""

    by_seed: np.ndarray
    """[seeds, images]"""
    flags: tuple[str, ...]

    def cell_at(self, value: float) -> Cell:
        holds = self.by_seed > value
        per_seed = 100 * holds.mean(axis=1)
        spread = float(per_seed.std(ddof=1)) if len(holds) > 1 else None
        low, high = interval(holds.mean(axis=0))
        return Cell(float(per_seed.mean()), spread, len(holds), holds.shape[1], low, high, self.flags)


@dataclass(frozen=True)
class Panel:
    """One way of measuring, with a line for each configuration."""

    key: Key
    lines: Mapping[Config, Thresholds]
    values: np.ndarray
    """At which the lines are drawn."""
    label: str
    scale: float = 1
    """From `values` to the units of the axis."""
    adjust: Callable[[Axes], object] = lambda axes: None


def thresholds_of(grid: Grid, key: Key, read: Callable[..., np.ndarray | None]) -> dict[Config, Thresholds]:
    """`read` returns them for one result, or None if it has none."""
    found = {}
    for config in grid.all_configs():
        if (average := grid.average(config, key)) and average.sources:  # a published value has no records
            by_seed = [values for result in average.sources if (values := read(result)) is not None]
            if len(by_seed) == len(average.sources):
                found[config] = Thresholds(np.array(by_seed), average.flags)
    return found


def new_panels(
    title: str, count: int, in_a_row: int, margin: float, height: float, y_label: str = "Accuracy (%)"
) -> tuple[Figure, list[Axes]]:
    """So many panels for percentages, each `height` inches high."""
    columns = min(in_a_row, count)
    rows = -(-count // columns)
    figure, panels = new_figure(title, margin + height * rows, rows, columns, sharey=True)
    for place, axes in enumerate(panels[:count]):
        axes.set(ylim=(-3, 103), ylabel="" if place % columns else y_label)
        axes.grid()
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def draw_panels(grid: Grid, title: str, panels: list[Panel], column: str, y_label: str) -> tuple[Figure, pd.DataFrame]:
    """Return the figure, and its points with their values in `column`."""
    figure, all_axes = new_panels(f"{title} ({grid.source})", len(panels), 2, 0.6, 2, y_label)
    styles = ModelStyles(grid)
    handles = {}
    frames = []
    for axes, panel in zip(all_axes, panels, strict=True):
        for config, thresholds in panel.lines.items():
            labels = {"model": config.full_label, "measured as": panel.key[1]}
            curve = cell_frame(grid, [(labels | {column: value}, thresholds.cell_at(value)) for value in panel.values])
            frames.append(curve)
            style = styles.line(config.full_label, markevery=max(1, len(panel.values) // MARKERS))
            handles[flagged_label(config.full_label, curve)] = draw_band(
                axes, panel.scale * curve[column], curve, style
            )
        axes.set(title=f"{panel.key[1]}, {thresholds.by_seed.shape[1]} images", xlabel=panel.label)
        panel.adjust(axes)
    add_legend(figure, handles | mark_chance(grid, *all_axes))
    return figure, pd.concat(frames)


RADIUS_POINTS = 101
SHARE_SHOWN = 0.98  # of the images of the most robust model, whose radii the axis covers
UNEVEN = 3  # on a linear axis, a curve this many times shorter than the longest is squeezed against the edge


def radius(grid: Grid) -> Chart | None:
    """A panel for each way of measuring, so that a configuration has one line in it."""
    lines = {key: thresholds_of(grid, key, partial(_least_known_radii, grid)) for key in grid.keys("radius")}
    norms = {key: grid.condition_at(key).settings["norm"] for key in lines}
    if not lines:
        return None
    # Lowered to what is known, a line on a model's own gradients would repeat that of its adaptive search.
    adaptive = {norms[key]: lines[key] for key in lines if not grid.condition_at(key).settings.get("own_gradients")}
    lines = {
        key: own
        for key, own in lines.items()
        if own is adaptive.get(norms[key]) or not own.keys() <= adaptive.get(norms[key], {}).keys()
    }
    panels = []
    for key, own in lines.items():
        norm = norms[key]
        alike = [each.by_seed for other in lines if norms[other] == norm for each in lines[other].values()]
        ends = [1.05 * max(1e-6, float(np.quantile(each, SHARE_SHOWN))) for each in alike]
        end = max(ends)
        is_uneven = end > UNEVEN * min(ends)
        scale = 255 if in_levels(end, norm) else 1
        bounds = end * np.linspace(0, 1, RADIUS_POINTS) ** (2 if is_uneven else 1)
        label = "Epsilon, in 255ths" if scale > 1 else THREATS[norm].axis_label
        adjust = partial(_widen_small_bounds, end=scale * end) if is_uneven else Panel.adjust
        panels.append(Panel(key, own, bounds, label, scale, adjust))
    figure, data = draw_panels(grid, "Accuracy against epsilon", panels, "eps", "Accuracy (%)")
    text = (
        "Accuracy against epsilon: the share of images that stay correct under any change of that size that was "
        "found, as a mean over seeds."
    )
    return Chart("radius", caption_for(grid, text, data, BANDS), figure, data)


def _least_known_radii(grid: Grid, result: Result) -> np.ndarray:
    """An audit or an attack may have broken an image within less."""
    condition, radii = result.identity.condition, radii_of(result)
    if is_random(result):
        return radii
    return np.minimum(radii, smallest_breaks(result, condition.settings["norm"], grid.known))


def _widen_small_bounds(axes: Axes, end: float) -> None:
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
    ticks = [0, *(tick for tick in LogLocator(subs=(1, 2, 5)).tick_values(end / 30, end) if end / 30 <= tick <= end)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=f"{axes.get_xlabel()} (square-root scale)", xlim=(-end / 1000, 1.06 * end))


FIGURES.add(FigureKind("radius", radius, "Accuracy against epsilon is not drawn. It needs robench radius."))


CERTIFIED_POINTS = 211  # of which the last ten lie beyond the largest radius, so that the drop to 0 shows


def certified(grid: Grid) -> Chart | None:
    conditions = {key: grid.condition_at(key) for key in grid.keys("certified")}
    if not conditions:
        return None
    panels = []
    for key, condition in conditions.items():
        radii = np.linspace(0, 1.05 * largest_radius(condition.settings), CERTIFIED_POINTS)
        panels.append(Panel(key, thresholds_of(grid, key, radii_of), radii, "L2 radius"))
    figure, data = draw_panels(
        grid, "Certified accuracy of the smoothed classifier", panels, "radius", "Certified accuracy (%)"
    )
    caveats = dict.fromkeys(measurement_of(each.kind).caveat(each) for each in conditions.values())
    text = (
        f"Certified accuracy against the radius. {' '.join(caveats)} A curve ends where its draws can certify no more."
    )
    return Chart("certified", caption_for(grid, text, data, BANDS), figure, data)


FIGURES.add(FigureKind("certified", certified))


QUERY_POINTS = 80


def queries(grid: Grid) -> Chart | None:
    panels = []
    for key in grid.keys("attack"):
        if lines := thresholds_of(grid, key, _queries_to_break):
            settings = grid.condition_at(key).settings
            budget = settings["steps"] * settings.get("restarts", 1)
            counts = np.unique(np.append(0, np.geomspace(1, budget, QUERY_POINTS).round()))
            panels.append(Panel(key, lines, counts, "Queries for each image", adjust=_log_axis_with_zero))
    if not panels:
        return None
    figure, data = draw_panels(grid, "Accuracy against queries", panels, "queries", "Accuracy (%)")
    text = "Accuracy against the number of times that an attack without gradients may ask for the model's scores."
    return Chart("queries", caption_for(grid, text, data, BANDS), figure, data)


def _queries_to_break(result: Result) -> np.ndarray | None:
    columns = result.columns("queries", "correct")
    return np.where(columns["correct"], np.inf, columns["queries"]) if "queries" in columns else None


def _log_axis_with_zero(axes: Axes) -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")


FIGURES.add(FigureKind("queries", queries))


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


def _sweep_points(
    grid: Grid, config: Config, keys: Mapping[float, Key]
) -> Iterator[tuple[dict[str, float | None], Cell]]:
    """An attack's accuracy at each bound, lowered to any worst case within that bound. Audits add their own bounds."""
    attacked = {eps: cell for eps, key in keys.items() if (cell := grid.cell(config, key))}
    norms = {result.details.norm for eps, cell in attacked.items() if eps for result in cell.sources}
    audited: dict[float, Cell] = {}
    for cell in sorted(filter(None, (grid.cell(config, key) for key in grid.keys("audit"))), key=attrgetter("mean")):
        if cell.sources and (bound := bound_of(cell.sources[0])) and bound.norm in norms:
            audited.setdefault(bound.eps, cell)
    for eps in sorted({*attacked, *audited}) if any(attacked) else ():
        if eps <= max(attacked):
            own, worst = attacked.get(eps), audited.get(eps)
            known = [*filter(None, [own]), *(cell for bound, cell in audited.items() if bound <= eps)]
            labels = {"eps": eps, "attack_alone": own.mean if own else None, "audited": worst.mean if worst else None}
            yield labels, min(known, key=attrgetter("mean"))


def sweep(grid: Grid) -> Chart | None:
    sweeps = _sweeps(grid)
    data = cell_frame(
        grid,
        [
            ({"model": config.full_label, "attack": name, **labels}, cell)
            for (name, keys), config in product(sweeps.items(), grid.all_configs())
            for labels, cell in _sweep_points(grid, config, keys)
        ],
    )
    if data.empty:
        return None
    title, handles = f"Accuracy under attack, by the bound ({grid.source})", {}
    figure, panels = new_panels(title, len(sweeps), PANELS_IN_A_ROW, 0.7, 1.7)
    is_lowered = data["attack_alone"] > data["mean"]
    marks = {
        "audited worst case": ("audited", "o", data["audited"].notna()),
        "the attack alone": ("attack_alone", "x", is_lowered),
    }
    for axes, (name, keys) in zip(panels, sweeps.items(), strict=True):
        whole_levels = any(format_eps(eps, "linf").endswith("/255") for eps in keys)
        scale = 255 if whole_levels and in_levels(max(keys), "linf") else 1
        for model, curve in data[data["attack"] == name].groupby("model", sort=False):
            label, style = flagged_label(str(model), data[data["model"] == model]), ModelStyles(grid).line(model)
            handles[label] = draw_band(axes, scale * curve["eps"], curve, style)
            for meaning, (column, marker, is_marked) in marks.items():
                if len(marked := curve[is_marked[curve.index]]):
                    mark: Style = {"marker": marker, "linestyle": "none", "markersize": 7, "markerfacecolor": "none"}
                    axes.plot(scale * marked["eps"], marked[column], color=style["color"], **mark)
                    (handles[meaning],) = axes.plot([], [], color=GREY, **mark)
        axes.set(title=name, xlabel="Epsilon, in 255ths" if scale > 1 else "Epsilon")
    handles = dict(sorted(handles.items(), key=lambda item: item[0] in marks))
    add_legend(figure, handles | mark_chance(grid, *panels))
    text = "Means over seeds." + " A line is lowered to any worst case that is known." * bool(is_lowered.any())
    return Chart("sweep", caption_for(grid, text, data, BANDS), figure, data)


FIGURES.add(FigureKind("sweep", sweep))


def epsilon(grid: Grid) -> Chart | None:
    """Each audit's worst case, on a line through the least accuracy that is known at other bounds."""
    audits = [
        (config, result)
        for key in grid.keys("audit")
        for config in grid.all_configs()
        if (average := grid.average(config, key))
        for result in average.sources
        if result.details.audit and len(result.details.audit.curve) > 1  # no union, nor a model without a gradient
    ]
    if not audits:
        return None
    rows = [
        {"data": grid.data, "model": result.identity.model.name, "configuration": config.full_label}
        | {"norm": threat_of(result).norm, "flags": "; ".join(result.details.flags), **point}
        for config, result in audits
        for point in _upper_bounds(result, grid.known)
    ]
    data = pd.DataFrame(rows).sort_values(["eps", "accuracy"], kind="stable")
    # What is broken within one bound is broken within every larger one.
    on_line = data["attack"] == AT_MOST
    data.loc[on_line, "accuracy"] = data.groupby(["model", "norm"])["accuracy"].cummin()[on_line]
    data = data.drop_duplicates(["model", "norm", "attack", "eps"])
    norms, handles, styles = sorted(data["norm"].unique()), {}, ModelStyles(grid)
    figure, panels = new_panels(f"Accuracy against epsilon ({grid.data})", len(norms), len(norms), 0.7, 2)
    ring: Style = {"linestyle": "none", "markersize": 8, "markerfacecolor": "none", "clip_on": False}
    for model, own in data.groupby("configuration"):
        for (norm, attack), runs in own.groupby(["norm", "attack"]):
            by_seed = runs.pivot(index="eps", columns="model", values="accuracy")
            axes, style = panels[norms.index(norm)], styles.line(model)
            if attack == AT_MOST:
                line = by_seed.ffill().mean(axis=1)
                (handles[flagged_label(str(model), own)],) = axes.plot(line.index, line, **style)
            else:
                axes.plot(by_seed.index, by_seed.mean(axis=1), **style | ring)
    for axes, norm in zip(panels, norms, strict=True):
        bounds = data.loc[(data["norm"] == norm) & (data["eps"] > 0), "eps"]
        ticks = [0, *bounds.min() * 4.0 ** np.arange(1 + int(np.log2(1.01 * bounds.max() / bounds.min()) / 2))]
        axes.set_xscale("symlog", linthresh=bounds.min(), linscale=0.4)
        axes.set_xlim(-0.2 * bounds.min(), 1.2 * bounds.max())
        axes.set_xticks(ticks, [f"{tick * (255 if norm == 'linf' else 1):.3g}" for tick in ticks])
        axes.set(xlabel="Epsilon, in 255ths" if norm == "linf" else THREATS[norm].axis_label, title=THREATS[norm].title)
        axes.minorticks_off()
    (handles["audited worst case"],) = panels[0].plot([], [], "o", markersize=8, markerfacecolor="none", color=GREY)
    add_legend(figure, handles)
    probed = " or ".join(map(str, sorted(set(data.loc[data["attack"] == AT_MOST, "images"]))))
    text = f"Lines are rough upper bounds: a short PGD on {probed} images, lowered to any worst case that is known."
    figure.suptitle(f"{figure.get_suptitle()}\n{textwrap.fill(text, 110)}", fontsize=7)  # no page gives its caption
    if data["flags"].astype(bool).any():
        text += f" {FLAG} Its own gradient is flagged by the audit."
    return Chart("epsilon", f"Means over seeds. {text}", figure, data)


def _upper_bounds(audit: Result, known: Sequence[Result]) -> Iterator[dict[str, object]]:
    """Its worst case, and the points of its checks' PGD, each no higher than what is `known` at that bound."""
    assert audit.details.audit is not None
    threat, columns = threat_of(audit), audit.columns("correct", "probed")
    count, worst = len(columns["correct"]), 100 * float(columns["correct"].mean())
    yield {"attack": "worst case", "eps": threat.eps, "accuracy": worst, "images": count}
    probed = int(columns["probed"].sum()) if "probed" in columns else count
    breaks = smallest_breaks(audit, threat.norm, known)
    own = [other for other in known if other.identity.model == audit.identity.model]
    bounds = {bound.eps for bound in map(bound_of, own) if bound and bound.norm == threat.norm}
    points = dict.fromkeys(bounds, 100.0) | {point.eps: point.accuracy for point in audit.details.audit.curve}
    points[threat.eps] = min(worst, points.get(threat.eps, worst))
    for eps, accuracy in points.items():
        unbroken = 100 * float((breaks > eps).mean())
        yield {"attack": AT_MOST, "eps": eps, "accuracy": min(accuracy, unbroken), "images": probed}


# It serves an audit's checks. The radius has the curve that a reader should see.
FIGURES.add(FigureKind("epsilon", epsilon, on_page=False))
