"""What is known of data sets without opening them: their registered names and their files' suffixes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from robench.core.files import read_json, write_json
from robench.core.places import absolute
from robench.core.workspace import Workspace

DOWNLOADABLE = ("imagenette", "mnist", "cifar10", "cifar100")
"""The data sets that `robench data get` can fetch."""
GENERIC_NAMES = ("val", "test", "train", "images", "demo")
"""Folder and file names that do not identify a data set on their own."""


def name_of_path(path: Path) -> str:
    """Name a data set that was given as a path. A generic name gets its parent folder's too, as in `cats-val`."""
    path = absolute(path)
    name = path.stem if path.suffix.lower() in (".npz", ".parquet", ".mat") else path.name
    if path.suffix.lower() == ".npy":  # such as X_test.npy, which says what it is only within its folder
        name = path.stem
    elif name.lower() not in GENERIC_NAMES:
        return name
    # The home folder's name is the user's, which shared results must not reveal.
    parent = "home" if path.parent == Path.home() else path.parent.name
    return f"{parent}-{name}"


def source_of_corrupted(name: str) -> str:
    """Strip the `-c` or `-o` from a corrupted set's name, so that its results are stored with its source's."""
    return re.sub(r"[-_][co]$", "", name, flags=re.IGNORECASE)


def is_imagenet100(name: str) -> bool:
    """Whether the name starts with imagenet100 or imagenet-100."""
    return bool(re.match(r"imagenet-?100(?!\d)", name, re.IGNORECASE))


IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
LABEL_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class BuildTarget:
    """A kind of derived data set that can be written to disk."""

    kind: Literal["corrupted", "tinted"]
    source: str | None = None
    """The default data set to build it from. None means the workspace's current one."""


BUILD_TARGETS = {
    "corrupted": BuildTarget("corrupted"),
    "tinted": BuildTarget("tinted"),
    "imagenet100-o": BuildTarget("corrupted", "imagenet100"),
    "imagenet100-c": BuildTarget("corrupted", "imagenet100"),
    "tinted-imagenet100": BuildTarget("tinted", "imagenet100"),
}


FORMAT = 1


@dataclass(frozen=True)
class NamedSet:
    """One registered data set: the arguments of `robench data add`."""

    path: str
    """The folder or file, as a place (see `core/places.py`)."""
    classes: list[str] | None
    """The classes to use, or None for all."""
    labels: str | None
    """The label file, as a place."""
    first_label: int | None
    """Whether integer labels count from 0 or from 1."""
    bits: int | None = None
    """How many bits the values of 16-bit files use."""


@dataclass
class NamedSets:
    """The content of the registry file."""

    current: str | None
    """The data set of commands that name none."""
    sets: dict[str, NamedSet]


def read_named_sets(workspace: Workspace) -> NamedSets:
    """Read the registry. It is empty if the file does not exist."""
    path = workspace.datasets / "registry.json"
    return read_json(path, NamedSets, FORMAT) if path.exists() else NamedSets(None, {})


@contextmanager
def editing_named_sets(workspace: Workspace) -> Iterator[NamedSets]:
    """Yield the registry under a lock, and save it if the block succeeds."""
    workspace.datasets.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.datasets / "registry.lock"):
        registry = read_named_sets(workspace)
        yield registry
        write_json(workspace.datasets / "registry.json", registry, FORMAT)
