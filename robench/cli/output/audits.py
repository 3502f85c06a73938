"""What an audit prints."""

from collections.abc import Mapping
from typing import Any

import click
import pandas as pd

from robench.cli.output.columns import print_columns


def print_audits(table: pd.DataFrame) -> None:
    for audit in table.to_dict("records"):
        _print_audit(audit)


def _print_audit(audit: Mapping[str, Any]) -> None:
    click.echo(f"\n{audit['model']} on {audit['data']}, {audit['threat']}\n")
    reached = [stage for stage in audit["stages"] if stage["removed"] or stage["left"]]
    rows = [
        [stage["stage"], stage["removed"], stage["left"], f"{100 * stage['left'] / audit['n']:.1f}"]
        for stage in reached
    ]
    print_columns(["stage", "removed", "left", "accuracy"], rows)
    click.echo()
    checks = [[check["name"], check["verdict"].replace("flag", "FLAG"), check["evidence"]] for check in audit["checks"]]
    print_columns(["check", "verdict", "evidence"], checks, left=(0, 1, 2))
    click.echo(
        f"\nWorst case: {audit['accuracy']:.1f}% ({audit['correct']} of {audit['n']}; "
        f"95% interval {audit['ci_low']:.1f} to {audit['ci_high']:.1f})"
    )
    if compute := audit["compute"]:
        cost = (
            f", GMACs {compute['clean_gmacs']:.4g} to {compute['attacked_gmacs']:.4g}" if compute["clean_gmacs"] else ""
        )
        click.echo(
            f"Compute attack: fixation {compute['clean_fixation']:.2f} to {compute['attacked_fixation']:.2f}{cost}"
        )
    advice = {check["name"]: check["advice"] for check in audit["checks"]}
    for flag in audit["flags"]:
        click.echo(f"FLAGGED, {flag}. {advice.get(flag, '')}")
