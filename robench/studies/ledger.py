"""The state and log of each of a study's jobs, kept in files so that any process on any node can read them."""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from robench.core.errors import RobenchError
from robench.core.files import read_json, slug, write_json
from robench.core.places import make_private

FORMAT = 1
STATES = ("done", "running", "queued", "waiting", "interrupted", "failed")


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
