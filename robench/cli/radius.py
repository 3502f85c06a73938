from typing import Any

import click

import robench
from robench.cli.options import Measuring, given, measurement_options
from robench.core.threat import threat_names
from robench.core.workspace import Workspace


@click.command(cls=Measuring)
@click.option("--norm", type=click.Choice(threat_names(), case_sensitive=False), default="linf", show_default=True)
@click.option("--own-gradients", is_flag=True, help="Follow only the model's own gradient, and no adaptive one.")
@measurement_options
def radius(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find each image's smallest breaking perturbation, and so the accuracy at every epsilon."""
    from robench.cli.output.audits import print_radii
    from robench.cli.output.measurements import print_measured
    from robench.reporting.figure import write_figure

    table = robench.radius(models, **given(options))
    print_measured(table, print_radii, as_json)
    chart = write_figure("radius", Workspace.at(options["root"]), table["data"][0], set(table["key"]))
    click.echo(f"Accuracy against epsilon: {chart}", err=True)
