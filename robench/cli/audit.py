from typing import Any

import click

import robench
from robench.cli.options import Measuring, given, measurement_options
from robench.core.threat import threat_names
from robench.core.workspace import Workspace


@click.command(cls=Measuring)
@click.option("--eps", help="The bound. Default: 4/255 for linf, 0.5 for l2.")
@click.option("--norm", type=click.Choice(threat_names(), case_sensitive=False), default="linf", show_default=True)
@click.option(
    "--transfer-from", metavar="MODEL", multiple=True, help="Also attack with this model's gradients. Repeatable."
)
@click.option("--fast", is_flag=True, help="Run AutoAttack only on the survivors that are nearest to falling.")
@measurement_options
def audit(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure worst-case accuracy, and check for gradient masking."""
    from robench.cli.output.audits import print_audits
    from robench.cli.output.measurements import print_measured
    from robench.reporting.figure import write_figure

    table = robench.audit(models, **given(options))
    print_measured(table, print_audits, as_json)
    chart = write_figure("epsilon", Workspace.at(options["root"]), table["data"][0], set(table["key"]))
    click.echo(f"Accuracy against epsilon: {chart}", err=True)
