"""Exports and figures, as addresses that hold their content."""

from base64 import b64encode
from dataclasses import dataclass

import pandas as pd

from robench.reporting.formats import safe_csv, to_markdown
from robench.reporting.latex import to_latex
from robench.reporting.style import SETTINGS, Chart
from robench.reporting.table import Table

# What the page's dark theme makes of a figure's neutral colours. Those of the models stay.
IN_THE_DARK = {"#000000": "#e6edf3", "#ffffff": "#14181d", SETTINGS["grid.color"]: "#343b44"}
DARK_STYLE = "<style>@media screen and (prefers-color-scheme: dark) { svg { fill: #e6edf3 } %s }</style>" % " ".join(  # noqa: UP031
    f'[style*="{part}: {light}"] {{ {part}: {dark} !important }}'
    for light, dark in IN_THE_DARK.items()
    for part in ("fill", "stroke")
)


@dataclass(frozen=True)
class Exported:
    """A table with the content of its files, by their suffix."""

    name: str
    table: Table
    texts: dict[str, str]
    published: Table | None = None

    @classmethod
    def of(cls, name: str, table: Table, frame: pd.DataFrame, published: Table | None = None) -> "Exported":
        return cls(
            name, table, {"tex": to_latex(table, name), "csv": safe_csv(frame), "md": to_markdown(table)}, published
        )


def address(content: str | bytes, kind: str = "text/plain;charset=utf-8") -> str:
    return f"data:{kind};base64,{b64encode(content.encode() if isinstance(content, str) else content).decode()}"


def themed(chart: Chart) -> str:
    return address(chart.render("svg").decode().replace("</svg>", f"{DARK_STYLE}</svg>"), "image/svg+xml")
