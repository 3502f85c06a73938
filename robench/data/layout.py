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
    selection: Sequence[str] | None = None
    """The classes to use."""
    label_file: Path | None = None
    first_label: int | None = None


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
            return dataset
    raise RobenchError(f"There is no folder at {location.path}. Unpack archives first.")
