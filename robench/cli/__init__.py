"""The command line. Commands import the library only when they run, so that --help does not wait for torch."""

from typing import Any

import click

from robench.cli.attack import attack
from robench.cli.audit import audit
from robench.cli.compare import compare
from robench.cli.corrupt import corrupt
from robench.cli.data import data
from robench.cli.demo import demo
from robench.cli.doctor import doctor
from robench.cli.evaluate import evaluate
from robench.cli.models import models
from robench.cli.options import root_option
from robench.cli.process import short_errors, start_process
from robench.cli.radius import radius
from robench.cli.report import report
from robench.cli.results import results
from robench.cli.study import study
from robench.cli.table import table
from robench.cli.train import train
from robench.cli.visualize import visualize


class _Commands(click.Group):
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


MEASURING = (evaluate, attack, corrupt, audit, radius)
READING = (compare, table, report, results)
for command in (demo, train, *MEASURING, *READING, visualize, data, models, study, doctor):
    main.add_command(command)
