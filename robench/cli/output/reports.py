"""What report and compare print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
import pandas as pd

from robench.cli.output.columns import print_columns
from robench.core.commands import with_flags
from robench.reporting.formats import ADAPTED, FLAG
from robench.results.metric import METRICS
from robench.results.number_formats import P_VALUE
from robench.results.paired_tests import NO_CLEAR_DIFFERENCE

if TYPE_CHECKING:  # matplotlib is slow to import
    from robench.reporting.writer import Report


def print_reports(reports: Sequence["Report"]) -> None:
    for written in reports:
        click.echo("\n".join(filter(None, [written.summary, *map(with_flags, written.notes)])))
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.page}\n")


def print_comparison(rows: pd.DataFrame, first: str, second: str) -> None:
    click.echo(
        f"A = {first} (seeds: {rows['first_seeds'].max()}), B = {second} (seeds: {rows['second_seeds'].max()})\n"
    )
    header = ["condition", "images", "A", "B", "A - B", "95% interval", "p", "verdict"]
    print_columns(header, [_comparison_line(row, first, second) for row in rows.itertuples()], left=(0, 7))
    click.echo()
    if rows["seeds_p"].notna().any():
        click.echo("The intervals and p allow for other images and for other seeds together.")
    if rows["seeds_p"].isna().any():
        click.echo("Without two seeds a side, a row speaks of these weights alone, and not of how they were trained.")
    if rows["primary"].any():
        click.echo("A study named the primary rows in advance, so their p is not adjusted. The others are exploratory.")
    if (adjusted := int((~rows["primary"]).sum())) > 1:
        click.echo(f"p is adjusted by Holm's method for {adjusted} rows. 'Better' needs it to be below 0.05.")
    for is_adapted, heading in ((False, f"{FLAG} FLAGGED"), (True, f"{ADAPTED} Reached by an adaptive attack")):
        if flags := dict.fromkeys(flag for flags in rows["flags"][rows["adapted"] == is_adapted] for flag in flags):
            click.echo(f"{heading}: {'; '.join(flags)}")


def _comparison_line(row: Any, first: str, second: str) -> list[str]:
    digits = METRICS[row.metric].number_format(row.norm if pd.notna(row.norm) else None, max(row.first, row.second))
    verdict = row.verdict
    for name, letter in sorted([(first, "A"), (second, "B")], key=lambda pair: -len(pair[0])):
        if verdict != NO_CLEAR_DIFFERENCE and verdict.startswith(f"{name} "):
            verdict = letter + verdict.removeprefix(name)
            break
    return [
        row.condition + (" (primary)" if row.primary else "") + (ADAPTED if row.adapted else FLAG if row.flags else ""),
        row.n,
        digits.mean(row.first),
        digits.mean(row.second),
        digits.signed(row.difference),
        f"{digits.signed(row.low)} to {digits.signed(row.high)}",
        P_VALUE.mean(row.p_holm),
        verdict,
    ]
