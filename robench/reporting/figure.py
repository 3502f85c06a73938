"""What a figure is, the look and the parts that all share, and the registry of those in every report."""

import io
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from robench.core.files import write_derived
from robench.core.flags import FLAG
from robench.core.fonts import default_font, fallback_fonts
from robench.core.registry import Registry
from robench.core.workspace import Workspace
from robench.reporting.formats import safe_csv
from robench.results.current import read_all_sets
from robench.results.grid import Cell, Config, Grid
from robench.results.query import Choice, query
from robench.results.store import Result

Style = dict[str, Any]  # keywords of matplotlib

WIDTH = 5.5  # inches, the text width of a one-column paper
# Okabe and Ito's palette for the colour-blind. Markers, dashes and hatches repeat what the colours say.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = "osD^vPX*<>h"
DASHES = ("-", "--", ":", "-.")
GREY = "#777777"
HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\")
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "figure.labelsize": 8,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "hatch.linewidth": 0.4,
    "hatch.color": "white",
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "robench",
    "savefig.dpi": 220,
}


def styled() -> Any:
    return mpl.rc_context(SETTINGS)


def line_style(index: int) -> Style:
    """Neighbours differ in marker and dashes too, for print in grey."""
    dashes = DASHES[(index + index // len(COLOURS)) % len(DASHES)]
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "linestyle": dashes}


def bar_style(index: int) -> Style:
    return {"color": COLOURS[index % len(COLOURS)], "hatch": HATCHES[index % len(HATCHES)], "linewidth": 0}


def new_figure(title: str, height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure((WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 80))
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    columns = max(1, min(len(handles), 5, 78 // (8 + max(map(len, handles)))))
    figure.set_figheight(figure.get_figheight() + 0.16 * -(-len(handles) // columns))
    # The space keeps matplotlib from dropping a name that starts with an underscore.
    figure.legend(handles.values(), [f" {name}" for name in handles], loc="outside lower center", ncols=columns)


@contextmanager
def _with_fallback_fonts(figure: Figure) -> Iterator[None]:
    """A context for drawing `figure`, in which installed fonts supply the characters that the default font lacks."""
    texts = figure.findobj(Text)
    tick_labels = [
        label
        for axes in figure.axes
        for axis in (axes.xaxis, axes.yaxis)
        for label in axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    ]
    fonts = fallback_fonts("".join([*(text.get_text() for text in texts), *tick_labels]))
    settings: dict[Any, Any] = {}
    if fonts:
        for font in fonts:
            font_manager.fontManager.addfont(font.path)
        settings["font.family"] = [default_font().family, *(font.family for font in fonts)]
        for text in texts:
            text.set_fontfamily(settings["font.family"])
        if any(font.path.suffix.lower() != ".ttf" for font in fonts):
            settings["pdf.fonttype"] = 3  # type 42 can embed only TrueType outlines
    with mpl.rc_context(settings), warnings.catch_warnings():
        # `fallback_fonts` has said so once, with the remedy. matplotlib would for every character.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    figure: Figure
    data: pd.DataFrame
    _rendered: dict[str, bytes] = field(default_factory=dict, init=False)

    def save(self, folder: Path) -> None:
        """As PNG, PDF and CSV."""
        for suffix in ("png", "pdf"):
            write_derived(folder / f"{self.name}.{suffix}", self.render(suffix))
        write_derived(folder / f"{self.name}.csv", safe_csv(self.data))

    def render(self, suffix: str) -> bytes:
        if suffix not in self._rendered:
            with styled(), _with_fallback_fonts(self.figure):
                self.figure.savefig(file := io.BytesIO(), format=suffix, metadata=UNDATED.get(suffix))
            self.figure.set_layout_engine("none")  # laid out once is enough, and it is the slow part
            self._rendered[suffix] = file.getvalue()
        return self._rendered[suffix]


BANDS = "Bands: 95% interval over images."
ERROR_BARS = "Error bars: 95% interval over images."


@dataclass(frozen=True)
class FigureKind:
    name: str
    """Of its files."""
    draw: Callable[[Grid], Chart | None]
    """None where nothing that it shows was measured."""
    why_absent: str = ""
    """Where the page should say so."""
    on_page: bool = True


FIGURES: Registry[FigureKind] = Registry("figure", "robench.reporting.figures")


def cell_frame(grid: Grid, points: Sequence[tuple[Mapping[str, object], Cell | None]]) -> pd.DataFrame:
    rows = [
        {"data": grid.source, **labels, "mean": cell.mean, "std": cell.std, "seeds": cell.seeds}
        | {"ci_low": cell.low, "ci_high": cell.high, "flags": "; ".join(cell.flags)}
        for labels, cell in points
        if cell
    ]
    return pd.DataFrame(rows).astype({"ci_low": float, "ci_high": float}) if rows else pd.DataFrame()


def error_bars(rows: pd.DataFrame) -> np.ndarray:
    return np.array([rows["mean"] - rows["ci_low"], rows["ci_high"] - rows["mean"]]).clip(min=0)


def flagged_label(name: str, rows: pd.DataFrame) -> str:
    return f"{name} {FLAG}" if rows["flags"].astype(bool).any() else name


def caption_for(grid: Grid, text: str, data: pd.DataFrame, intervals: str = ERROR_BARS, left_out: str = "") -> str:
    """`intervals` explains the bars or bands, and `left_out` is the sentence of `omission`."""
    parts = [text, left_out] if grid.published else [text, intervals, left_out]
    if data["flags"].astype(bool).any():
        parts.append(f"{FLAG} Flagged: not to be trusted.")
    return " ".join(filter(None, parts))


class ModelStyles:
    """Each configuration's one colour, marker and dashes, by its full label. A tinted one is drawn hollow."""

    def __init__(self, grid: Grid) -> None:
        configs = {*grid.entries, *(Config.of(each.run) for each in grid.trainings)}
        plain = sorted({replace(config, tinted=False) for config in configs}, key=lambda config: config.order)
        plain.sort(key=lambda config: config not in grid.featured)  # they get the colours that differ most
        self._places = {
            replace(config, tinted=tinted).full_label: (index, tinted)
            for index, config in enumerate(plain)
            for tinted in (False, True)
        }

    def line(self, label: object, **changes: object) -> Style:
        index, tinted = self._places[str(label)]
        return line_style(index) | changes | ({"markerfacecolor": "white", "linewidth": 0.6} if tinted else {})

    def bar(self, label: object) -> Style:
        index, tinted = self._places[str(label)]
        style = bar_style(index)
        return {"facecolor": "none", "edgecolor": style["color"], "linewidth": 1} if tinted else style


def draw_bars(axes: Axes, positions: np.ndarray, width: float, rows: pd.DataFrame, style: Style) -> BarContainer:
    """A row without a mean is unmeasured. It and a zero both have no height, so each is spelt out."""
    whiskers = {"elinewidth": 0.5, "ecolor": "black"}
    for position, mean, flags in zip(positions, rows["mean"], rows["flags"].fillna(""), strict=True):
        text = "not run" if np.isnan(mean) else ("0" if mean == 0 else "") + (FLAG if flags else "")
        top = np.nan_to_num(rows["ci_high"].fillna(rows["mean"]).to_numpy()[positions == position][0])
        turn = 90 * np.isnan(mean)
        if text:
            axes.annotate(
                text, (position, top), (0, 2), textcoords="offset points", ha="center", fontsize=5.5, rotation=turn
            )
    axes.set_ylabel("Accuracy (%)")
    axes.grid(True, axis="y")
    return axes.bar(positions, rows["mean"].fillna(0), width, yerr=error_bars(rows), error_kw=whiskers, **style)


def mark_chance(grid: Grid, *panels: Axes, upright: bool = False) -> dict[str, Line2D]:
    """Returns its entry for the legend."""
    if len(grid.chance) != 1:
        return {}
    style: Style = {"color": GREY, "linewidth": 0.9, "linestyle": (0, (1, 1.5)), "zorder": 1.5}
    lines = [(axes.axvline if upright else axes.axhline)(grid.chance[0], **style) for axes in panels]
    return {"chance": lines[0]}


def draw_band(axes: Axes, x: pd.Series, rows: pd.DataFrame, style: Style) -> Line2D:
    axes.fill_between(x, rows["ci_low"], rows["ci_high"], color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(x, rows["mean"], **style)[0]


def write_figure(name: str, workspace: Workspace, data: str, keys: Collection[str]) -> Path | None:
    """One figure alone, of the stored results with these keys and their models' worst cases. Returns its PNG."""
    stored_set = next(read_all_sets(workspace, data))
    models = {result.identity.model for result in stored_set.results if result.identity.key in keys}

    def is_shown(result: Result) -> bool:
        is_worst_case = result.is_audit and not result.is_derived and result.identity.model in models
        return result.identity.key in keys or is_worst_case

    grid = query(stored_set, Choice(only=is_shown)).grid
    with styled():
        chart = FIGURES[name].draw(grid)
    if chart is None:
        return None
    chart.save(folder := workspace.report_folder(data))
    return folder / f"{name}.png"
