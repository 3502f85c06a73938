"""Running a study, on this machine with one job at a time on each GPU or share of the cores."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import torch

from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.workspace import PathLike, Workspace
from robench.data.dataset import DataSet
from robench.data.named_sets import open_data
from robench.results.inputs import Inputs
from robench.results.trainings import (
    WEIGHTS_FILE,
    PrimaryComparison,
    StudyRecord,
    run_folder,
    start_study_record,
    study_record_path,
)
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime, device_or_best
from robench.studies.estimate import estimate
from robench.studies.jobs import Job, Ledger, StudyStatus, Task, Tasks, ledger_of, status_of
from robench.studies.plan import Chain, plan, shared_jobs
from robench.studies.slurm import Resources, submit
from robench.studies.study_file import Study, read_study

log = logging.getLogger(__name__)


STOP = signal.SIGTERM if sys.platform == "win32" else signal.SIGINT  # Windows cannot send the other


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
        It also has their `logs`, and after a dry run the `estimates`.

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
    tasks = _tasks_for(workspace, ledger, dataset, settings, device, record)
    if slurm:
        submitted = submit(tasks, resources)
        return replace(status_of(Ledger(ledger.folder)), data=dataset.name, submitted=submitted)
    _run_locally(tasks, jobs, device)
    page = workspace.report_folder(dataset.name) / "index.html" if tasks.report.run({}) == "done" else None
    return replace(status_of(ledger), data=dataset.name, report=page)


def _record(study: Study, name: str, data: str | None, workspace: Workspace) -> StudyRecord:
    """What the results keep of the study. It holds no private path."""
    shareable = workspace.places().shareable
    primary = [PrimaryComparison(**each.model_dump()) for each in study.keys.primary]
    return StudyRecord(shareable(name), data and shareable(data), primary)


def _tasks_for(
    workspace: Workspace, ledger: Ledger, dataset: DataSet, study: Study, device: str | None, record: StudyRecord
) -> Tasks:
    """Make the tasks. Also write the plan to the ledger, and `record` beside the results."""
    chains = plan(workspace, study, str(dataset.argument), dataset.name, dataset.default_recipe())
    results = workspace.results / slug(dataset.name)
    record_path = study_record_path(results, str(study.path))
    with Inputs(workspace) as files:  # a job that is done must run again to vouch for files that have changed
        listed = [*files.of_files("labels", dataset.paths("val")), *files.of_registration(dataset.name)]
    images = [dataset.split("val").digest, *(each.digest for each in listed)]
    if any(chain.recipe for chain in chains):
        images.append(dataset.split("train").stamp)

    def task(job: Job, served: Sequence[Chain]) -> Task:
        is_all_ours = not job.plugins and all(chain.recipe and not chain.is_users for chain in served)
        recipes = [chain.recipe.model_dump() for chain in served if chain.recipe]
        return Task(
            job=replace(job, keywords={**job.keywords, "device": device}),
            ledger=ledger,
            root=workspace.root,
            results=tuple(results / slug(str(chain.run)) for chain in served),
            weights=tuple(
                run_folder(workspace, dataset.name, each.run) / WEIGHTS_FILE for each in served if each.recipe
            ),
            inputs=digest(images, *recipes) if is_all_ours else None,
            record=record_path,
        )

    own = [[task(job, [chain]) for job in chain.jobs] for chain in chains]
    shared = [task(each.job, each.chains) for each in shared_jobs(study, chains, str(dataset.argument))]
    report = Task(Job("report", "", {"data": dataset.name}, study.keys.plugins or ()), ledger, workspace.root)
    measuring = [each for group in (*own, shared) for each in group]
    ledger.write_plan([each.name for each in (*measuring, report)])
    done = [key for each in measuring if each.is_done() for key in ledger.read(each.name).keys]
    start_study_record(record_path, record, done)
    return Tasks(own, shared, report)


def slots(jobs: int | None, chains: int, device: str | None) -> list[dict[str, str]]:
    """The environment of each job that may run at once."""
    gpus = torch.cuda.device_count() if device in (None, "auto", "cuda") else 0
    count = jobs or gpus or (min(cpu_count(), chains) if device_or_best(device) == "cpu" else 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    cores = str(max(1, cpu_count() // count))
    return [
        {"OMP_NUM_THREADS": cores, "ROBENCH_CPUS": cores}
        | ({"CUDA_VISIBLE_DEVICES": visible[slot % gpus]} if gpus else {})
        for slot in range(count)
    ]


def _run_locally(tasks: Tasks, jobs: int | None, device: str | None) -> None:
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for slot in slots(jobs, len(tasks.chains), device):
        free.put(slot)
    stopping = threading.Event()
    started: list[subprocess.Popen[str]] = []

    def on_start(process: subprocess.Popen[str]) -> None:
        started.append(process)
        if stopping.is_set():
            process.terminate()

    def run(task: Task, needs: Sequence[Future[bool]] = ()) -> bool:
        """Whether the task is done."""
        if not all(need.result() for need in needs) or stopping.is_set():
            return False
        if task.is_done():
            return True
        slot = free.get()
        try:
            state = task.run(slot, on_start=on_start)
        finally:
            free.put(slot)
        if state == "failed" and stopping.is_set():  # on Windows, a process that is told to stop exits with 1
            task.ledger.write(task.name, "interrupted")
        elif state == "failed":
            log.warning("%s: failed; see %s", task.name, task.ledger.log(task.name))
        else:
            log.info("%s: %s", task.name, state)
        return state == "done"

    with ThreadPoolExecutor(free.qsize()) as pool:
        try:
            # The pool starts tasks in this order, so a task only ever waits for one that has started.
            firsts = [pool.submit(run, chain[0]) for chain in tasks.chains]
            rest = [
                pool.submit(run, task, [first])
                for chain, first in zip(tasks.chains, firsts, strict=True)
                for task in chain[1:]
            ]
            for future in [*firsts, *rest, *(pool.submit(run, task, firsts) for task in tasks.shared)]:
                future.result()
        except BaseException:
            stopping.set()
            for process in started:
                process.send_signal(STOP)
            raise
