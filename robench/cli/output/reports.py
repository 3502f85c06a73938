"""What report and compare print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
import pandas as pd

from robench.cli.output.columns import figure, print_columns
from robench.core.commands import with_flags

if TYPE_CHECKING:  # matplotlib is slow to import
    from robench.reporting.writer import Report


def print_reports(reports: Sequence["Report"]) -> None:
    for written in reports:
        click.echo("\n".join(filter(None, [written.summary, *map(with_flags, written.notes)])))
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.page}\n")


def print_comparison(table: pd.DataFrame, first: str, second: str) -> None:
    def span(row: Any, low: float, high: float) -> str:
        return f"{low:+{digits(row)}} to {high:+{digits(row)}}" if figure(low) else ""

    def digits(row: Any) -> str:
        return ".3g" if row.condition.startswith("mean radius") else ".1f"

    rows = [
        [
            *(
                row.condition + ("†" if row.flags else ""),
                row.n,
                figure(row.first, digits(row)),
                figure(row.second, digits(row)),
            ),
            figure(row.difference, f"+{digits(row)}"),
            *(span(row, row.images_low, row.images_high), figure(row.images_p_holm, ".2g")),
            *(span(row, row.seeds_low, row.seeds_high), figure(row.seeds_p_holm, ".2g")),
            {first: "A", second: "B"}.get(row.better, ""),
        ]
        for row in table.itertuples()
    ]
    click.echo(
        f"A = {first} (seeds: {table['first_seeds'].max()}), B = {second} (seeds: {table['second_seeds'].max()})\n"
    )
    print_columns(["condition", "images", "A", "B", "A - B", "over images", "p", "over seeds", "p", "better"], rows)
    click.echo(
        f"\nIntervals are 95% each. p is Holm-adjusted for the {len(table)} rows; 'better' needs every p below 0.05."
    )
    if table["seeds_p"].isna().any():
        click.echo(
            "Without two seeds a side, a row speaks of these weights alone, and not of the way they were trained."
        )
    if flags := dict.fromkeys(flag for flags in table["flags"] for flag in flags):
        click.echo(f"† FLAGGED: {'; '.join(flags)}")
