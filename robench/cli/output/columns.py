"""Plain text in columns, and JSON."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
import pandas as pd

from robench.reporting.plain_text import in_columns


def print_json(table: pd.DataFrame) -> None:
    click.echo(table.to_json(orient="records", indent=1, double_precision=15).replace("\\/", "/"))


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)


def print_columns(header: Sequence[str], rows: Sequence[Sequence[Any]], left: Sequence[int] = (0,)) -> None:
    """`left` lists the columns of text; the others are aligned as numbers."""
    print_lines(in_columns(header, rows, left))


def as_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return list(table.to_dict("records"))
