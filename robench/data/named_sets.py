"""Registering data sets under a name, and opening whatever a user gives as `data`."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robench.core.data_names import NamedSet, editing_named_sets, is_imagenet100, name_of_path, read_named_sets
from robench.core.errors import RobenchError, unknown
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet
from robench.data.demo import DemoSet
from robench.data.labels import read_class_list
from robench.data.layout import Location, open_location
from robench.data.manifest import read_manifest
from robench.data.memory import MemorySet

log = logging.getLogger(__name__)

ALIASES = {"imagenet100-c": "imagenet100-o", "imagenet100-o": "imagenet100-c"}
"""The FDT paper calls its corrupted set by both names, so either finds the other."""


def add(
    workspace: Workspace,
    name: str,
    path: Path,
    *,
    classes: str | None = None,
    labels: Path | None = None,
    first_label: int | None = None,
    bits: int | None = None,
    replace: bool = False,
) -> DataSet:
    """Register a folder or a file under a name, as `robench data add` does. Nothing is copied.

    Args:
        workspace: The workspace that will know the name.
        name: Letters, digits, ".", "_" and "-".
        path: The data, in any layout that docs/data.md lists.
        classes: Use only some classes: "kaggle" or "cmc" for the two lists of ImageNet-100, or a file of names.
        labels: The label file of flat validation images.
        first_label: Whether integer labels count from 0 or from 1, where the file leaves that open.
        bits: How many bits the values of 16-bit greyscale files use.
        replace: Whether the name may stand for other data already.

    Returns:
        The opened data set.

    Raises:
        RobenchError: If the data cannot be opened, or the name is taken.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from robench.core.workspace import Workspace
        >>> from robench.data.named_sets import add
        >>> np.savez("toy.npz", images=np.zeros((6, 32, 32, 3), dtype=np.uint8), labels=np.arange(6) % 2)
        >>> len(add(Workspace.at("."), "mine", Path("toy.npz")).split("val"))
        6
    """
    if name == "demo" or not re.fullmatch(r"\w[\w.-]*", name):
        raise RobenchError(f"'{name}' cannot name a data set. Use letters, digits, '.', '_' and '-', but not 'demo'.")
    selection = list(read_class_list(classes)) if classes else None
    places = workspace.places()

    def place_of(file: Path) -> str:
        return places.place_of(file.expanduser().resolve())

    entry = NamedSet(place_of(path), selection, place_of(labels) if labels else None, first_label, bits)
    data = _open_entry(entry, name, workspace)
    is_built = read_manifest(places.path_of(entry.path)) is not None
    if classes is None and is_imagenet100(name) and not is_built and len(data.classes) != 100:
        log.info("Selecting Kaggle's 100 classes. `classes=cmc` or `classes=FILE` selects others.")
        entry = dataclasses.replace(entry, classes=list(read_class_list("kaggle")))
        data = _open_entry(entry, name, workspace)
    _ = data.classes  # a set that cannot be opened is not registered
    with editing_named_sets(workspace) as registry:
        earlier = registry.sets.get(name, entry)
        earlier = dataclasses.replace(  # an older entry may spell the same files differently
            earlier,
            path=place_of(places.path_of(earlier.path)),
            labels=earlier.labels and place_of(places.path_of(earlier.labels)),
        )
        if earlier != entry and not replace:
            raise RobenchError(f"'{name}' already stands for other data. Choose another name, or pass `replace=True`.")
        registry.sets[name] = entry
    return data


def use(workspace: Workspace, name: str) -> None:
    """Choose the data set of the commands and functions that are given none, as `robench data use` does.

    Args:
        workspace: The workspace whose current data set changes.
        name: A registered name, or "demo".

    Raises:
        RobenchError: If no data set has that name.

    Example:
        >>> from robench.core.workspace import Workspace
        >>> from robench.data.named_sets import open_data, use
        >>> use(Workspace.at("."), "demo")
        >>> open_data(None, Workspace.at(".")).name
        'demo'
    """
    with editing_named_sets(workspace) as registry:
        if name != "demo" and name not in registry.sets:
            raise unknown("data set", name, ["demo", *registry.sets])
        registry.current = name


def open_data(data: Any, workspace: Workspace) -> DataSet:
    """Open whatever a user gives as `data`.

    Args:
        data: A registered name, a path, `(images, labels)`, a Dataset, a DataLoader or another iterable. None stands
            for the workspace's current data set.
        workspace: Where names are looked up, and compressed files are unpacked.

    Returns:
        The data set. Its `split("val")` has the images, with their ids and labels.

    Example:
        >>> import numpy as np
        >>> from robench.core.workspace import Workspace
        >>> from robench.data.named_sets import open_data
        >>> np.savez("toy.npz", images=np.zeros((6, 32, 32, 3), dtype=np.uint8), labels=np.arange(6) % 2)
        >>> open_data("toy.npz", Workspace.at(".")).split("val").labels.tolist()
        [0, 1, 0, 1, 0, 1]
    """
    if isinstance(data, DataSet):
        return data
    if data is not None and not isinstance(data, str | os.PathLike):
        return MemorySet(data)
    registry = read_named_sets(workspace)
    if data is None:
        data = registry.current or "demo"
        log.info(
            "Data set: %s. Change it with `data=NAME|PATH`, or `robench data use NAME`.",
            "the built-in demo" if data == "demo" else data,
        )
    dataset = _open_named(str(data), registry.sets, workspace)
    dataset.argument = str(data)
    return dataset


def _open_named(name: str, sets: Mapping[str, NamedSet], workspace: Workspace) -> DataSet:
    if name == "demo":
        return DemoSet()
    for candidate in (name, ALIASES.get(name, name)):
        if candidate in sets:
            return _open_entry(sets[candidate], candidate, workspace)
    path = Path(name).expanduser()
    if not path.exists() and len(path.parts) == 1:
        raise RobenchError(f"{unknown('data set', name, ['demo', *sets])} Register one with `robench data add`.")
    return open_location(Location(name_of_path(path), path.absolute(), workspace.cache))


def _open_entry(entry: NamedSet, name: str, workspace: Workspace) -> DataSet:
    places = workspace.places()
    location = Location(
        name=name,
        path=places.path_of(entry.path),
        cache=workspace.cache,
        selection=entry.classes,
        label_file=places.path_of(entry.labels) if entry.labels else None,
        first_label=entry.first_label,
        bits=entry.bits,
    )
    return open_location(location)
