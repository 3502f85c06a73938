"""The data set names under which runs and results are stored."""

import re
from pathlib import Path

from robench.core.places import absolute

DOWNLOADABLE = ("imagenette", "mnist", "cifar10", "cifar100")
"""The data sets that `robench data get` can fetch."""
GENERIC_NAMES = ("val", "test", "train", "images", "demo")
"""Folder and file names that do not identify a data set on their own."""


def name_of_path(path: Path) -> str:
    """Name a data set that was given as a path. A generic name gets its parent folder's too, as in `cats-val`."""
    path = absolute(path)
    name = path.stem if path.suffix.lower() in (".npz", ".parquet", ".mat") else path.name
    if name.lower() not in GENERIC_NAMES:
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
