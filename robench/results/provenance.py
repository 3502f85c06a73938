"""What made a stored file."""

import platform
import shlex
import sys
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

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


def provenance(device: str) -> dict[str, Any]:
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    return {
        "created": datetime.now(UTC).isoformat(),
        "command": shlex.join([name, *sys.argv[1:]]),
        "device": device,
        "versions": _versions(),
    }
