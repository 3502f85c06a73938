"""Writing reports, figures and cards into folders where users keep files of their own.

A hidden index in each folder holds the digest of every file that robench wrote there. A file that is not in the index,
or that no longer matches it, is the user's, and is never replaced or deleted.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError
from robench.core.files import write_bytes

log = logging.getLogger(__name__)

INDEX_FILE = ".written.json"
KEPT_FOLDER = "kept"
"""The subfolder to which a user's file moves when robench needs its name."""


def write_derived(path: Path, content: str | bytes) -> None:
    """Write a generated file. A file at `path` that robench did not write, or that was edited, moves to `kept/`."""
    if isinstance(content, str):
        content = content.encode()
    new_digest = _digest(content)
    with _editing_index(path.parent) as index:
        if path.is_file() and _digest(path.read_bytes()) not in (index.get(path.name), new_digest):
            _move_aside(path)
        write_bytes(path, content)
        index[path.name] = new_digest


def remove_derived(path: Path) -> None:
    """Delete a generated file, unless robench did not write it or it was edited since."""
    if path.is_file():
        with _editing_index(path.parent) as index:
            if index.pop(path.name, None) == _digest(path.read_bytes()):
                path.unlink()


def _move_aside(path: Path) -> None:
    """Move a user's file to `kept/`, numbering it if that name is taken."""
    target = path.parent / KEPT_FOLDER / path.name
    number = 1
    while target.exists():
        number += 1
        target = target.with_name(f"{path.stem}-{number}{path.suffix}")
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    log.warning("%s was not as robench wrote it, and is now %s.", path, target)


@contextmanager
def _editing_index(folder: Path) -> Iterator[dict[str, str]]:
    """Yield the folder's index of file name to digest under a lock, and save it afterwards."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".written.lock"):
            index: dict[str, str] = {}
            with suppress(FileNotFoundError, ValueError, TypeError):  # with no index, every file is the user's
                index = dict(json.loads((folder / INDEX_FILE).read_bytes()))
            yield index
            write_bytes(folder / INDEX_FILE, json.dumps(index, sort_keys=True).encode(), durable=False)
    except OSError as error:
        raise RobenchError(f"Cannot write to {folder}: {error.strerror}. Fix that and repeat the command.") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
