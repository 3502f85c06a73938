"""The command line. Commands import the library only when they run, so that --help does not wait for torch."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from tqdm import tqdm

import robench
from robench.cli.data import data, models
from robench.cli.help import Group
from robench.cli.measure import command_for, visualize
from robench.cli.options import root_option, run_plugins
from robench.cli.results import compare, report, results, table
from robench.cli.train import demo, doctor, study, train
from robench.core.commands import values_of, with_flags
from robench.core.errors import GateFailed, RobenchError
from robench.core.terminal import WIDTH, is_verbose, wrap
from robench.results.measurement import MEASUREMENTS, all_measurements
from robench.runtime.allocator import reuse_freed_memory
from robench.runtime.cores import allow_spawned_workers

GATE_FAILED = 3  # click exits with 1 or 2 for a mistake, and Python with 1 for a crash
INTERRUPTED = 130
MOST_USED = ("audit", "attack", "corrupt", "table")
READ_AS_TORCH_LOADS = {
    # By default an idle thread spins for milliseconds, on a core that the thread it waits for may need.
    "GOMP_SPINCOUNT": "300",
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",
}


class _AboveProgressBars(logging.Handler):
    """It says nothing twice, although several models or bounds may each give cause."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = wrap(("Warning: " if record.levelno == logging.WARNING else "") + with_flags(record.getMessage()))
        if line in self._said and not is_verbose():
            return
        self._said.add(line)
        if sys.stderr.isatty():
            tqdm.write(line, file=sys.stderr)
        else:
            click.echo(line, err=True)


def start_process() -> bool:
    """Returns whether this one speaks. Under torchrun, the first does for all."""
    first = os.environ.get("RANK", "0") == "0"
    if not first:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123 - for the life of the process
    logger = logging.getLogger("robench")
    logger.handlers = [_AboveProgressBars()]
    logger.setLevel(logging.INFO if first else logging.ERROR)
    reuse_freed_memory()
    allow_spawned_workers()
    if "torch" not in sys.modules:
        os.environ.update(READ_AS_TORCH_LOADS | dict(os.environ))
    return first


def _fitted(error: str) -> str:
    """Wrapped, with room for what click puts in front."""
    return wrap(f"Error: {error}").removeprefix("Error:").lstrip(" ")


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except GateFailed as failure:
        click.echo(wrap(with_flags(str(failure))), err=True)
        raise click.exceptions.Exit(GATE_FAILED) from None
    except RobenchError as error:
        raise click.ClickException(_fitted(with_flags(str(error)))) from error
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(_fitted(error.format_message()), error.ctx) from error
    except OSError as error:
        if error.filename is None:
            raise
        raise click.ClickException(_fitted(f"{error.filename}: {error.strerror}.")) from error
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Finished work is kept; repeat the same command to go on.", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None


class _Commands(Group):
    """The fixed commands, and one for each registered measurement."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted([*self.commands, *(measurement.name for measurement in MEASUREMENTS)])

    def jobs(self, context: click.Context) -> dict[str, Sequence[str]]:
        others = [each.name for each in all_measurements() if each.name not in MOST_USED]
        return {
            "Most used": MOST_USED,
            "Other measurements": others,
            "Read stored results": ("report", "compare", "results", "visualize"),
            "Name your data and models": ("data", "models"),
            "Train": ("train", "study"),
            "Try the installation": ("demo", "doctor"),
        }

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


@click.group(
    cls=_Commands,
    examples=["robench audit --fast --eps 2/255 --model net.py:build --checkpoint best.pt --data photos"],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": WIDTH},
)
@click.version_option(robench.__version__, prog_name="robench")
@root_option
def main(root: str | None) -> None:
    """Measure how much of an image classifier's accuracy survives attacks, corruptions and shortcuts.

    `robench demo` is a tour that needs no files. `robench COMMAND --help` has examples of each command.
    """
    start_process()


for command in (demo, train, compare, table, report, results, visualize, data, models, study, doctor):
    main.add_command(command)
