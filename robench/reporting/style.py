"""The one look of every figure, and how a figure is saved."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from robench.core.files import write_derived
from robench.core.fonts import default_font, fallback_fonts
from robench.reporting.formats import safe_csv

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
