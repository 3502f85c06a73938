from typing import Any

import click

import robench
from robench.cli.options import root_option
from robench.core.commands import with_flags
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
    for written in robench.report(**options):
        click.echo("\n".join(filter(None, [written.summary, *map(with_flags, written.notes)])))
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.page}\n")
