"""What a study leaves beside its results: which they are, and which comparisons it planned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError
from robench.core.files import read_json, slug, write_json

FORMAT = 1


@dataclass(frozen=True)
class PrimaryComparison:
    """A test that a study names in advance. Its p-value is not adjusted for all the others."""

    first: str
    second: str
    """Both are configurations, such as fdt-s-b0.5."""
    condition: str
    """As `robench table` names it."""
    metric: str | None = None


@dataclass(frozen=True)
class StudyRecord:
    name: str
    """What `robench study` was given: the name of one of robench's own studies, or a file."""
    data: str | None = None
    """The data set, where it was given beside the study's own."""
    primary: Sequence[PrimaryComparison] = ()
    keys: Sequence[str] = ()
    """Of the results that its jobs have made."""


def study_record_path(folder: Path, study: str) -> Path:
    """`folder` holds the results of one data set."""
    return folder / f"study-{slug(Path(study).stem)}.json"


def start_study_record(path: Path, record: StudyRecord, keys: Iterable[str]) -> None:
    """`keys` are the results of those of its jobs that are done already."""
    with _lock(path):
        write_json(path, replace(record, keys=sorted(set(keys))), FORMAT)


def add_to_study_record(path: Path, keys: Iterable[str]) -> None:
    with _lock(path):
        record = read_json(path, StudyRecord, FORMAT)
        write_json(path, replace(record, keys=sorted({*record.keys, *keys})), FORMAT)


def _lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(".studies.lock"))


def read_study_records(folder: Path) -> tuple[list[StudyRecord], list[str]]:
    """Those on one data set, and a message for each file that cannot be read."""
    records, problems = [], []
    for path in sorted(folder.glob("study-*.json")):
        try:
            records.append(read_json(path, StudyRecord, FORMAT))
        except RobenchError as error:
            problems.append(str(error))
    return records, problems
