"""How far a study has come. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.workspace import PathLike, Workspace
from robench.studies.ledger import Ledger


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
