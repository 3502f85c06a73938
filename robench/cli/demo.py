from typing import Any

import click

from robench.cli.options import device_option, root_option
from robench.cli.report import report

MODELS = ("deit-nano", "fdt-nano")


@click.command()
@device_option
@root_option
@click.pass_context
def demo(context: click.Context, **options: Any) -> None:
    """Train, attack, corrupt and report on built-in data, in about five minutes."""
    import robench

    click.echo("Data set: the built-in demo. For your own, see `robench data add --help`.", err=True)
    runs = [robench.train(model, "demo", tinted=tinted, **options) for model in MODELS for tinted in (False, True)]
    robench.evaluate(runs, "demo", **options)
    robench.attack(runs, "demo", **options)
    robench.corrupt(runs, "demo", **options)
    context.invoke(report, data="demo", root=options["root"])
