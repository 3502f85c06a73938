"""Noticing which files a user's code reads, such as the weights or the settings that a factory loads itself."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from robench.core.user_code import is_users_file

NOT_INPUTS = re.compile(r"^/(proc|sys|dev|etc|run)/|[/\\](\.cache|__pycache__)[/\\]")
# safetensors opens its files outside Python, so they are found by their names in the source.
NAMED_IN_SOURCE = re.compile(rb"""["']([^"'\n]+\.safetensors)["']""")

_watcher: ContextVar["OpenedFiles | None"] = ContextVar("watcher", default=None)


class OpenedFiles:
    """The files that some code has opened, as Python's audit hook reports them."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the files that this thread opens within the block."""
        _listen()
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def inputs(self, sources: Iterable[Path]) -> list[Path]:
        """Return the user's files that the code in `sources` has read but not written, as it would a log or a cache."""
        sources = list(sources)
        paths = {
            Path(file) for file in self._read - self._written if is_users_file(file) and not NOT_INPUTS.search(file)
        }
        for source in sources:
            with suppress(OSError):
                names = map(os.fsdecode, NAMED_IN_SOURCE.findall(source.read_bytes()))
                paths |= {folder / name for name in names for folder in (Path.cwd(), source.parent)}
        return sorted(filter(os.path.isfile, paths - set(sources)))

    def note(self, file: str, flags: int) -> None:
        (self._written if flags & (os.O_WRONLY | os.O_RDWR) else self._read).add(file)


@cache
def _listen() -> None:
    """Install the audit hook. It is cached because Python cannot remove one again."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watcher := _watcher.get()) and not isinstance(arguments[0], int):
            watcher.note(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])  # noqa: PTH100 - keeps links

    sys.addaudithook(hook)
