"""A study's jobs: running one, and keeping its state. Slurm's workers import this, so it stays free of torch."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

import robench
from robench.core.commands import command_line
from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.files import read_json, slug, write_json
from robench.core.hashing import digest
from robench.core.places import make_private
from robench.core.user_code import Imports
from robench.core.workspace import PathLike, Workspace
from robench.results.measurement import MEASUREMENTS
from robench.results.trainings import add_to_study_record

FORMAT = 1
WORKER = "robench.cli.worker"
STATES = ("done", "running", "queued", "waiting", "interrupted", "failed")


@dataclass(frozen=True)
class Job:
    """A call of a public function."""

    kind: str
    """The function's name."""
    model: str
    """Or its part of the work, in a job for several models. Empty for the report."""
    keywords: Settings
    plugins: Sequence[str] = ()
    """The files to run first."""
    positional: str | None = None
    """The keyword whose values are plain words on the command line."""

    def __post_init__(self) -> None:
        # Looked up once, since a plug-in's measurement is not registered in every process that shows the job.
        if self.positional is None and self.kind in MEASUREMENTS:
            object.__setattr__(self, "positional", MEASUREMENTS[self.kind].positional_setting)

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.model}" if self.model else self.kind

    @property
    def command(self) -> str:
        """The same job for a shell."""
        keywords = dict(self.keywords)
        words = [keywords.pop("model")] if self.kind == "train" else keywords.pop(self.positional or "", [])
        return command_line(self.kind, *words, **keywords, plugin=list(self.plugins))

    def perform(self, root: Path) -> list[str]:
        """Run it, and return the keys of its results."""
        for file in self.plugins:
            Imports(Path(file)).run()
        if self.kind == "train":
            from robench.api.models import train_and_evaluate

            rows = train_and_evaluate(**self.keywords, root=root)[1]
        elif self.kind in MEASUREMENTS:
            from robench.api.measurements import measure

            keywords = dict(self.keywords)
            model, data = keywords.pop("model"), keywords.pop("data")
            rows = measure(self.kind, model, data, self.plugins, **keywords, root=root)
        else:
            rows = getattr(robench, self.kind)(**self.keywords, root=root)
        return list(rows["key"]) if isinstance(rows, pd.DataFrame) else []


@dataclass(frozen=True)
class JobRecord:
    state: str
    fingerprint: str | None = None
    keys: Sequence[str] = ()
    """Of the results that it made."""


@dataclass(frozen=True)
class _Plan:
    jobs: list[str]


@dataclass(frozen=True)
class _Submission:
    id: str


@dataclass(frozen=True)
class Ledger:
    """The state and log of each job, kept in files so that any process on any node can read them."""

    folder: Path

    def log(self, job: str) -> Path:
        return self.folder / "logs" / f"{slug(job)}.log"

    def lock(self, job: str) -> FileLock:
        """Held while the job runs, so that a killed job never looks like a running one."""
        (self.folder / "jobs").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "jobs" / f"{slug(job)}.lock", timeout=0)

    def read(self, job: str) -> JobRecord:
        path = self.folder / "jobs" / f"{slug(job)}.json"
        return read_json(path, JobRecord, FORMAT) if path.exists() else JobRecord("waiting")

    def write(self, job: str, state: str, fingerprint: str | None = None, keys: Sequence[str] = ()) -> None:
        write_json(self.folder / "jobs" / f"{slug(job)}.json", JobRecord(state, fingerprint, keys), FORMAT)

    def write_plan(self, jobs: Sequence[str]) -> None:
        # Logs and the names of jobs have paths as they were typed.
        write_json(make_private(self.folder) / "study.json", _Plan(list(jobs)), FORMAT)

    def planned(self) -> list[str]:
        return read_json(self.folder / "study.json", _Plan, FORMAT).jobs

    def note_submission(self, job: str, slurm_id: str) -> None:
        # Apart from the job's state, which the job itself may be writing by now.
        write_json(self.folder / "jobs" / f"{slug(job)}.slurm.json", _Submission(slurm_id), FORMAT)

    def slurm_id(self, job: str) -> str | None:
        """The job's id, while Slurm still has it queued or running."""
        path = self.folder / "jobs" / f"{slug(job)}.slurm.json"
        slurm_id = read_json(path, _Submission, FORMAT).id if path.exists() else None
        return slurm_id if slurm_id and slurm_id in self._queue else None

    @cached_property
    def _queue(self) -> dict[str, str]:
        if not shutil.which("squeue"):
            return {}
        listed = subprocess.run(["squeue", "--me", "--noheader", "--format=%i %T"], capture_output=True, text=True)
        if listed.returncode:
            raise RobenchError(f"squeue failed, so the state of submitted jobs is unknown: {listed.stderr.strip()}")
        return dict(line.split()[:2] for line in listed.stdout.splitlines())

    def state(self, job: str) -> str:
        state = self.read(job).state
        if state != "done" and (slurm_id := self.slurm_id(job)):
            return "running" if self._queue[slurm_id] == "RUNNING" else "queued"
        if state == "running":
            with suppress(Timeout), self.lock(job):
                return "interrupted"
        return state


@dataclass(frozen=True)
class Task:
    """A job with the files that say whether it is done. It runs as a subprocess."""

    job: Job
    ledger: Ledger
    root: Path
    results: tuple[Path, ...] = ()
    """The folders of its models' results."""
    weights: tuple[Path, ...] = ()
    inputs: str | None = None
    """A digest of the recipe and the images. None where a user's own code is involved, which only the job can check."""
    record: Path | None = None
    """The study's record, which lists the results that it has made."""

    @property
    def name(self) -> str:
        return self.job.name

    def _fingerprint(self) -> str:
        statuses = [path.stat() for path in self.weights if path.exists()]
        return digest(self.job.command, self.inputs, *((status.st_size, status.st_mtime_ns) for status in statuses))

    def is_done(self) -> bool:
        """Whether it finished on these same inputs, and what it made is still there. If not, rerunning is cheap."""
        if self.inputs is None:
            return False
        try:
            record = self.ledger.read(self.name)
        except RobenchError:
            return False
        stored = {path.stem.rpartition("-")[2] for folder in self.results for path in folder.glob("*.parquet")}
        return record.state == "done" and record.fingerprint == self._fingerprint() and set(record.keys) <= stored

    def run(
        self,
        environment: Mapping[str, str],
        processes: int = 1,
        on_start: Callable[[subprocess.Popen[str]], object] = lambda _: None,
    ) -> str:
        """Run it in `processes` processes, and return the state that it ends in."""
        launcher = (
            ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] if processes > 1 else []
        )
        command = [
            sys.executable,
            *launcher,
            "-m",
            WORKER,
            str(self.root),
            str(self.ledger.folder),
            json.dumps(asdict(self.job)),
        ]
        log = self.ledger.log(self.name)
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = self.ledger.lock(self.name).acquire()
        except Timeout:
            return "running"
        with lock, log.open("a", buffering=1) as output:
            self.ledger.write(self.name, "running")
            output.write(f"$ {self.job.command}\n")
            process = subprocess.Popen(
                command, stdout=output, stderr=output, text=True, env={**os.environ, **environment}
            )
            on_start(process)
            if process.wait():
                state = "interrupted" if process.returncode in (130, -2, -15) else "failed"  # Ctrl-C, or told to stop
                output.write(f"Exit status {process.returncode}.\n")
                self.ledger.write(self.name, state)
                return state
            keys = self.ledger.read(self.name).keys  # as the worker noted them
            if self.record:
                add_to_study_record(self.record, keys)
            self.ledger.write(self.name, "done", fingerprint=self._fingerprint(), keys=keys)
            return "done"


@dataclass(frozen=True)
class Tasks:
    chains: list[list[Task]]
    """One for each model. The rest of a chain needs only its first task."""
    shared: list[Task]
    """These need the first task of every chain."""
    report: Task


@dataclass(frozen=True)
class Cost:
    seconds: float
    bytes: float


@dataclass(frozen=True)
class StudyStatus:
    name: str
    jobs: dict[str, str]
    """The state of each: done, running, queued, waiting, interrupted or failed."""
    logs: dict[str, Path] = field(default_factory=dict)
    data: str | None = None
    report: Path | None = None
    """Its index.html, once this call has written it."""
    submitted: int = 0
    """How many jobs this call gave to Slurm."""
    estimates: dict[str, Cost | None] = field(default_factory=dict)
    """Of a dry run, on `device`. None for a pretrained model, which a dry run does not fetch."""
    device: str | None = None

    @property
    def done(self) -> bool:
        return all(state == "done" for state in self.jobs.values())


def ledger_of(workspace: Workspace, study: PathLike) -> Ledger:
    return Ledger(workspace.reports / "studies" / slug(Path(study).stem))


def status_of(ledger: Ledger) -> StudyStatus:
    jobs = ledger.planned()
    return StudyStatus(
        ledger.folder.name, {job: ledger.state(job) for job in jobs}, {job: ledger.log(job) for job in jobs}
    )


def started_studies(workspace: Workspace, which: str | None) -> list[StudyStatus]:
    ledgers = [Ledger(path.parent) for path in sorted(workspace.reports.glob("studies/*/study.json"))]
    if not (ledgers := [ledger for ledger in ledgers if which is None or ledger == ledger_of(workspace, which)]):
        raise RobenchError(f"No study {f'called {which} ' if which else ''}has been started in {workspace.root}.")
    return list(map(status_of, ledgers))
