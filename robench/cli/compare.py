import click

import robench
from robench.cli.options import json_option, root_option


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--data", metavar="NAME|PATH", help="Needed if both were measured on several data sets.")
@json_option
@root_option
def compare(first: str, second: str, data: str | None, as_json: bool, root: str) -> None:
    """Test FIRST against SECOND on the same images, from stored results.

    Each is a model (deit-s, timm/resnet50), a configuration with all its seeds (fdt-s-b0.5, deit-s-tinted), or one
    run (fdt-s-b0.5-seed1).
    """
    from robench.cli.output.columns import print_json
    from robench.cli.output.reports import print_comparison

    table = robench.compare(first, second, data, root=root)
    if as_json:
        print_json(table)
    else:
        print_comparison(table, first, second)
