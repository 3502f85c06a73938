import click

from robench.cli.options import root_option
from robench.core.workspace import Workspace


@click.command()
@click.option("--cards", is_flag=True, help="Instead, write a model card for each trained configuration.")
@root_option
def models(cards: bool, root: str) -> None:
    """List the zoo's models, the recipes and studies, and the trained runs."""
    from robench.api.models import write_model_cards
    from robench.cli.output import print_runs, print_zoo
    from robench.models.runs import describe_runs

    workspace = Workspace.at(root)
    if cards:
        click.echo("\n".join(map(str, write_model_cards(workspace))))
    else:
        print_zoo(workspace)
        print_runs(list(describe_runs(workspace)))
