"""Naming files without saying where they are.

Results, weights and reports get shared, also for blind review. They name a file in the workspace by its path from
there, and any other by an alias such as `external/best.pt`. One private file of the workspace has the real paths.
"""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError
from robench.core.files import read_json, write_json, write_text

FORMAT = 1
PRIVATE_FOLDER = ".robench"
# What may stand before a path in one word: a flag, or a source of models.
PREFIX = re.compile(r"--[\w-]+=|hf/(?=[/~.])|(timm|torchvision|hf)/[^@]+@")
FACTORY = re.compile(r"(.+?\.py)(:\w+)(?:(@)(.+))?", re.DOTALL)


@dataclass(frozen=True)
class _Aliases:
    paths: dict[str, str]


class Places:
    def __init__(self, root: Path, *, remember: bool = True) -> None:
        """Without `remember`, new aliases last only as long as this object, and nothing is written."""
        self.root, self._remember = absolute(root), remember
        self.private_folder = self.root / PRIVATE_FOLDER
        self._paths = self._read()

    def place_of(self, path: Path | str) -> str:
        """The file's path from the workspace, or its alias."""
        path = absolute(path)
        for root in (self.root, self.root.resolve()):
            if path.is_relative_to(root) and (inside := path.relative_to(root).as_posix()) not in self._paths:
                return inside
        return self._alias_of(path) or self._new_alias(path)

    def path_of(self, place: str) -> Path:
        """Where that is on this machine. An alias from another machine leads to no file."""
        return Path(self._paths.get(place, self.root / place))

    def shareable(self, word: str) -> str:
        """A model, a data set or an argument as it was typed, with a place for each path that tells too much."""
        return map_paths(word, lambda path: self.place_of(path) if _is_private(path) else path)

    def shareable_command(self, command: str) -> str:
        return shlex.join(map(self.shareable, shlex.split(command)))

    def shareable_text(self, text: str) -> str:
        """A message, without the folder of the workspace or the home folder."""
        for folder, short in ((self.root, ""), (self.root.resolve(), ""), (Path.home(), "~/")):
            text = text.replace(f"{folder}{os.sep}", short) if folder.name else text
        return text

    def runnable(self, word: str) -> str:
        """The reverse of `shareable`: a word that finds its files from the current folder."""

        def located(path: str) -> str:
            is_elsewhere = path in self._paths or (not os.path.exists(path) and os.path.exists(self.root / path))  # noqa: PTH110 - any text
            return str(self.path_of(path)) if is_elsewhere else path

        return map_paths(word, located)

    def _alias_of(self, path: Path) -> str | None:
        return next((alias for alias, known in self._paths.items() if known == str(path)), None)

    def _new_alias(self, path: Path) -> str:
        if self._remember:
            with suppress(OSError, RobenchError):  # a workspace that can only be read still gives its reports
                with FileLock(make_private(self.private_folder) / "paths.lock"):
                    self._paths |= self._read()
                    alias = self._alias_of(path) or self._assign(path)
                    write_json(self.private_folder / "paths.json", _Aliases(self._paths), FORMAT)
                return alias
        return self._alias_of(path) or self._assign(path)

    def _assign(self, path: Path) -> str:
        name = "home" if path == Path.home() else path.name
        candidates = (f"external{f'-{number}' if number > 1 else ''}/{name}" for number in count(1))
        alias = next(each for each in candidates if each not in self._paths and not os.path.lexists(self.root / each))
        self._paths[alias] = str(path)
        return alias

    def _read(self) -> dict[str, str]:
        file = self.private_folder / "paths.json"
        return read_json(file, _Aliases, FORMAT).paths if file.exists() else {}


def make_private(folder: Path) -> Path:
    """The folder exists from now on, and git ignores it."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n")
    return folder


def map_paths(word: str, function: Callable[[str], str]) -> str:
    """`word` with `function` applied to each part that may be a path, such as the two in net.py:build@best.pt#ema."""
    if prefix := PREFIX.match(word):
        return prefix[0] + map_paths(word[prefix.end() :], function)
    if factory := FACTORY.fullmatch(word):
        file, name, at, checkpoint = factory.groups()
        return function(file) + name + (at + map_paths(checkpoint, function) if at else "")
    path, key = re.fullmatch(r"(.*?)(#[^/\\]*)?", word, re.DOTALL).groups("")  # type: ignore[union-attr]
    return function(word) if not path or os.path.exists(word) else function(path) + key  # noqa: PTH110 - any text


def absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 - resolve() would follow links


def _is_private(path: str) -> bool:
    """A path downwards from the current folder tells nothing about the machine or its user."""
    return path.startswith("~") or Path(path).is_absolute() or ".." in Path(path).parts
