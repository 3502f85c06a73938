"""Results on stdout."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
import pandas as pd

from robench.core.commands import with_flags
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO
from robench.results.grid import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_CORRUPTION, Config
from robench.results.mce import mce_of, why_no_mce
from robench.results.summary import grid_of
from robench.results.trainings import RunDescription

if TYPE_CHECKING:  # matplotlib is slow to import
    from robench.reporting.writer import Report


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
    from robench.attacks.conditions import settings_in_words

    def settings(row: Any) -> str:
        return settings_in_words(row.condition, row.settings) if row.kind == "attack" else ""

    for model, own in table.groupby("model", sort=False):
        click.echo(f"\n{model} on {own['data'].iloc[0]}, {own['variant'].iloc[-1]} preset")
        rows = [
            [f"{row.condition} {row.changes}".strip(), *_scores(row), settings(row), _remark(row)]
            for row in own.itertuples()
        ]
        if mean := grid_of(own).average(Config(str(model)), *ALL_ATTACKS):
            remark = "FLAGGED" if mean.flags else ""
            rows.append([f"mean of {len(mean.entries)}", "", figure(mean.per_seed[0]), "", "", "", "", remark])
        print_columns(["attack", *SCORES, "settings", ""], rows, left=(0, 6, 7))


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
        grid, config = grid_of(own), Config(str(model))
        if mean := grid.cell(config, *ALL_CORRUPTIONS):
            click.echo(f"mean of {len(ALL_CORRUPTIONS)} cells: {mean.mean:.1f} (raw error {100 - mean.mean:.1f})")
            if reason := why_no_mce(last["classes"], last["outputs"], last["variant"]):
                click.echo(f"mCE: not given, as {reason}")
            else:
                before = grid.cell(config, BEFORE_CORRUPTION)
                relative = f", relative mCE {mce_of(grid, config, before):.1f}" if before else ""
                click.echo(f"normalised by AlexNet: mCE {mce_of(grid, config):.1f}{relative}")
        if flags := dict.fromkeys(flag for flags in own["flags"] for flag in flags):
            click.echo(f"FLAGGED: {'; '.join(flags)}")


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


def print_zoo(workspace: Workspace) -> None:
    print_columns(
        ["model", "timm architecture"], [(model.name, model.architecture) for model in ZOO.values()], left=(0, 1)
    )
    click.echo(f"\nRecipes: {', '.join(workspace.definitions('recipes'))}")
    click.echo(f"Studies: {', '.join(workspace.definitions('studies'))}\n")


def print_runs(runs: Sequence[RunDescription]) -> None:
    rows = []
    for each in runs:
        last, state = each.metrics[-1], "unfinished" if each.optimizer else "done"
        scores = figure(last.get("val_accuracy")), figure(last.get("val_fixation"), ".2f")
        rows.append([each.run, each.data, state, f"{last['epoch']}/{each.recipe['epochs']}", *scores])
    if rows:
        print_columns(["run", "data", "state", "epochs", "accuracy", "fixation"], rows, left=(0, 1, 2))
    else:
        click.echo("No runs yet. Train one with: robench train fdt-s --budget 0.5")


def print_reports(reports: Sequence["Report"]) -> None:
    for written in reports:
        click.echo("\n".join(filter(None, [written.summary, *map(with_flags, written.notes)])))
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.page}\n")


def print_comparison(table: pd.DataFrame, first: str, second: str) -> None:
    def span(low: float, high: float) -> str:
        return f"{low:+.1f} to {high:+.1f}" if figure(low) else ""

    rows = [
        [
            *(row.condition + ("†" if row.flags else ""), row.n, figure(row.first), figure(row.second)),
            figure(row.difference, "+.1f"),
            *(span(row.images_low, row.images_high), figure(row.images_p_holm, ".2g")),
            *(span(row.seeds_low, row.seeds_high), figure(row.seeds_p_holm, ".2g")),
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
