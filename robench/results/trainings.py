"""What trainings and studies store: beside the results, and with a run's weights."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from robench.core.commands import Call
from robench.core.condition import Settings
from robench.core.errors import RobenchError, first_line
from robench.core.files import check_format, parse_stored, read_json, slug, write_json
from robench.core.hashing import digest
from robench.core.places import Places, absolute
from robench.core.workspace import Workspace
from robench.core.zoo import RunName
from robench.results.provenance import Provenance

FORMAT = 1
WEIGHTS_FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
CHOSEN_BY = "held_out_robust_accuracy"
Metrics = Mapping[str, int | float]


T = TypeVar("T")


@dataclass(frozen=True)
class Training:
    data: str
    run: RunName
    metrics: Sequence[Metrics]
    """Of each finished epoch."""
    request: Call | None = field(default=None, kw_only=True)
    """With its recipe in full."""


@dataclass(frozen=True)
class RunDescription(Training):
    architecture: str
    arguments: Settings
    """With these, timm or the factory builds the architecture."""
    preprocessing: Settings
    classes: list[str]
    images: str
    """A digest of the training images' names and labels."""
    skipped: int
    recipe: Settings
    init: str | None
    precision: str
    provenance: Provenance
    content: str | None = None
    """A digest of the training images' bytes."""
    stamp: str | None = None
    """Of their sizes and times. While it stays the same, they need not be read to compare `content`."""
    checksum: str = ""
    code: str | None = None
    """For a user's own network, a digest of it before training. `architecture` is then its file and factory."""
    optimizer: str | None = None
    """This and `scaler` belong to an unfinished run."""
    scaler: Settings | None = None

    @property
    def recipe_digest(self) -> str:
        return digest(self.recipe, self.init, self.images)

    def factory_from(self, folder: Path) -> str:
        """Where its file is on this machine. `folder` is the run's, in model_zoo/runs/DATA."""
        places, (file, _, function) = Places(folder.absolute().parents[3]), self.architecture.rpartition(":")
        path = absolute(folder / file)
        place = path.relative_to(places.root).as_posix() if path.is_relative_to(places.root) else str(path)
        return f"{places.path_of(place)}:{function}"


def save_training(results: Path, training: Training) -> None:
    write_json(results / slug(training.data) / slug(str(training.run)) / "training.json", training, FORMAT)


def read_trainings(folder: Path) -> tuple[list[Training], list[str]]:
    return _read_all(folder.glob("*/training.json"), Training)


def describe_weights(path: Path) -> RunDescription | None:
    """The description in a file of robench's, without reading its tensors. None for anyone else's file."""
    if path.suffix.lower() != ".safetensors":
        return None
    try:
        with safe_open(path, "np") as file:
            text = (file.metadata() or {}).get("robench")
        description = json.loads(text) if text else None
    except (SafetensorError, OSError, ValueError) as error:
        raise RobenchError(f"{path} is damaged or missing ({first_line(error)}). Restore it or train again.") from error
    if description is None:
        return None
    check_format(description, WEIGHTS_FORMAT, path)
    return parse_stored(description, RunDescription, path)


def run_folder(workspace: Workspace, data: str, run: RunName) -> Path:
    return workspace.runs / slug(data) / slug(str(run))


def kept_epoch(metrics: Sequence[Metrics]) -> int:
    """The last, or the most robust on held-out images. Counted from 1."""
    return max(range(len(metrics)), key=lambda index: (metrics[index].get(CHOSEN_BY, 0), index)) + 1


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
    return _read_all(folder.glob("study-*.json"), StudyRecord)


def _read_all(paths: Iterable[Path], kind: type[T]) -> tuple[list[T], list[str]]:
    """Those that can be read, and a message for each of the others."""
    found, problems = [], []
    for path in sorted(paths):
        try:
            found.append(read_json(path, kind, FORMAT))
        except RobenchError as error:
            problems.append(str(error))
    return found, problems
