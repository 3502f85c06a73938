from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from robench.cli.options import device_option, root_option
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.workspace import Workspace
from robench.studies.ledger import STATES, Ledger

if TYPE_CHECKING:
    from robench.studies.plan import Study

LOG_LINES_SHOWN = 4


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
def study(
    name: str,
    which: str | None,
    data: str | None,
    dry_run: bool,
    jobs: int | None,
    device: str | None,
    slurm: bool,
    root: str,
    **resources: Any,
) -> None:
    """Train, measure and report a whole grid, skipping what is done. `robench study status` shows its progress."""
    workspace = Workspace.at(Path(root).absolute())
    studies = workspace.reports / "studies"
    if name == "status":
        folders = [path.parent for path in sorted(studies.glob("*/study.json"))]
        if not (folders := [folder for folder in folders if which is None or folder.name == slug(Path(which).stem)]):
            raise RobenchError(f"No study {f'called {which} ' if which else ''}has been started in {workspace.root}.")
        for folder in folders:
            _print_status(Ledger(folder))
        return
    if which:
        raise click.UsageError(f"Run one study at a time, without '{which}'.")

    from robench.data.named_sets import open_data
    from robench.studies.local import run_locally
    from robench.studies.plan import read_study
    from robench.studies.prepare import tasks_for
    from robench.studies.slurm import Resources, submit

    path, settings = read_study(workspace, name)
    if dry_run:
        _print_estimates(workspace, settings, data or settings.data, device)
        return
    dataset, ledger = open_data(data or settings.data, workspace), Ledger(studies / slug(path.stem))
    tasks = tasks_for(workspace, ledger, dataset, settings, device)
    if slurm:
        click.echo(f"Submitted {submit(tasks, Resources(**resources))} jobs. Follow them with: robench study status")
        return
    run_locally(tasks, jobs, use_gpus=device in (None, "cuda"))
    if tasks.report.run({}) == "done":
        click.echo(f"Report: {workspace.report_folder(dataset.name) / 'index.html'}")
    if not _print_status(ledger):
        raise SystemExit(1)


def _print_status(ledger: Ledger) -> bool:
    """Returns whether every job is done."""
    states = {job: ledger.state(job) for job in ledger.planned()}
    counts = Counter(states.values())
    click.echo(f"{ledger.folder.name}: " + ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))
    for job, state in states.items():
        if state in ("running", "interrupted", "failed"):
            click.echo(f"  {state}: {job}, log in {ledger.log(job)}")
        if state == "failed":
            for line in ledger.log(job).read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]:
                click.echo(f"    | {line}")
    return counts["done"] == len(states)


def _print_estimates(workspace: Workspace, settings: "Study", data: str | None, device: str | None) -> None:
    from robench.cli.output import print_columns
    from robench.data.named_sets import open_data, read_named_sets
    from robench.runtime.devices import Runtime
    from robench.studies.estimate import KNOWN_SIZES, Sizes, estimate, estimate_shared
    from robench.studies.plan import plan, shared_jobs

    if data in KNOWN_SIZES and data not in read_named_sets(workspace).sets:
        click.echo(f"{data} is not registered yet; assuming its usual size.", err=True)
        argument, name, sizes = data, data, KNOWN_SIZES[data]
    else:
        dataset = open_data(data, workspace)
        validation, training = dataset.split("val"), len(dataset.split("train")) if "train" in dataset.splits else 0
        argument, name, sizes = (
            str(dataset.argument),
            dataset.name,
            Sizes(training, len(validation), len(validation.classes)),
        )
    runtime, chains = Runtime.choose(device, training=True), plan(workspace, settings, argument, name)
    costs = {job: estimate(job, chain, settings, sizes, runtime) for chain in chains for job in chain.jobs}
    for job in shared_jobs(settings, chains, argument):
        costs[job] = estimate_shared(job, chains, settings, sizes, runtime)

    def shown(seconds: float, size: float) -> list[str]:
        time = f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
        return [time, f"{size / 1e6:,.1f} MB"]

    rows = [[job.kind, job.model, *(shown(*cost) if cost else ["unknown"] * 2)] for job, cost in costs.items()]
    print_columns(["job", "model", "time", "disk"], rows, left=(0, 1))
    time, disk = shown(*(sum(cost[part] for cost in costs.values() if cost) for part in (0, 1)))
    trainings = sum(job.kind == "train" for job in costs)
    click.echo(f"\n{trainings} trainings and {len(costs) - trainings} measurements on {name}: about {time} and {disk}.")
    click.echo(f"Times are for one {runtime.device_name} and leave out image loading. Attacks can be off severalfold.")
