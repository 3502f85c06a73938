"""The process in which a study runs one job."""

import json
from pathlib import Path

import click

from robench.cli import short_errors, start_process
from robench.studies.jobs import Job, Ledger


@click.command()
@click.argument("root", type=Path)
@click.argument("ledger", type=Path)
@click.argument("job")
def work(root: Path, ledger: Path, job: str) -> None:
    speaks = start_process()
    with short_errors():
        keys = (wanted := Job(**json.loads(job))).perform(root)
        if speaks:
            Ledger(ledger).write(wanted.name, "running", keys=keys)


if __name__ == "__main__":
    work()
