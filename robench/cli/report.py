from typing import Any

import click

import robench
from robench.cli.options import root_option
from robench.core.suites import FLAVOR_NAMES, PRESETS


@click.command()
@click.option("--data", metavar="NAME|PATH", help="Default: every data set with results.")
@click.option("--published", is_flag=True, help="Aggregate the paper's Tables 5-8 instead, and check its Tables 1-3.")
@click.option("--preset", type=click.Choice(PRESETS), help="Where both were measured, show this one.")
@click.option("--flavor", type=click.Choice(FLAVOR_NAMES), help="Likewise.")
@click.option("--limit", type=click.IntRange(1), help="Where several samples were measured, prefer this size.")
@root_option
def report(**options: Any) -> None:
    """Write Tables 1-8, the figures and index.html from stored results."""
    from robench.cli.output.reports import print_reports

    print_reports(robench.report(**options))
