"""The targets of `robench data build`. They live in `core` so that `--help` can list them without torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BuildTarget:
    """A kind of derived data set that can be written to disk."""

    kind: Literal["corrupted", "tinted"]
    source: str | None = None
    """The default data set to build it from. None means the workspace's current one."""


BUILD_TARGETS = {
    "corrupted": BuildTarget("corrupted"),
    "tinted": BuildTarget("tinted"),
    "imagenet100-o": BuildTarget("corrupted", "imagenet100"),
    "imagenet100-c": BuildTarget("corrupted", "imagenet100"),
    "tinted-imagenet100": BuildTarget("tinted", "imagenet100"),
}
