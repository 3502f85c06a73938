"""Running a study."""

import os
from dataclasses import replace

from robench.core.errors import RobenchError
from robench.core.workspace import PathLike, Workspace
from robench.data.named_sets import open_data
from robench.results.study_records import PrimaryComparison, StudyRecord
from robench.runtime.devices import Runtime
from robench.studies.estimate import estimate
from robench.studies.ledger import Ledger
from robench.studies.local import run_locally
from robench.studies.prepare import tasks_for
from robench.studies.slurm import Resources, submit
from robench.studies.status import StudyStatus, ledger_of, status_of
from robench.studies.study_file import Study, read_study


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
    """Train, measure and report a whole grid of models, skipping what is done. A failed job stops no other.

    Args:
        name: One of robench's own studies, such as "paper", or the path of a TOML file.
        data: Overrides the study's data set.
        dry_run: Only estimate each job's time and disk space.
        jobs: How many run at once on this machine. By default one for each GPU, or for each core.
        device: Such as "cpu" or "cuda".
        slurm: Submit the jobs to Slurm, and return.
        partition: For Slurm.
        account: For Slurm.
        qos: For Slurm.
        constraint: For Slurm.
        gpus: For Slurm: the GPUs of one training.
        cpus: For Slurm: the cores for each GPU, or for a job without one.
        memory: For Slurm, as in "64G".
        minutes: For Slurm: the time limit, after which a job is requeued and goes on.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        Its status. `jobs` has the state of each job, `done` says whether all succeeded, and `report` is the page.

    Example:
        >>> import pathlib, robench
        >>> _ = pathlib.Path("mine.toml").write_text('data = "demo"\\nmodels = ["deit-nano"]\\n[attack]\\nlimit = 10')
        >>> list(robench.study("mine.toml", dry_run=True).jobs)
        ['train-deit-nano-seed0', 'attack-deit-nano-seed0']
    """
    resources = Resources(partition, account, qos, constraint, gpus, cpus, memory, minutes)
    if not (slurm or dry_run) and (
        given := [key for key, value in vars(resources).items() if value != getattr(Resources, key)]
    ):
        raise RobenchError(f"`{given[0]}=` is for Slurm, so it needs `slurm=True`.")
    if slurm and jobs:
        raise RobenchError("`jobs=` is for this machine. On a cluster, Slurm decides how many run at once.")
    workspace = Workspace.at(Workspace.at(root).root.absolute())
    settings = read_study(workspace, name)
    record = _record(settings, os.fspath(name), os.fspath(data) if data else None, workspace)
    data = os.fspath(data) if data else settings.keys.data
    ledger = ledger_of(workspace, settings.path)
    if dry_run:
        runtime = Runtime.choose(device, training=True, shard=False)
        data, costs = estimate(workspace, settings, data, runtime)
        return StudyStatus(
            ledger.folder.name, dict.fromkeys(costs, "waiting"), data=data, estimates=costs, device=runtime.device_name
        )
    dataset = open_data(data, workspace)
    tasks = tasks_for(workspace, ledger, dataset, settings, device, record)
    if slurm:
        submitted = submit(tasks, resources)
        return replace(status_of(Ledger(ledger.folder)), data=dataset.name, submitted=submitted)
    run_locally(tasks, jobs, device)
    page = workspace.report_folder(dataset.name) / "index.html" if tasks.report.run({}) == "done" else None
    return replace(status_of(ledger), data=dataset.name, report=page)


def _record(study: Study, name: str, data: str | None, workspace: Workspace) -> StudyRecord:
    """What the results keep of the study. It holds no private path."""
    shareable = workspace.places().shareable
    primary = [PrimaryComparison(**each.model_dump()) for each in study.keys.primary]
    return StudyRecord(shareable(name), data and shareable(data), primary)
