"""Running one job as a subprocess. Slurm's workers import this, so it stays free of torch."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.studies.ledger import Ledger


@dataclass(frozen=True)
class Task:
    name: str
    arguments: tuple[str, ...]
    ledger: Ledger
    root: Path
    results: tuple[Path, ...]
    """The folders of its models' results."""
    weights: tuple[Path, ...]
    inputs: str
    """A digest of the recipe and the images."""

    def _fingerprint(self) -> str:
        statuses = [path.stat() for path in self.weights if path.exists()]
        return digest(self.arguments, self.inputs, *((status.st_size, status.st_mtime_ns) for status in statuses))

    def is_done(self) -> bool:
        """Whether it finished on these same inputs, and what it made is still there. If not, rerunning is cheap."""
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
        """Returns the state that it ends in."""
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
        command = [sys.executable, *launcher, "-m", "robench", *self.arguments]
        # Not as --root: reports show each result's command, which others should be able to repeat.
        environment = {**os.environ, **environment, "ROBENCH_ROOT": str(self.root)}
        log = self.ledger.log(self.name)
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = self.ledger.lock(self.name).acquire()
        except Timeout:
            return "running"
        with lock, log.open("a") as errors:
            self.ledger.write(self.name, "running")
            print("$ robench", shlex.join(self.arguments), file=errors, flush=True)
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
            on_start(process)
            output = process.communicate()[0]
            if process.returncode:
                state = "interrupted" if process.returncode in (130, -2, -15) else "failed"  # Ctrl-C, or told to stop
                print(f"Exit status {process.returncode}.", file=errors)
                self.ledger.write(self.name, state)
                return state
            keys = re.findall(r'"key": ?"(\w+)"', output)  # a user's model may print around the JSON
            self.ledger.write(self.name, "done", fingerprint=self._fingerprint(), keys=keys)
            return "done"


@dataclass(frozen=True)
class Tasks:
    chains: list[list[Task]]
    """One for each model. The rest of a chain needs only its first task."""
    shared: list[Task]
    """These need the first task of every chain."""
    report: Task
