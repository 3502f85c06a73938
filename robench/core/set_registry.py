"""`datasets/registry.json`, which lists the data sets registered with `robench data add`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from filelock import FileLock

from robench.core.files import read_json, write_json
from robench.core.workspace import Workspace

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
