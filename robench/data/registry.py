"""The workspace's named data sets, and which one is current."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from robench.core.data_names import is_imagenet100, name_of_path
from robench.core.errors import RobenchError, unknown
from robench.core.files import read_json, write_json
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet, FolderSet, open_folder, read_manifest
from robench.data.demo import DemoSet
from robench.data.labels import read_class_list
from robench.data.memory import MemorySet

log = logging.getLogger(__name__)

FORMAT = 1
ALIASES = {"imagenet100-c": "imagenet100-o", "imagenet100-o": "imagenet100-c"}


def read_registry(workspace: Workspace) -> dict[str, Any]:
    path = workspace.datasets / "registry.json"
    return read_json(path, FORMAT) if path.exists() else {"format": FORMAT, "current": None, "sets": {}}


@contextmanager
def _editing(workspace: Workspace) -> Iterator[dict[str, Any]]:
    workspace.datasets.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.datasets / "registry.lock"):
        registry = read_registry(workspace)
        yield registry
        write_json(workspace.datasets / "registry.json", registry)


def add(
    workspace: Workspace,
    name: str,
    path: Path,
    *,
    classes: str | None = None,
    labels: Path | None = None,
    first_label: int | None = None,
    replace: bool = False,
) -> DataSet:
    """Register a folder where it lies. Nothing is copied."""
    if name == "demo" or not re.fullmatch(r"\w[\w.-]*", name):
        raise RobenchError(f"'{name}' cannot name a data set. Use letters, digits, '.', '_' and '-', but not 'demo'.")
    entry: dict[str, Any] = {
        "path": _portable(path, workspace),
        "classes": list(read_class_list(classes)) if classes else None,
        "labels": _portable(labels, workspace) if labels else None,
        "first_label": first_label,
    }
    data = _open_entry(name, entry, workspace)
    is_built = bool(read_manifest(workspace.root / entry["path"]))
    if classes is None and is_imagenet100(name) and not is_built and len(_classes(data)) != 100:
        log.info("Selecting Kaggle's 100 classes. --classes cmc or --classes FILE selects others.")
        entry["classes"] = list(read_class_list("kaggle"))
        data = _open_entry(name, entry, workspace)
    _classes(data)  # a set that cannot be opened is not registered
    with _editing(workspace) as registry:
        if registry["sets"].get(name, entry) != entry and not replace:
            raise RobenchError(f"'{name}' already stands for other data. Choose another name, or pass --replace.")
        registry["sets"][name] = entry
    return data


def use(workspace: Workspace, name: str) -> None:
    with _editing(workspace) as registry:
        if name != "demo" and name not in registry["sets"]:
            raise unknown("data set", name, ["demo", *registry["sets"]])
        registry["current"] = name


def open_data(data: Any, workspace: Workspace) -> DataSet:
    """A registered name, a path, a Dataset or tensors. None is the workspace's current set."""
    if isinstance(data, DataSet):
        return data
    if data is not None and not isinstance(data, str | os.PathLike):
        return MemorySet(data)
    registry = read_registry(workspace)
    if data is None:
        data = registry["current"] or "demo"
        log.info(
            "Data set: %s. Change it with --data NAME|PATH, or `robench data use NAME`.",
            "the built-in demo" if data == "demo" else data,
        )
    dataset = _open_named(str(data), registry["sets"], workspace)
    dataset.argument = str(data)
    return dataset


def _open_named(name: str, sets: dict[str, Any], workspace: Workspace) -> DataSet:
    if name == "demo":
        return DemoSet()
    for candidate in (name, ALIASES.get(name)):
        if candidate in sets:
            return _open_entry(candidate, sets[candidate], workspace)
    path = Path(name).expanduser()
    if not path.exists() and len(path.parts) == 1:
        raise RobenchError(f"{unknown('data set', name, ['demo', *sets])} Register one with `robench data add`.")
    return open_folder(name_of_path(path), path.absolute())


def _classes(data: DataSet) -> tuple[str, ...]:
    return data.classes if isinstance(data, FolderSet) else data.split(data.splits[0]).classes


def _portable(path: Path, workspace: Workspace) -> str:
    """Relative for data inside the workspace, so that the workspace can be moved."""
    path, root = path.expanduser().resolve(), workspace.root.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _open_entry(name: str, entry: dict[str, Any], workspace: Workspace) -> DataSet:
    labels = workspace.root / entry["labels"] if entry["labels"] else None
    return open_folder(name, workspace.root / entry["path"], entry["classes"], labels, entry["first_label"])
