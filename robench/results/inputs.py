"""The files that a result came from, and whether they still hold what they held. This needs no torch.

A result stores a digest of each. Size and times are only the fast path to those digests, and stay in the workspace's
private folder. A file that is absent, as on a co-author's machine, is no change.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, Self

from robench.core.data_names import IMAGE_SUFFIXES, LABEL_SUFFIXES, read_named_sets
from robench.core.errors import RobenchError
from robench.core.files import read_json, read_text, write_json, write_text
from robench.core.hashing import digest
from robench.core.labels import what_is_scored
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
    labels_alone: bool = False
    """Whether the digest leaves out a label file's other columns, and so in a listing the size of that file."""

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


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 - a Path per image is slow at ImageNet's size
        return hashlib.file_digest(file, "sha256").hexdigest()


class Inputs:
    """Reads each file at most once. As a context manager, it keeps the digests for later commands."""

    def __init__(self, workspace: Workspace, *, remember: bool = True) -> None:
        self._workspace, self.places = workspace, workspace.places(remember=remember)
        self._file = self.places.private_folder / "digests.json"
        self._today: dict[Input, str | None] = {}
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
        return self._as_today(Input(role, self.places.place_of(path), "") for path in dict.fromkeys(paths))

    def of_labels(self, paths: Sequence[Path]) -> list[Input]:
        """The folders of a split, and its label file if it has one."""
        has_file = any(path.is_file() for path in paths)
        return self._as_today(Input("labels", self.places.place_of(path), "", None, has_file) for path in paths)

    def of_images(self, folder: Path, files: Sequence[str]) -> list[Input]:
        """The content of those of `files` that lie in `folder`. Reading all of a large set would take too long."""
        prefix = f"{folder}{os.sep}"
        if not (inside := [file.removeprefix(prefix) for file in files if file.startswith(prefix)]):
            return []
        if not (listed := self._members_file(name := digest(inside))).exists():
            make_private(self.places.private_folder)
            write_text(listed, json.dumps(inside))
        return self._as_today([Input("images", self.places.place_of(folder), "", name)])

    def of_registration(self, name: str) -> list[Input]:
        return self._as_today([Input("registration", name, "")])

    def changed(self, inputs: Iterable[Input]) -> Input | None:
        """The first that is there and differs."""
        return next((each for each in inputs if self._digest(each) not in (None, each.digest)), None)

    def members(self, images: Input) -> list[str]:
        """The scored files within their folder, in order. It raises on another machine, which lacks the list."""
        files: list[str] = json.loads(read_text(self._members_file(str(images.members)), 1024))
        return files

    def _as_today(self, wanted: Iterable[Input]) -> list[Input]:
        return [replace(each, digest=found) for each in wanted if (found := self._digest(each))]

    def _digest(self, wanted: Input) -> str | None:
        if (key := replace(wanted, digest="")) not in self._today:
            try:
                self._today[key] = self._read_digest(wanted)
            except (OSError, RobenchError, ValueError):
                self._today[key] = None
        return self._today[key]

    def _read_digest(self, wanted: Input) -> str | None:
        place = wanted.place
        if wanted.role == "registration":
            entry = read_named_sets(self._workspace).sets.get(place)
            return digest(asdict(entry)) if entry else None
        path = self.places.path_of(place)
        if wanted.members:
            files = [f"{path}{os.sep}{name}" for name in self.members(wanted)]
            return self._content(f"{place}#{wanted.members}", files)
        if path.is_dir():
            listing = [(name, 0 if wanted.labels_alone and _may_label(name) else size) for name, size in _listing(path)]
            return digest(listing, *_rival_classes(path))
        if wanted.labels_alone:
            return self._content(f"{place}#labels", [str(path)], lambda file: what_is_scored(path) or file_digest(file))
        return self._content(place, [str(path)])

    def _content(self, name: str, files: Sequence[str], read: Callable[[str], object] = file_digest) -> str:
        # A copy can be given the old modification time, but not the old time of change.
        statuses = list(map(os.stat, files))
        stamp = digest([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses])
        if (known := self._known.get(name)) and known[0] == stamp:
            return known[1]
        is_settled = all(abs(time.time() - each.st_ctime) > CLOCK_TICK for each in statuses)
        content = digest(list(map(read, files)))
        if is_settled:
            self._learnt[name] = stamp, content
        return content

    def _members_file(self, name: str) -> Path:
        return self.places.private_folder / "samples" / f"{name}.json"


def _may_label(name: str) -> bool:
    return name.lower().endswith(LABEL_SUFFIXES)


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
