from pathlib import Path
from typing import Any

import click

import robench
from robench.cli.options import device_option, root_option
from robench.core.workspace import Workspace


@click.command()
@click.argument("name", metavar="NAME|FILE.toml|status")
@click.argument("which", required=False, metavar="")
@click.option("--data", metavar="NAME|PATH", help="Override the study's data set.")
@click.option("--dry-run", is_flag=True, help="List the jobs, with estimates of time and disk.")
@click.option("--jobs", type=click.IntRange(1), help="How many run at once here. Default: one per GPU, or per core.")
@device_option
@click.option("--slurm", is_flag=True, help="Submit the jobs to Slurm, and return.")
@click.option("--partition", help="For Slurm.")
@click.option("--account", help="For Slurm.")
@click.option("--qos", help="For Slurm.")
@click.option("--constraint", help="For Slurm.")
@click.option("--gpus", type=click.IntRange(0), default=1, show_default=True, help="For Slurm: GPUs per training.")
@click.option(
    "--cpus", type=click.IntRange(1), default=8, show_default=True, help="For Slurm: cores per GPU, or per job."
)
@click.option("--memory", help="For Slurm, as in 64G.")
@click.option("--minutes", type=click.IntRange(2), default=1440, show_default=True, help="For Slurm: the time limit.")
@root_option
def study(name: str, which: str | None, **options: Any) -> None:
    """Train, measure and report a whole grid, skipping what is done. `robench study status` shows its progress."""
    from robench.cli.output.studies import print_estimates, print_status
    from robench.studies.jobs import started_studies

    if name == "status":
        for status in started_studies(Workspace.at(Path(options["root"]).absolute()), which):
            print_status(status)
    elif which:
        raise click.UsageError(f"Run one study at a time, without '{which}'.")
    elif (status := robench.study(name, **options)).estimates:
        print_estimates(status)
    elif options["slurm"]:
        click.echo(f"Submitted {status.submitted} jobs. Follow them with: robench study status")
    else:
        print_status(status)
        if not status.done:
            raise SystemExit(1)
