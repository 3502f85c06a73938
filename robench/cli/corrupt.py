from typing import Any

import click

import robench
from robench.cli.options import Measuring, chosen_names, combine, given, measurement_options, plugin_option, run_plugins
from robench.core.suites import CORRUPTION_SUITE, FAMILIES, FLAVOR_NAMES

cell_options = combine(
    click.option(
        "--severity", "severities", type=click.IntRange(1, 5), multiple=True, help="Repeatable. Default: all."
    ),
    click.option(
        "--flavor",
        type=click.Choice(FLAVOR_NAMES, case_sensitive=False),
        help="Default: the one that fits the images' size.",
    ),
)


@click.command(cls=Measuring, epilog=f"Corruptions: {', '.join(CORRUPTION_SUITE)}. Families: {', '.join(FAMILIES)}.")
@click.argument("corruptions", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Run all 15 corruptions.")
@cell_options
@plugin_option
@measurement_options
def corrupt(
    corruptions: tuple[str, ...],
    everything: bool,
    severities: tuple[int, ...],
    models: tuple[str, ...],
    plugins: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Measure accuracy under CORRUPTIONS, made on the fly or read from a corrupted set."""
    names = chosen_names(corruptions, everything, "corruptions")

    from robench.cli.output.measurements import print_corruptions, print_measured

    run_plugins(plugins)
    table = robench.corrupt(models, corruptions=names, severities=severities or None, **given(options))
    print_measured(table, print_corruptions, as_json)
