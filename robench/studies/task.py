"""Running one job as a subprocess. Slurm's workers import this, so it stays free of torch."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import Timeout

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.results.study_records import add_to_study_record
from robench.studies.job import Job
from robench.studies.ledger import Ledger

WORKER = "robench.cli.worker"


@dataclass(frozen=True)
class Task:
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
