"""The list of models."""

from collections.abc import Sequence

import click

from robench.cli.output.columns import print_columns
from robench.core.commands import command_line
from robench.core.model_spec import SavedModel
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO
from robench.reporting.plain_text import number
from robench.results.trainings import RunDescription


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
        scores = number(last.get("val_accuracy")), number(last.get("val_fixation"), ".2f")
        rows.append([each.run, each.data, state, f"{last['epoch']}/{each.recipe['epochs']}", *scores])
    if rows:
        print_columns(["run", "data", "state", "epochs", "accuracy", "fixation"], rows, left=(0, 1, 2))
    else:
        click.echo("No runs yet. Train one with: robench train fdt-s --budget 0.5")


def print_saved(models: Sequence[SavedModel]) -> None:
    rows = []
    for saved in models:
        for run, spec in saved.runs.items():
            flags = spec.keywords() | {"model": None, "checkpoint": None, "class_list": None}
            classes = f" ({len(spec.class_list)} named classes)" if spec.class_list else ""
            rows.append([run, spec.model, spec.checkpoint or "", (command_line(**flags)[8:] + classes).strip()])
    if rows:
        print_columns(["saved model", "source", "checkpoint", "settings"], rows, left=range(4))
        click.echo()
