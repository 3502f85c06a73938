"""A study's progress and estimates, on stdout."""

from collections import Counter

import click

from robench.cli.output.columns import print_columns
from robench.studies.jobs import STATES, Cost, StudyStatus

LOG_LINES_SHOWN = 4


def print_status(status: StudyStatus) -> None:
    if status.report:
        click.echo(f"Report: {status.report}")
    counts = Counter(status.jobs.values())
    click.echo(f"{status.name}: " + ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))
    for job, state in status.jobs.items():
        if state in ("running", "interrupted", "failed"):
            click.echo(f"  {state}: {job}, log in {status.logs[job]}")
        if state == "failed":
            for line in status.logs[job].read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]:
                click.echo(f"    | {line}")


def print_estimates(status: StudyStatus) -> None:
    def shown(cost: Cost) -> list[str]:
        time = f"{cost.seconds / 60:.1f} min" if cost.seconds < 5400 else f"{cost.seconds / 3600:,.1f} h"
        return [time, f"{cost.bytes / 1e6:,.1f} MB"]

    rows = [[*job.split("-", 1), *(shown(cost) if cost else ["unknown"] * 2)] for job, cost in status.estimates.items()]
    print_columns(["job", "model", "time", "disk"], rows, left=(0, 1))
    known = list(filter(None, status.estimates.values()))
    time, disk = shown(Cost(sum(cost.seconds for cost in known), sum(cost.bytes for cost in known)))
    trainings = sum(kind == "train" for kind, *_ in rows)
    click.echo(
        f"\n{trainings} trainings and {len(rows) - trainings} measurements on {status.data}: about {time} and {disk}."
    )
    click.echo(f"Times are for one {status.device} and leave out image loading. Attacks can be off severalfold.")
