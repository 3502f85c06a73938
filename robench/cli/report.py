from typing import Any

import click

import robench
from robench.cli.options import plugin_option, root_option
from robench.core.condition import FLAVOR_NAMES, PRESETS


@click.command()
@click.option("--data", metavar="NAME|PATH", help="Default: every data set with results.")
@click.option(
    "--published", is_flag=True, help="Report the numbers that the FDT paper published, and check its arithmetic."
)
@click.option("--preset", type=click.Choice(PRESETS), help="Where both were measured, show this one.")
@click.option("--flavor", type=click.Choice(FLAVOR_NAMES), help="Likewise.")
@click.option("--limit", type=click.IntRange(1), help="Where several samples were measured, prefer this size.")
@plugin_option
@root_option
def report(plugins: tuple[str, ...], **options: Any) -> None:
    """Write a page, tables and figures from stored results."""
    from robench.cli.output.reports import print_reports

    print_reports(robench.report(**options))
