from typing import Any

import click

import robench
from robench.cli.options import SingleValued, given, plugin_option, root_option
from robench.core.condition import FLAVOR_NAMES, PRESETS


@click.command(cls=SingleValued)
@click.option("--model", multiple=True, help="A row: a model with all its seeds, or one run. Default: all.")
@click.option("--condition", multiple=True, help="A column, as below. Default: all that have the metric.")
@click.option("--data", metavar="NAME|PATH", multiple=True, help="A group of columns. Default: all with results.")
@click.option(
    "--metric",
    metavar="NAME",
    help="Such as ece, worst_class_accuracy, mce, gmacs or mean_radius. Default: accuracy, and the median radius.",
)
@click.option("--label", metavar="OLD=NEW", multiple=True, help="Rename a row, a column or a data set. Repeatable.")
@click.option("--baseline", metavar="MODEL", help="What the others are tested against. Default: the first row.")
@click.option(
    "--format", type=click.Choice(["md", "csv", "tex"], case_sensitive=False), default="md", show_default=True
)
@click.option("--preset", type=click.Choice(PRESETS, case_sensitive=False), help="Where several were measured.")
@click.option("--flavor", type=click.Choice(FLAVOR_NAMES, case_sensitive=False), help="Likewise.")
@click.option("--limit", type=click.IntRange(1), help="Prefer the results on this many images.")
@plugin_option
@root_option
def table(plugins: tuple[str, ...], **options: Any) -> None:
    """Print your own table, from stored results. --model, --condition and --data are repeatable.

    \b
    clean                    without attack or corruption
    pgd, pgd:8/255           a white-box attack at each measured bound, or at one
    pgd:targeted             its targeted runs; likewise pgd:transfer and pgd:from=MODEL
    fog, fog:3               a corruption's mean over severities, or one severity
    noise, blur, ...         the mean over a family
    attacks, corruptions     the mean of the 13 attacks, or of the 75 cells
    worst_case               the audit, also as worst_case:8/255 or worst_case:l2
    worst_case:union         the images that survive every audited threat
    radius                   the smallest adversarial perturbation, also as radius:l2
    """
    click.echo(robench.table(**given(options)), nl=False)
