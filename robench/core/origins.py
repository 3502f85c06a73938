"""Where a plug-in's code came from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from robench.core.user_imports import Imports, source_files


@dataclass(frozen=True)
class Origin:
    context: Callable[[], AbstractContextManager[None]]
    """In which it must run, to find the modules beside it."""
    files: Callable[[], list[Path]]
    """Lists its source files."""


def origin_of(code: object) -> Origin:
    """For a function or class that is being registered now."""
    if imports := Imports.running():  # by a --plugin file
        return Origin(imports.active, lambda: imports.files)
    files = sorted(source_files([code]))
    return Origin(nullcontext, lambda: files)
