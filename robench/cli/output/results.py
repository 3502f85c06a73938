"""Stored results, listed or in full."""

from collections.abc import Mapping

import click
import pandas as pd

from robench.cli.output.columns import figure, print_columns
from robench.cli.output.measurements import print_classes
from robench.reporting.formats import settings_text


def print_listing(table: pd.DataFrame) -> None:
    rows = [
        [
            *(row.key, row.data, row.model, row.label, row.variant if pd.notna(row.variant) else ""),
            *(row.n, figure(row.accuracy), row.created[:16].replace("T", " "), "; ".join(row.flags)),
        ]
        for row in table.itertuples()
    ]
    header = ["key", "data", "model", "condition", "variant", "images", "accuracy", "measured (UTC)", ""]
    print_columns(header, rows, left=(0, 1, 2, 3, 4, 7, 8))


def print_in_full(table: pd.DataFrame, classes: Mapping[str, pd.DataFrame]) -> None:
    for row in table.itertuples():
        span = f"95% interval {figure(row.ci_low)} to {figure(row.ci_high)}"
        facts = {
            "accuracy": f"{row.accuracy:.2f}% ({row.correct} of {row.n}; {span})"
            if row.n
            else f"skipped: {row.skipped_because}",
            "flags": "; ".join(row.flags),
            "variant": row.variant if pd.notna(row.variant) else "",
            "settings": settings_text(row.settings),
            "preprocessing": settings_text(row.preprocessing),
            "evaluation seed": str(row.eval_seed),
            "measured": f"{row.created[:19].replace('T', ' ')} UTC, on {row.device} in {row.precision}",
            "command": row.command,
            "file": row.file,
        }
        click.echo(f"{row.model} on {row.data}: {row.label}")
        click.echo("\n".join(f"  {name:16}{text}" for name, text in facts.items() if text) + "\n")
        if row.n:
            print_classes({"accuracy": classes[row.key]})
            click.echo()
