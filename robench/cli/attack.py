from typing import Any

import click

import robench
from robench.cli.options import Measuring, chosen_names, given, measurement_options, plugin_option, run_plugins
from robench.core.suites import ATTACK_SUITE, PRESETS
from robench.core.workspace import Workspace


@click.command(cls=Measuring, epilog=f"The 13 attacks: {', '.join(ATTACK_SUITE)}. Others: autoattack, square.")
@click.argument("attacks", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Run all 13 attacks.")
@click.option("--preset", type=click.Choice(PRESETS, case_sensitive=False), default="paper", show_default=True)
@click.option("--eps", multiple=True, help="Override the bound, as in 2/255. The step size follows it. Repeatable.")
@click.option("--alpha", help="Override the step size, as in 2/255.")
@click.option("--steps", type=click.IntRange(1), help="Override the number of steps.")
@click.option("--stop-early", is_flag=True, help="APGD, APGDT and CW end once images are broken. Same accuracy.")
@click.option("--targeted", is_flag=True, help="Aim each image at a random other class, and say how many get there.")
@click.option(
    "--transfer-from", metavar="MODEL", multiple=True, help="Make the attacks on this model instead. Repeatable."
)
@click.option("--save", metavar="DIR", help="Keep the adversarial images there, as float32.")
@plugin_option
@measurement_options
def attack(
    attacks: tuple[str, ...],
    everything: bool,
    models: tuple[str, ...],
    plugins: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Measure accuracy under adversarial ATTACKS."""
    names = chosen_names(attacks, everything, "attacks")

    from robench.cli.output.measurements import print_attacks, print_measured

    run_plugins(plugins)
    table = robench.attack(models, attacks=names, **given(options))
    print_measured(table, print_attacks, as_json)
    if len(options["eps"]) > 1:
        from robench.reporting.figure import write_figure

        if chart := write_figure("sweep", Workspace.at(options["root"]), table["data"][0], set(table["key"])):
            click.echo(f"Accuracy against epsilon: {chart}", err=True)
