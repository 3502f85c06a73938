"""What made a stored file."""

import platform
import shlex
import sys
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

from robench.core.places import Places

PACKAGES = (
    "robench",
    "torch",
    "torchvision",
    "timm",
    "torchattacks",
    "pyautoattack",
    "imagecorruptions-imaug",
    "pillow",
)


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {package: version(package) for package in PACKAGES}


@dataclass(frozen=True)
class Provenance:
    created: str
    command: str
    device: str
    versions: dict[str, str]
    batch_size: int | None = None
    data: str | None = None
    """What opens the data set again."""

    def shareable(self, places: Places) -> Self:
        """Without private paths."""
        data = self.data and places.shareable(self.data)
        return replace(self, command=places.shareable_command(self.command), data=data)


stated_command: ContextVar[str | None] = ContextVar("stated_command", default=None)
"""A study's worker states the command that its job stands for."""


def provenance(device: str, batch_size: int | None = None, data: str | None = None) -> Provenance:
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    command = stated_command.get() or shlex.join([name, *sys.argv[1:]])
    return Provenance(now(), command, device, _versions(), batch_size, data)


def now() -> str:
    return datetime.now(UTC).isoformat()
