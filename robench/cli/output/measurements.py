"""What evaluate, attack and corrupt print."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import click
import pandas as pd

from robench.cli.output.columns import figure, print_columns, print_json
from robench.results.grid import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_CORRUPTION, Config
from robench.results.mce import mce_of, why_no_mce
from robench.results.summary import grid_of

SCORES = ("correct", "accuracy", "95% interval", "GMACs", "fixation")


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


def print_clean(table: pd.DataFrame) -> None:
    rows = [[row.model, row.data, *_scores(row), _remark(row)] for row in table.itertuples()]
    print_columns(["model", "data", *SCORES, ""], rows, left=(0, 1, 7))


def print_attacks(table: pd.DataFrame) -> None:
    from robench.attacks.conditions import settings_in_words

    def settings(row: Any) -> str:
        reached = f", {row.target_success:.1f}% reach their target" if row.settings.get("targeted") else ""
        return settings_in_words(row.condition, row.settings) + reached if row.kind == "attack" else ""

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
    _print_transfers(table)


def _print_transfers(table: pd.DataFrame) -> None:
    moved = table.assign(source=[settings.get("source") for settings in table["settings"]]).dropna(subset="source")
    if len(moved[["source", "model"]].drop_duplicates()) < 2:
        return
    attacks = [
        f"{row.condition} {row.changes.removesuffix(f'from {row.source}')}".strip() for row in moved.itertuples()
    ]
    for attack, own in moved.groupby(pd.Series(attacks, moved.index), sort=False):
        targets, cells = (
            list(own["model"].unique()),
            {(row.source, row.model): row.accuracy for row in own.itertuples()},
        )
        click.echo(f"\n{attack}: accuracy (%) of each target")
        rows = [[source, *(figure(cells[source, target]) for target in targets)] for source in own["source"].unique()]
        print_columns(["made on", *targets], rows)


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


def print_measured(table: pd.DataFrame, printer: Callable[[pd.DataFrame], None], as_json: bool) -> None:
    if as_json:
        print_json(table)
        return
    printer(table)
    for model, own in table.groupby("model", sort=False) if "per_class" in table else ():
        click.echo(f"\n{model}: accuracy (%) per class")
        labels = (
            " ".join(
                filter(
                    None, [row.condition, figure(row.severity, "d") if row.kind == "corruption" else "", row.changes]
                )
            )
            for row in own.itertuples()
        )
        print_classes({label: pd.DataFrame(rows) for label, rows in zip(labels, own["per_class"], strict=True)})


def print_classes(columns: Mapping[str, pd.DataFrame]) -> None:
    """Results on the same images, a column each."""
    columns = {label: frame for label, frame in columns.items() if len(frame)}
    first = next(iter(columns.values()), pd.DataFrame({"class": [], "n": []}))
    names = list(first["class"])
    if any(re.fullmatch(r"n\d{8}", name) for name in names):
        from robench.core.class_names import describe_class  # it imports torch

        names = [" ".join(dict.fromkeys([name, describe_class(name)])) for name in names]
    values = ([figure(value) for value in frame["accuracy"]] for frame in columns.values())
    print_columns(["class", "images", *columns], list(zip(names, first["n"], *values, strict=True)))
