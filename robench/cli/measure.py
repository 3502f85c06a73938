"""The command of each registered measurement, built from its settings."""

from collections.abc import Callable
from typing import Any

import click

from robench.cli.options import SingleValued, chosen_names, combine, given, measurement_options, option_for
from robench.core.errors import GateFailed
from robench.core.keywords import settings_of
from robench.results.measurement import Measurement


def command_for(measurement: Measurement) -> click.Command:
    declared = settings_of(measurement.settings)
    positional = next((each for each in declared if each.positional), None)

    def run(models: tuple[str, ...], as_json: bool, plugins: tuple[str, ...], **flags: Any) -> None:
        if positional:
            flags[positional.name] = chosen_names(flags[positional.name], flags.pop("everything"), positional.name)
        keywords = {name: value for name, value in given(flags).items() if value != ()}

        data = keywords.pop("data", None)
        from robench.api.measurements import measure
        from robench.cli.output.measurements import print_measured

        def show(rows: Any) -> None:
            print_measured(measurement, rows, {**keywords, "model": models, "data": data, "plugin": plugins}, as_json)

        showing_rows(lambda: measure(measurement.name, models, data, plugins, **keywords), show)

    own = [option_for(each) for each in declared if not each.positional]
    if positional:
        everything = click.option("--all", "everything", is_flag=True, help=f"Run all the standard {positional.name}.")
        own = [click.argument(positional.name, nargs=-1), everything, *own]
    return click.command(
        measurement.name,
        cls=SingleValued,
        help=(measurement.__doc__ or "").partition("Returns:")[0],
        epilog=measurement.epilog,
    )(combine(*own, measurement_options)(run))


def showing_rows(call: Callable[[], Any], show: Callable[[Any], None]) -> None:
    """Show the rows that `call` makes, also where they fail a gate."""
    try:
        rows = call()
    except GateFailed as failure:
        show(failure.rows)
        raise
    show(rows)
