"""Results on stdout."""

from collections.abc import Sequence
from typing import Any

import click
import pandas as pd

from robench.core.suites import ATTACK_SUITE, CORRUPTION_SUITE, SEVERITIES
from robench.results.mce import mce, why_no_mce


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


def _remark(row: Any) -> str:
    if pd.notna(row.skipped_because):
        return f"skipped: {row.skipped_because}"
    return f"FLAGGED: {'; '.join(row.flags)}" if row.flags else ""


def _scores(row: Any) -> list[str]:
    if not row.n:
        return [""] * 5
    interval = f"{row.ci_low:.1f} to {row.ci_high:.1f}"
    return [
        f"{row.correct}/{row.n}",
        figure(row.accuracy),
        interval,
        figure(row.gmacs, ".4g"),
        figure(row.fixation, ".2f"),
    ]


SCORES = ("correct", "accuracy", "95% interval", "GMACs", "fixation")


def print_clean(table: pd.DataFrame) -> None:
    rows = [[row.model, row.data, *_scores(row), _remark(row)] for row in table.itertuples()]
    print_columns(["model", "data", *SCORES, ""], rows, left=(0, 1, 7))


def print_attacks(table: pd.DataFrame) -> None:
    for model, own in table.groupby("model", sort=False):
        click.echo(f"\n{model} on {own['data'].iloc[0]}, {own['variant'].iloc[-1]} preset")
        rows = [[f"{row.condition} {row.changes}".strip(), *_scores(row), _remark(row)] for row in own.itertuples()]
        preset = own[own["condition"].isin(ATTACK_SUITE) & (own["changes"] == "")]
        if len(preset) == len(ATTACK_SUITE):
            run = preset[preset["n"] > 0]
            flagged = "FLAGGED" * any(map(bool, run["flags"]))
            rows.append([f"mean of {len(run)}", "", figure(run["accuracy"].mean()), "", "", "", flagged])
        print_columns(["attack", *SCORES, ""], rows, left=(0, 6))


def print_corruptions(table: pd.DataFrame) -> None:
    for model, own in table.groupby("model", sort=False):
        last, clean = own.iloc[-1], own[own["severity"] == 0]
        click.echo(f"\n{model} on {last['data']}: accuracy (%) on {last['n']} images, {last['variant']}")
        cells = {(row.condition, row.severity): row.accuracy for row in own.itertuples() if row.severity}
        levels = sorted({level for _, level in cells})
        names = dict.fromkeys(name for name, _ in cells)
        print_columns(
            ["severity", *map(str, levels)], [[n, *(figure(cells.get((n, s))) for s in levels)] for n in names]
        )
        for row in clean.itertuples():
            click.echo(f"clean: {row.accuracy:.1f} (95% interval {row.ci_low:.1f} to {row.ci_high:.1f})")
        standard = [cells.get((name, level)) for name in CORRUPTION_SUITE for level in SEVERITIES]
        if None not in standard:
            mean = sum(standard) / len(standard)  # type: ignore[arg-type]
            click.echo(f"mean of {len(standard)} cells: {mean:.1f} (raw error {100 - mean:.1f})")
            if reason := why_no_mce(last["classes"], last["outputs"], last["variant"]):
                click.echo(f"mCE: not given, as {reason}")
            else:
                relative = "".join(f", relative mCE {mce(cells, accuracy):.1f}" for accuracy in clean["accuracy"])
                click.echo(f"normalised by AlexNet: mCE {mce(cells):.1f}{relative}")
        if flags := dict.fromkeys(flag for flags in own["flags"] for flag in flags):
            click.echo(f"FLAGGED: {'; '.join(flags)}")
