"""The command line. Commands import the library only when they run, so that --help does not wait for torch."""

import logging
import os
import sys
from typing import Any

import click

from robench.cli.attack import attack
from robench.cli.audit import audit
from robench.cli.compare import compare
from robench.cli.corrupt import corrupt
from robench.cli.data import data
from robench.cli.demo import demo
from robench.cli.evaluate import evaluate
from robench.cli.log import log_to_stderr
from robench.cli.models import models
from robench.cli.options import root_option
from robench.cli.report import report
from robench.cli.study import study
from robench.cli.train import train
from robench.cli.visualize import visualize
from robench.core.errors import RobenchError
from robench.runtime.allocator import reuse_freed_memory

INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except RobenchError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            if error.filename is None:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}.") from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is kept; repeat the same command to go on.", err=True)
            context.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="robench")
@root_option
def main(root: str | None) -> None:
    """Measure how much of an image classifier's accuracy survives attacks, corruptions and shortcuts.

    Start with `robench demo`.
    """
    # Under torchrun, the first process speaks for all.
    first = os.environ.get("RANK", "0") == "0"
    if not first:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123 - for the life of the process
    log_to_stderr(logging.INFO if first else logging.ERROR)
    reuse_freed_memory()


for command in (demo, train, evaluate, attack, corrupt, audit, compare, report, visualize, data, models, study):
    main.add_command(command)
