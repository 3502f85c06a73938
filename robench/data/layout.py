"""What a data layout is, and the registry of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.registry import Registry
from robench.data.dataset import DataSet


@dataclass(frozen=True)
class Location:
    """Where data lies, and what its user said about it."""

    name: str
    path: Path
    cache: Path
    """Where a layout may keep what it has unpacked."""
    selection: Sequence[str] | None = None
    """The classes to use."""
    label_file: Path | None = None
    first_label: int | None = None
    bits: int | None = None


@dataclass(frozen=True)
class Layout:
    name: str
    open: Callable[[Location], DataSet | None]
    """None if the data is kept in another way."""
    fallback: bool = False
    """Whether it is asked only after all others."""


LAYOUTS: Registry[Layout] = Registry("layout", "robench.data.layouts")


def open_location(location: Location) -> DataSet:
    for layout in sorted(LAYOUTS, key=lambda layout: layout.fallback):
        if dataset := layout.open(location):
            dataset.cache = location.cache
            return dataset
    if location.path.exists():
        raise RobenchError(f"{location.path} is no folder, .npz, .parquet or .mat file. Unpack archives first.")
    raise RobenchError(f"There is no folder or file at {location.path}.")


def first_folder(root: Path, inner: Sequence[str], pattern: str) -> Path | None:
    """`root`, or the first of the folders that it usually unpacks into, in which a file matches `pattern`."""
    return next((folder for folder in (root, *(root / each for each in inner)) if any(folder.glob(pattern))), None)
