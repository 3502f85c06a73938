"""The file that lists a workspace's named data sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from filelock import FileLock

from robench.core.files import read_json, write_json
from robench.core.workspace import Workspace

FORMAT = 1


@dataclass(frozen=True)
class NamedSet:
    path: str
    """Like `labels`, as `Places` names it."""
    classes: list[str] | None
    labels: str | None
    first_label: int | None
    bits: int | None = None
    """How many of their 16 bits the images use."""


@dataclass
class NamedSets:
    current: str | None
    sets: dict[str, NamedSet]


def read_named_sets(workspace: Workspace) -> NamedSets:
    path = workspace.datasets / "registry.json"
    return read_json(path, NamedSets, FORMAT) if path.exists() else NamedSets(None, {})


@contextmanager
def editing_named_sets(workspace: Workspace) -> Iterator[NamedSets]:
    workspace.datasets.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.datasets / "registry.lock"):
        registry = read_named_sets(workspace)
        yield registry
        write_json(workspace.datasets / "registry.json", registry, FORMAT)
