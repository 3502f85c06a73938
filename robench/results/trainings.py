"""What is stored about a training: beside its results, and with its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.files import read_json, slug, write_json
from robench.core.zoo import RunName
from robench.results.provenance import Provenance

FORMAT = 1
Metrics = Mapping[str, int | float]


@dataclass(frozen=True)
class Training:
    data: str
    run: RunName
    metrics: Sequence[Metrics]
    """Of each finished epoch."""


@dataclass(frozen=True)
class RunDescription(Training):
    architecture: str
    arguments: Settings
    """With these, timm builds the architecture."""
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
    optimizer: str | None = None
    """This and `scaler` belong to an unfinished run."""
    scaler: Settings | None = None


def save_training(results: Path, training: Training) -> None:
    write_json(results / slug(training.data) / slug(str(training.run)) / "training.json", training, FORMAT)


def read_trainings(folder: Path) -> tuple[list[Training], list[str]]:
    """Those on one data set, and a message for each file that cannot be read."""
    trainings, problems = [], []
    for path in sorted(folder.glob("*/training.json")):
        try:
            trainings.append(read_json(path, Training, FORMAT))
        except RobenchError as error:
            problems.append(str(error))
    return trainings, problems
