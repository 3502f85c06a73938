import click

from robench.cli.options import root_option
from robench.core.errors import RobenchError
from robench.core.model_spec import ModelSpec
from robench.core.workspace import Workspace
from robench.models.runs import finished_runs


@click.command()
@click.option("--cards", is_flag=True, help="Instead, write a model card for each trained configuration.")
@root_option
def models(cards: bool, root: str) -> None:
    """List the zoo's models, the recipes and studies, and the trained runs."""
    from robench.cli.output import figure, print_columns
    from robench.core.zoo import ZOO
    from robench.models import weights
    from robench.models.runs import CHECKPOINT_FILE, WEIGHTS_FILE

    workspace = Workspace.at(root)
    if cards:
        _write_cards(workspace)
        return
    print_columns(
        ["model", "timm architecture"], [(model.name, model.architecture) for model in ZOO.values()], left=(0, 1)
    )
    click.echo(f"\nRecipes: {', '.join(workspace.definitions('recipes'))}")
    click.echo(f"Studies: {', '.join(workspace.definitions('studies'))}\n")
    rows = []
    for folder in sorted(workspace.runs.glob("*/*/")):
        for path in filter(lambda path: path.exists(), (folder / WEIGHTS_FILE, folder / CHECKPOINT_FILE)):
            try:
                description = weights.describe(path)
            except RobenchError as error:
                click.echo(f"Warning: {error}", err=True)
                continue
            if description:
                last, state = description.metrics[-1], "done" if path.name == WEIGHTS_FILE else "unfinished"
                epochs = f"{last['epoch']}/{description.recipe['epochs']}"
                scores = figure(last.get("val_accuracy")), figure(last.get("val_fixation"), ".2f")
                rows.append([folder.name, description.data, state, epochs, *scores])
    if rows:
        print_columns(["run", "data", "state", "epochs", "accuracy", "fixation"], rows, left=(0, 1, 2))
    else:
        click.echo("No runs yet. Train one with: robench train fdt-s --budget 0.5")


def _write_cards(workspace: Workspace) -> None:
    from robench.models import weights
    from robench.models.model import customize
    from robench.models.runs import load_trained
    from robench.reporting.cards import Trained, write_cards

    runs = []
    for path in finished_runs(workspace):
        model = customize(load_trained(path), ModelSpec(None))  # its digest as results have it
        parameters = sum(parameter.numel() for parameter in model.network.parameters())
        if description := weights.describe(path):
            runs.append(Trained(model.info, parameters, description))
    if not runs:
        raise RobenchError(f"There are no finished runs in {workspace.runs}. Train one with: robench train fdt-s")
    for card in write_cards(workspace, runs):
        click.echo(card)
