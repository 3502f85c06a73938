"""Running a study."""

import os
from dataclasses import replace

from robench.core.errors import RobenchError
from robench.core.workspace import PathLike, Workspace
from robench.data.named_sets import open_data
from robench.runtime.devices import Runtime
from robench.studies.estimate import estimate
from robench.studies.ledger import Ledger
from robench.studies.local import run_locally
from robench.studies.prepare import tasks_for
from robench.studies.slurm import Resources, submit
from robench.studies.status import StudyStatus, ledger_of, status_of
from robench.studies.study_file import read_study


def study(
    name: PathLike,
    data: PathLike | None = None,
    *,
    dry_run: bool = False,
    jobs: int | None = None,
    device: str | None = None,
    slurm: bool = False,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    gpus: int = Resources.gpus,
    cpus: int = Resources.cpus,
    memory: str | None = None,
    minutes: int = Resources.minutes,
    root: PathLike | None = None,
) -> StudyStatus:
    """Train, measure and report a whole grid, skipping what is done. A failed job stops no other: see `done`.

    With `slurm`, it submits the jobs with the resources that follow, and returns.
    """
    resources = Resources(partition, account, qos, constraint, gpus, cpus, memory, minutes)
    if not (slurm or dry_run) and (
        given := [key for key, value in vars(resources).items() if value != getattr(Resources, key)]
    ):
        raise RobenchError(f"`{given[0]}=` is for Slurm, so it needs `slurm=True`.")
    if slurm and jobs:
        raise RobenchError("`jobs=` is for this machine. On a cluster, Slurm decides how many run at once.")
    workspace = Workspace.at(Workspace.at(root).root.absolute())
    path, settings = read_study(workspace, name)
    data, ledger = os.fspath(data) if data else settings.data, ledger_of(workspace, path)
    if dry_run:
        runtime = Runtime.choose(device, training=True, shard=False)
        data, costs = estimate(workspace, settings, data, runtime)
        return StudyStatus(
            ledger.folder.name, dict.fromkeys(costs, "waiting"), data=data, estimates=costs, device=runtime.device_name
        )
    dataset = open_data(data, workspace)
    tasks = tasks_for(workspace, ledger, dataset, settings, device)
    if slurm:
        submitted = submit(tasks, resources)
        return replace(status_of(Ledger(ledger.folder)), data=dataset.name, submitted=submitted)
    run_locally(tasks, jobs, device)
    page = workspace.report_folder(dataset.name) / "index.html" if tasks.report.run({}) == "done" else None
    return replace(status_of(ledger), data=dataset.name, report=page)
