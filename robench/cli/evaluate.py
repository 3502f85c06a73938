from typing import Any

import click

import robench
from robench.cli.options import Measuring, given, measurement_options


@click.command(cls=Measuring)
@measurement_options
def evaluate(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure clean accuracy, GMACs and effective fixation."""
    from robench.cli.output.measurements import print_clean, print_measured

    print_measured(robench.evaluate(models, **given(options)), print_clean, as_json)
