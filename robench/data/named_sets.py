"""Opening whatever a user gives as `data`, and registering and downloading data sets under a name."""

import dataclasses
import logging
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Mapping
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torchvision.datasets import CIFAR10, CIFAR100, MNIST
from torchvision.datasets.utils import download_and_extract_archive

from robench.core.data_names import NamedSet, editing_named_sets, is_imagenet100, name_of_path, read_named_sets
from robench.core.errors import RobenchError, first_line, unknown
from robench.core.labels import read_class_list
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet, Location
from robench.data.decoding import UnreadableImage
from robench.data.demo import DemoSet
from robench.data.from_python import PythonSet
from robench.data.layouts import open_location
from robench.data.manifest import read_manifest

log = logging.getLogger(__name__)


ALIASES = {"imagenet100-c": "imagenet100-o", "imagenet100-o": "imagenet100-c"}
"""The FDT paper calls its corrupted set by both names, so either finds the other."""


def open_data(data: Any, workspace: Workspace) -> DataSet:
    """Open a registered name, a path or a Python object. None stands for the workspace's current data set."""
    if isinstance(data, DataSet):
        return data
    if data is not None and not isinstance(data, str | os.PathLike):
        return PythonSet(data)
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
    """Register a folder or a file under a name, as `robench data add` does with the flags of these names."""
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
    """Choose the data set of the commands and functions that are given none, as `robench data use` does."""
    with editing_named_sets(workspace) as registry:
        if name != "demo" and name not in registry.sets:
            raise unknown("data set", name, ["demo", *registry.sets])
        registry.current = name


SOURCES = {
    "imagenette": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "e793b78cc4c9e9a4ccc0c1155377a412",
        "imagenette2-160",
    )
}
"""The address, MD5 and inner folder of each archive that torchvision does not fetch. Imagenette is fast.ai's."""


def _from_archive(name: str, staging: Path) -> Path:
    url, md5, inner = SOURCES[name]
    download_and_extract_archive(url, str(staging), md5=md5)
    return staging / inner


def _from_torchvision(kind: type, inner: str, staging: Path) -> Path:
    kind(str(staging), train=False, download=True)  # which fetches and verifies both splits
    return staging / inner


DOWNLOADS: dict[str, Callable[[Path], Path]] = {
    "imagenette": partial(_from_archive, "imagenette"),
    "mnist": partial(_from_torchvision, MNIST, "MNIST/raw"),
    "cifar10": partial(_from_torchvision, CIFAR10, CIFAR10.base_folder),
    "cifar100": partial(_from_torchvision, CIFAR100, CIFAR100.base_folder),
}
"""For each data set, a function that fetches it into a staging folder and returns the folder of the data."""


def download(name: str, datasets: Path) -> Path:
    """Download and verify a data set, unless it is there already. Its folder exists only once it is complete."""
    if (known := name.lower().replace("-", "")) not in DOWNLOADS:
        raise unknown("downloadable data set", name, DOWNLOADS)
    target, staging = datasets / name, datasets / f".{name}.download"
    if target.is_dir():
        return target
    try:
        fetched = DOWNLOADS[known](staging)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise RobenchError(
            f"Cannot fetch {name}: {first_line(error)}\n"
            f"Try again, or unpack it by hand and run `robench data add {name} PATH`."
        ) from error
    fetched.rename(target)  # only a complete set ever has this name
    shutil.rmtree(staging)
    return target


@dataclasses.dataclass(frozen=True)
class Findings:
    """What `check` found."""

    counts: pd.DataFrame
    """Images per class (rows) and split (columns)."""
    unreadable: list[UnreadableImage]
    in_both_splits: list[tuple[str, str]]
    """Training and validation files with the same bytes."""


def check(dataset: DataSet) -> Findings:
    """Read every image of a data set, as `robench data check` does."""
    counts = {}
    unreadable: list[UnreadableImage] = []
    by_checksum: dict[str, dict[str, list[str]]] = {"train": {}, "val": {}}
    for split in dataset.splits:
        images = dataset.as_listed(split)
        counts[split] = pd.Series(np.bincount(images.labels, minlength=len(images.classes)), index=images.classes)
        bad = images.unreadable()
        unreadable += bad.values()
        if split in by_checksum and {"train", "val"} <= set(dataset.splits):
            readable = images.take([index for index in range(len(images)) if index not in bad])
            for source, checksum in zip(readable.sources, readable.checksums(), strict=True):
                by_checksum[split].setdefault(checksum, []).append(str(source))
    shared = [
        (training, validation)
        for checksum, sources in by_checksum["val"].items()
        for validation in sources
        for training in by_checksum["train"].get(checksum, [])
    ]
    return Findings(pd.DataFrame(counts).fillna(0).astype(int), unreadable, shared)
