"""The command line. Commands import the library only when they run, so that --help does not wait for torch."""

from typing import Any

import click

from robench.cli.data import data, models
from robench.cli.measure import command_for, visualize
from robench.cli.options import root_option, run_plugins
from robench.cli.process import short_errors, start_process
from robench.cli.results import compare, report, results, table
from robench.cli.train import demo, doctor, study, train
from robench.core.commands import values_of
from robench.results.measurement import MEASUREMENTS


class _Commands(click.Group):
    """The fixed commands, and one for each registered measurement."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted([*self.commands, *(measurement.name for measurement in MEASUREMENTS)])

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.commands and name in MEASUREMENTS:
            return command_for(MEASUREMENTS[name])
        return self.commands.get(name)

    def resolve_command(self, context: click.Context, arguments: list[str]) -> Any:
        if arguments[0] not in self.list_commands(context):  # a plug-in may define it
            run_plugins(context, values_of("--plugin", arguments))
        return super().resolve_command(context, arguments)

    def invoke(self, context: click.Context) -> Any:
        with short_errors():
            return super().invoke(context)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="robench")
@root_option
def main(root: str | None) -> None:
    """Measure how much of an image classifier's accuracy survives attacks, corruptions and shortcuts.

    Start with `robench demo`.
    """
    start_process()


for command in (demo, train, compare, table, report, results, visualize, data, models, study, doctor):
    main.add_command(command)
