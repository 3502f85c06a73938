"""What audit and radius print."""

from collections.abc import Mapping
from typing import Any

import click
import numpy as np
import pandas as pd

from robench.cli.output.columns import print_columns
from robench.core.threat import in_levels, radius_in_words
from robench.results.audit_details import UNKNOWN

AT_MOST = "unknown, at most "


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
    accuracy = f"{AT_MOST * audit['unknown']}{audit['accuracy']:.1f}%"
    click.echo("\n".join(["", *audit["remarks"]]))
    if pd.notna(passes := audit["passes"]):
        click.echo(f"Passes, forward and backward: {passes:,.0f}, or {passes / audit['n']:,.0f} an image.")
    click.echo(
        f"Worst case: {accuracy} ({audit['correct']} of {audit['n']}; "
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


def print_radii(table: pd.DataFrame) -> None:
    for row in table.itertuples():
        click.echo(f"\n{row.model} on {row.data}: smallest breaking perturbations of {row.n} images, {row.changes}\n")
        falls = np.array(row.curve)
        rows = [
            [f"{eps:.4g}", *[f"{255 * eps:.4g}"] * (row.norm == "linf"), f"{falls[falls[:, 0] <= eps][-1, 1]:.1f}"]
            for eps in _round_bounds(falls, row.norm)
        ]
        print_columns(["eps", *["in 255ths"] * (row.norm == "linf"), "accuracy"], rows, left=())
        click.echo(f"\nMedian radius: {AT_MOST * (UNKNOWN in row.flags)}{radius_in_words(row.median_radius, row.norm)}")
        click.echo(f"95% interval: {row.median_low:.4g} to {row.median_high:.4g}. A misclassified image counts as 0.")
        if row.unbroken:
            click.echo(f"Nothing broke {row.unbroken} of the images.")
        if pd.notna(row.repair):
            click.echo(f"Repair: the attacks went through {row.repair}.")
        click.echo(f"Passes, forward and backward: {row.passes:,}, or {row.passes / row.n:,.0f} an image.")
        if row.flags:
            click.echo(f"FLAGGED: {'; '.join(row.flags)}")


def _round_bounds(curve: np.ndarray, norm: str) -> list[float]:
    """About ten, up to where the curve ends."""
    from matplotlib.ticker import MaxNLocator

    scale = 255 if in_levels(curve[-1, 0], norm) else 1
    return [
        float(tick) / scale
        for tick in MaxNLocator(10, steps=[1, 2, 5]).tick_values(0, scale * curve[-1, 0])
        if tick >= 0
    ]
