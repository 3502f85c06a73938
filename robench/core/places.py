"""Keeping absolute paths out of what gets shared.

Results, weights and reports are passed on, also for blind review, so they store a *place* and not a path. The place of
a file in the workspace is its relative path. The place of any other file is an alias such as `external/best.pt`, and
one private file in the workspace maps aliases to real paths.
"""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError
from robench.core.files import read_json, write_json, write_text

FORMAT = 1
PRIVATE_FOLDER = ".robench"
PREFIX = re.compile(r"--[\w-]+=|(hf|open_clip)/(?=[/~.])|(timm|torchvision|hf|open_clip)/[^@]+@")
"""What may precede a path within one command-line argument: a flag, or a model source such as `timm/NAME@`."""
FACTORY = re.compile(r"(.+?\.py)(:\w+)(?:(@)(.+))?", re.DOTALL)
"""Matches `file.py:function`, optionally followed by `@checkpoint`."""


@dataclass(frozen=True)
class _Aliases:
    """The content of the private file: each alias with its absolute path."""

    paths: dict[str, str]


class Places:
    """Converts between paths on this machine and the places that are stored, for the workspace at `root`."""

    def __init__(self, root: Path, *, remember: bool = True) -> None:
        """Without `remember`, new aliases last only as long as this object, and nothing is written."""
        self.root = absolute(root)
        self._remember = remember
        self.private_folder = self.root / PRIVATE_FOLDER
        self._paths = self._read_aliases()

    def place_of(self, path: Path | str) -> str:
        """The path relative to the workspace or, for a file outside it, an alias."""
        path = absolute(path)
        for root in (self.root, self.root.resolve()):
            if path.is_relative_to(root):
                relative = path.relative_to(root).as_posix()
                if relative not in self._paths:  # or it would be read back as that alias
                    return relative
        return self._alias_of(path) or self._new_alias(path)

    def path_of(self, place: str) -> Path:
        """The path of a place on this machine. An alias made on another machine gives a path that does not exist."""
        return Path(self._paths.get(place, self.root / place))

    def shareable(self, word: str) -> str:
        """Replace each private path in one argument (a model, a data set or a flag) by its place."""
        return map_paths(word, lambda path: self.place_of(path) if _is_private(path) else path)

    def shareable_command(self, command: str) -> str:
        """Replace each private path in a command line by its place."""
        return shlex.join(map(self.shareable, shlex.split(command)))

    def shareable_text(self, text: str) -> str:
        """Remove the workspace's and the home folder's paths from a message."""
        for folder, replacement in ((self.root, ""), (self.root.resolve(), ""), (Path.home(), "~/")):
            if folder.name:  # not the root of the file system
                text = text.replace(f"{folder}{os.sep}", replacement)
        return text

    def runnable(self, word: str) -> str:
        """Reverse `shareable`: replace each place in an argument by a path that works from the current folder."""

        def locate(path: str) -> str:
            # os.path.exists accepts any text, where Path.exists raises on a name that is too long.
            only_in_workspace = not os.path.exists(path) and os.path.exists(self.root / path)  # noqa: PTH110
            if path in self._paths or only_in_workspace:
                return str(self.path_of(path))
            return path

        return map_paths(word, locate)

    def _alias_of(self, path: Path) -> str | None:
        return next((alias for alias, known in self._paths.items() if known == str(path)), None)

    def _new_alias(self, path: Path) -> str:
        """Give `path` an alias, and save it if this object remembers. Another process may have added it meanwhile."""
        if self._remember:
            with suppress(OSError, RobenchError):  # a read-only workspace must still produce reports
                with FileLock(make_private(self.private_folder) / "paths.lock"):
                    self._paths |= self._read_aliases()
                    alias = self._alias_of(path) or self._assign_alias(path)
                    write_json(self.private_folder / "paths.json", _Aliases(self._paths), FORMAT)
                return alias
        return self._alias_of(path) or self._assign_alias(path)

    def _assign_alias(self, path: Path) -> str:
        """Take the first free alias of `external/NAME`, `external-2/NAME` and so on."""
        name = "home" if path == Path.home() else path.name
        alias = f"external/{name}"
        number = 1
        while alias in self._paths or os.path.lexists(self.root / alias):
            number += 1
            alias = f"external-{number}/{name}"
        self._paths[alias] = str(path)
        return alias

    def _read_aliases(self) -> dict[str, str]:
        file = self.private_folder / "paths.json"
        return read_json(file, _Aliases, FORMAT).paths if file.exists() else {}


def make_private(folder: Path) -> Path:
    """Create `folder` with a .gitignore that hides all of it from git, and return it."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n")
    return folder


def map_paths(word: str, function: Callable[[str], str]) -> str:
    """Apply `function` to each part of an argument that may be a path, such as the two in net.py:build@best.pt#ema."""
    if prefix := PREFIX.match(word):
        return prefix[0] + map_paths(word[prefix.end() :], function)
    if factory := FACTORY.fullmatch(word):
        file, name, at, checkpoint = factory.groups()
        mapped = function(file) + name
        return mapped + at + map_paths(checkpoint, function) if at else mapped
    # A trailing #KEY selects weights within a checkpoint, unless a file has that very name.
    path, key = re.fullmatch(r"(.*?)(#[^/\\]*)?", word, re.DOTALL).groups("")  # type: ignore[union-attr]
    if not path or os.path.exists(word):  # noqa: PTH110 - it accepts any text
        return function(word)
    return function(path) + key


def absolute(path: Path | str) -> Path:
    """The absolute path, with `~` expanded and symbolic links left as they are."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 - resolve() would follow links


def _is_private(path: str) -> bool:
    """Whether a path may reveal the machine's layout or its user. One below the current folder does not."""
    return path.startswith("~") or Path(path).is_absolute() or ".." in Path(path).parts
