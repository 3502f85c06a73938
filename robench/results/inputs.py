"""The files that a result came from, and whether they still hold what they held. This needs no torch.

A result stores a digest of each. Size and times are only the fast path to those digests, and stay in the workspace's
private folder. A file that is absent, as on a co-author's machine, is no change.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from robench.core.data_names import IMAGE_SUFFIXES, LABEL_SUFFIXES, read_named_sets
from robench.core.errors import RobenchError
from robench.core.files import read_json, read_text, write_json, write_text
from robench.core.hashing import digest
from robench.core.places import make_private
from robench.core.workspace import Workspace

FORMAT = 1
CLOCK_TICK = 2
"""Seconds, on the coarsest file systems. A file that is younger could change again without new times."""
DATA_CHANGED = "the images or labels have changed since"
Role = Literal["weights", "code", "read by code", "class list", "labels", "images", "registration"]


@dataclass(frozen=True)
class Input:
    role: Role
    place: str
    """As `Places` names it. For a registration, the data set's name."""
    digest: str
    """Of a file's bytes, of a folder's listing, or of the bytes of the folder's `members`."""
    members: str | None = None
    """Names a list, in the private folder, of those of a folder's images that were scored."""

    @property
    def change(self) -> str:
        """The reason that its results are left out, once it has changed."""
        if self.role in ("labels", "images", "registration"):
            return DATA_CHANGED
        return f"{self.place} has changed since"


@dataclass(frozen=True)
class _Known:
    by_place: dict[str, tuple[str, str]]
    """The stamp and the digest that each had when it was last read."""


class Inputs:
    """Reads each file at most once. As a context manager, it keeps the digests for later commands."""

    def __init__(self, workspace: Workspace, *, remember: bool = True) -> None:
        self._workspace, self.places = workspace, workspace.places(remember=remember)
        self._file = self.places.private_folder / "digests.json"
        self._today: dict[tuple[bool, str, str | None], str | None] = {}
        self._known: dict[str, tuple[str, str]] = {}
        self._learnt: dict[str, tuple[str, str]] = {}
        with suppress(RobenchError):  # it only saves time
            self._known = read_json(self._file, _Known, FORMAT).by_place

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()

    def save(self) -> None:
        if self._learnt:
            with suppress(RobenchError):  # a workspace that can only be read
                make_private(self.places.private_folder)
                write_json(self._file, _Known(self._known | self._learnt), FORMAT)

    def of_files(self, role: Role, paths: Iterable[Path]) -> list[Input]:
        """Files, or the listings of folders."""
        found = (self._input(role, self.places.place_of(path)) for path in dict.fromkeys(paths))
        return list(filter(None, found))

    def of_images(self, folder: Path, files: Sequence[str]) -> list[Input]:
        """The content of those of `files` that lie in `folder`. Reading all of a large set would take too long."""
        prefix = f"{folder}{os.sep}"
        if not (inside := [file.removeprefix(prefix) for file in files if file.startswith(prefix)]):
            return []
        if not (listed := self._members_file(name := digest(inside))).exists():
            make_private(self.places.private_folder)
            write_text(listed, json.dumps(inside))
        return list(filter(None, [self._input("images", self.places.place_of(folder), name)]))

    def of_registration(self, name: str) -> list[Input]:
        return list(filter(None, [self._input("registration", name)]))

    def changed(self, inputs: Iterable[Input]) -> Input | None:
        """The first that is there and differs."""
        return next(
            (each for each in inputs if self._digest(each.role, each.place, each.members) not in (None, each.digest)),
            None,
        )

    def _input(self, role: Role, place: str, members: str | None = None) -> Input | None:
        found = self._digest(role, place, members)
        return None if found is None else Input(role, place, found, members)

    def _digest(self, role: Role, place: str, members: str | None) -> str | None:
        if (key := (role == "registration", place, members)) not in self._today:
            try:
                self._today[key] = self._read_digest(role, place, members)
            except (OSError, RobenchError, ValueError):
                self._today[key] = None
        return self._today[key]

    def _read_digest(self, role: Role, place: str, members: str | None) -> str | None:
        if role == "registration":
            entry = read_named_sets(self._workspace).sets.get(place)
            return digest(asdict(entry)) if entry else None
        path = self.places.path_of(place)
        if members:
            files = [f"{path}{os.sep}{name}" for name in json.loads(read_text(self._members_file(members), 1024))]
            return self._content(f"{place}#{members}", files)
        if path.is_dir():
            return digest(list(_listing(path)), *_rival_classes(path))
        return self._content(place, [str(path)])

    def _content(self, name: str, files: Sequence[str]) -> str:
        # A copy can be given the old modification time, but not the old time of change.
        statuses = list(map(os.stat, files))
        stamp = digest([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses])
        if (known := self._known.get(name)) and known[0] == stamp:
            return known[1]
        is_settled = all(abs(time.time() - each.st_ctime) > CLOCK_TICK for each in statuses)
        content = digest(list(map(file_digest, files)))
        if is_settled:
            self._learnt[name] = stamp, content
        return content

    def _members_file(self, name: str) -> Path:
        return self.places.private_folder / "samples" / f"{name}.json"


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 - a Path per image is slow at ImageNet's size
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rival_classes(folder: Path) -> list[str]:
    """The folders beside one called "valid", if none is a split. They decide whether it is a split or a class."""
    if folder.name.lower() != "valid":
        return []
    others = sorted(each.name for each in folder.parent.glob("[!._]*/") if each.is_dir() and each != folder)
    return [] if any(name.lower().startswith(("train", "test")) for name in others) else others


def _listing(folder: Path) -> Iterator[tuple[str, int]]:
    """The name and size of each image and each possible label file."""
    for inner, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__", "@")))
        below = os.path.relpath(inner, folder).replace(os.sep, "/")
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(IMAGE_SUFFIXES + LABEL_SUFFIXES):
                with suppress(OSError):  # a link to nothing
                    yield f"{below}/{name}", os.stat(f"{inner}/{name}").st_size  # noqa: PTH116
