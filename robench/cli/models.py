from typing import Any

import click

from robench.cli.options import SingleValued, given, input_options, root_option
from robench.core.workspace import Workspace


@click.group(invoke_without_command=True)
@click.option("--cards", is_flag=True, help="Instead, write a model card for each trained configuration.")
@root_option
@click.pass_context
def models(context: click.Context, cards: bool, root: str) -> None:
    """List the zoo's models, the saved ones and the trained runs, or save a model."""
    if context.invoked_subcommand:
        return

    from robench.api.models import write_model_cards
    from robench.cli.output.models import print_runs, print_saved, print_zoo
    from robench.core.model_spec import saved_models
    from robench.models.runs import describe_runs

    workspace = Workspace.at(root)
    if cards:
        click.echo("\n".join(map(str, write_model_cards(workspace))))
    else:
        print_zoo(workspace)
        print_saved(saved_models(workspace))
        print_runs(list(describe_runs(workspace)))


@models.command(cls=SingleValued)
@click.argument("name")
@click.argument("spec")
@click.option("--checkpoint", "checkpoints", metavar="FILE", multiple=True, help="Repeat it for each seed.")
@input_options
@click.option("--replace", is_flag=True, help="Redefine NAME, and set aside the results that no longer fit it.")
@root_option
def add(name: str, spec: str, checkpoints: tuple[str, ...], replace: bool, root: str, **options: Any) -> None:
    """Save a model, so that --model NAME stands for it and all its seeds.

    SPEC is FILE.onnx, FILE.pt2, file.py:factory, timm/NAME, torchvision/NAME or hf/ORG/NAME. No file is copied.
    """
    from robench.api.saved_models import add_model
    from robench.cli.output.models import print_saved

    print_saved([add_model(name, spec, checkpoints, given(options), Workspace.at(root), replace)])


@models.command()
@click.argument("name")
@root_option
def rm(name: str, root: str) -> None:
    """Forget a saved model. Its checkpoints and results stay."""
    from robench.api.saved_models import remove_model

    remove_model(name, Workspace.at(root))
