"""The registry of layouts. A layout is one way of storing a data set, such as class folders or an .npz file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.registry import Registry
from robench.data.dataset import DataSet


@dataclass(frozen=True)
class Location:
    """A data set's path, with the options that `robench data add` was given."""

    name: str
    path: Path
    cache: Path
    """The folder for files that a layout unpacks."""
    selection: Sequence[str] | None = None
    """The classes to use, or None for all."""
    label_file: Path | None = None
    first_label: int | None = None
    bits: int | None = None


@dataclass(frozen=True)
class Layout:
    """One way of storing a data set."""

    name: str
    open: Callable[[Location], DataSet | None]
    """Opens the data set, or returns None if it is not in this layout."""
    fallback: bool = False
    """Whether it is tried only after all the others."""


LAYOUTS: Registry[Layout] = Registry("layout", "robench.data.layouts")


def open_location(location: Location) -> DataSet:
    """Open a data set with the first layout that recognises it."""
    for layout in sorted(LAYOUTS, key=lambda layout: layout.fallback):
        if dataset := layout.open(location):
            dataset.cache = location.cache
            return dataset
    if location.path.exists():
        raise RobenchError(f"{location.path} is no folder, .npz, .parquet or .mat file. Unpack archives first.")
    raise RobenchError(f"There is no folder or file at {location.path}.")


def first_folder(root: Path, inner: Sequence[str], pattern: str) -> Path | None:
    """The first of `root` and its subfolders `inner` in which a file matches the glob `pattern`."""
    return next((folder for folder in (root, *(root / each for each in inner)) if any(folder.glob(pattern))), None)
