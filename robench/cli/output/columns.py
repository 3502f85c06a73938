"""Plain text in columns, and JSON."""

from collections.abc import Sequence
from typing import Any

import click
import pandas as pd


def print_json(table: pd.DataFrame) -> None:
    click.echo(table.to_json(orient="records", indent=1, double_precision=15).replace("\\/", "/"))


def print_columns(header: Sequence[str], rows: Sequence[Sequence[Any]], left: Sequence[int] = (0,)) -> None:
    """`left` lists the columns of text; the others are aligned as numbers."""
    lines = [[str(value) for value in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (text.ljust(widths[i]) if i in left else text.rjust(widths[i]) for i, text in enumerate(line))
        click.echo("  ".join(cells).rstrip())


def figure(value: float | None, pattern: str = ".1f") -> str:
    return "" if value is None or pd.isna(value) else format(value, pattern)


def as_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return list(table.to_dict("records"))
