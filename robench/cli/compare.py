from typing import Any

import click

import robench
from robench.cli.measure import showing_rows
from robench.cli.options import SingleValued, json_option, plugin_option, root_option


@click.command(cls=SingleValued)
@click.argument("first")
@click.argument("second")
@click.option("--data", metavar="NAME|PATH", help="Needed if both were measured on several data sets.")
@click.option(
    "--metric", metavar="NAME", help="What to compare, as for `table`. Default: accuracy, and the mean radius."
)
@click.option("--fail-if-worse", is_flag=True, help="Exit with 3 if FIRST is significantly worse in any row.")
@plugin_option
@json_option
@root_option
def compare(first: str, second: str, as_json: bool, plugins: tuple[str, ...], **options: Any) -> None:
    """Test FIRST against SECOND on the same images, from stored results.

    Each is a model (deit-s, timm/resnet50), a configuration with all its seeds (fdt-s-b0.5, deit-s-tinted), or one
    run (fdt-s-b0.5-seed1).
    """
    from robench.cli.output.columns import print_json
    from robench.cli.output.reports import print_comparison

    def show(rows: Any) -> None:
        if as_json:
            print_json(rows)
        else:
            print_comparison(rows, *rows.attrs["names"])

    showing_rows(lambda: robench.compare(first, second, **options), show)
