"""The names that data sets are filed under."""

import re
from pathlib import Path

from robench.core.places import absolute

DOWNLOADABLE = ("imagenette", "mnist", "cifar10", "cifar100")


def name_of_path(path: Path) -> str:
    """The name of a data set that was given by its path."""
    path = absolute(path)
    name = path.stem if path.suffix.lower() in (".npz", ".parquet", ".mat") else path.name
    if name.lower() not in ("val", "test", "train", "images", "demo"):
        return name
    return f"{'home' if path.parent == Path.home() else path.parent.name}-{name}"  # that names its user


def source_of_corrupted(name: str) -> str:
    """Results on imagenet100-c, or imagenet100-o, belong with those on imagenet100."""
    return re.sub(r"[-_][co]$", "", name, flags=re.IGNORECASE)


def is_imagenet100(name: str) -> bool:
    return bool(re.match(r"imagenet-?100(?!\d)", name, re.IGNORECASE))
