"""What `data build` can make."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BuildTarget:
    kind: Literal["corrupted", "tinted"]
    source: str | None = None
    """The data set that it is made from, unless the user names another."""


BUILD_TARGETS = {
    "corrupted": BuildTarget("corrupted"),
    "tinted": BuildTarget("tinted"),
    "imagenet100-o": BuildTarget("corrupted", "imagenet100"),
    "imagenet100-c": BuildTarget("corrupted", "imagenet100"),
    "tinted-imagenet100": BuildTarget("tinted", "imagenet100"),
}
