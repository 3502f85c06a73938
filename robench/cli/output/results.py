"""Stored results, listed or in full."""

from collections.abc import Mapping

import click
import pandas as pd

from robench.cli.output.columns import print_columns
from robench.cli.output.measurements import print_classes
from robench.core.keywords import settings_text
from robench.reporting.plain_text import number
from robench.results.measurement import measurement_of


def print_listing(table: pd.DataFrame) -> None:
    rows = [
        [
            *(row.key, row.data, row.model, row.label, row.variant if pd.notna(row.variant) else ""),
            *(row.n, row.value, row.created[:16].replace("T", " "), "; ".join(row.flags)),
        ]
        for row in table.itertuples()
    ]
    header = ["key", "data", "model", "condition", "variant", "images", "result", "measured (UTC)", ""]
    print_columns(header, rows, left=(0, 1, 2, 3, 4, 7, 8))


def print_in_full(table: pd.DataFrame, classes: Mapping[str, pd.DataFrame]) -> None:
    for row in table.itertuples():
        span = f"95% interval {number(row.ci_low)} to {number(row.ci_high)}"
        accuracy = f"{row.accuracy:.2f}% ({row.correct} of {row.n}; {span})" if row.n else ""
        facts = {
            "result": "" if row.value.endswith("%") and row.value[0].isdigit() else row.value,
            measurement_of(row.kind).accuracy_means: accuracy or f"skipped: {row.skipped_because}",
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
        click.echo("\n".join(f"  {name:20}{text}" for name, text in facts.items() if text) + "\n")
        if row.n:
            print_classes({"accuracy": classes[row.key]})
            click.echo()
