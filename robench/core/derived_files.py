"""Writing reports, figures and cards into folders where users keep files of their own.

A hidden list in each folder has a digest of every file that robench wrote there. No other is replaced or deleted.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError
from robench.core.files import write_bytes

log = logging.getLogger(__name__)

LIST_FILE = ".written.json"
KEPT_FOLDER = "kept"


def write_derived(path: Path, content: str | bytes) -> None:
    """A file there that robench did not write, or that was edited since, first moves to `kept/`."""
    content = content.encode() if isinstance(content, str) else content
    with _written(path.parent) as written:
        if path.is_file() and _digest(path.read_bytes()) not in (written.get(path.name), _digest(content)):
            _keep(path)
        write_bytes(path, content)
        written[path.name] = _digest(content)


def remove_derived(path: Path) -> None:
    """Only if it is as robench wrote it."""
    if path.is_file():
        with _written(path.parent) as written:
            if written.pop(path.name, None) == _digest(path.read_bytes()):
                path.unlink()


def _keep(path: Path) -> None:
    names = (path.name if number == 1 else f"{path.stem}-{number}{path.suffix}" for number in count(1))
    target = next(each for name in names if not (each := path.parent / KEPT_FOLDER / name).exists())
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    log.warning("%s was not as robench wrote it, and is now %s.", path, target)


@contextmanager
def _written(folder: Path) -> Iterator[dict[str, str]]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".written.lock"):
            written: dict[str, str] = {}
            with suppress(FileNotFoundError, ValueError, TypeError):  # then every file counts as the user's
                written = dict(json.loads((folder / LIST_FILE).read_bytes()))
            yield written
            write_bytes(folder / LIST_FILE, json.dumps(written, sort_keys=True).encode(), durable=False)
    except OSError as error:
        raise RobenchError(f"Cannot write to {folder}: {error.strerror}. Fix that and repeat the command.") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
