"""What the command of a measurement prints."""

import re
from collections.abc import Mapping
from typing import Any

import click
import pandas as pd

from robench.cli.output.columns import print_columns, print_json, print_lines
from robench.core.condition import Settings
from robench.core.workspace import Workspace
from robench.reporting.plain_text import number, plain_table
from robench.results.measurement import Measurement

# In a suggested command, a list repeats its flag, whereas a tuple such as `mean` is one value.
LISTS = ("model", "plugin", "transfer_from")


def print_measured(measurement: Measurement, rows: pd.DataFrame, keywords: Settings, as_json: bool) -> None:
    """Print the rows, and draw the measurement's figure. `keywords` are those of the command."""
    workspace = Workspace.at(keywords["root"])
    if as_json:
        print_json(rows)
    else:
        repeated = {name: list(value) if name in LISTS else value for name, value in keywords.items()}
        print_lines(measurement.text(rows, repeated | {"root": workspace.argument}) or plain_table(rows))
        if "queries" in rows:
            click.echo(f"Queries, each of one image: {rows['queries'].sum():,}")
        if "per_class" in rows:
            _print_per_class(rows)
    if name := measurement.figure_for(rows):
        from robench.reporting.figure import write_figure  # matplotlib is slow to import

        if path := write_figure(name, workspace, rows["data"].iloc[0], set(rows["key"])):
            click.echo(f"Figure: {path}", err=True)


def print_clean(rows: pd.DataFrame) -> None:
    print_lines(plain_table(rows))


def _print_per_class(rows: pd.DataFrame) -> None:
    def heading(row: Any) -> str:
        return " ".join(filter(None, [row.condition, number(row.severity, "d"), row.changes]))

    for model, own in rows.groupby("model", sort=False):
        click.echo(f"\n{model}: accuracy (%) per class")
        print_classes({heading(row): pd.DataFrame(row.per_class) for row in own.itertuples()})


def print_classes(columns: Mapping[str, pd.DataFrame]) -> None:
    """Results on the same images, a column each."""
    columns = {label: frame for label, frame in columns.items() if len(frame)}
    first = next(iter(columns.values()), pd.DataFrame({"class": [], "n": []}))
    names = list(first["class"])
    if any(re.fullmatch(r"n\d{8}", name) for name in names):
        from robench.core.data_names import describe_class  # it imports torch

        names = [" ".join(dict.fromkeys([name, describe_class(name)])) for name in names]
    values = ([number(value) for value in frame["accuracy"]] for frame in columns.values())
    print_columns(["class", "images", *columns], list(zip(names, first["n"], *values, strict=True)))
