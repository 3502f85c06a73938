"""Writing files safely: atomic writes, locks, format versions, caches, and reports among a user's own files."""

import hashlib
import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from robench.core.errors import RobenchError
from robench.core.hashing import digest

log = logging.getLogger(__name__)


PARTIAL_SUFFIX = ".partial"
"""Marks a temporary file that `atomic` has not yet moved into place."""
MAX_JSON_MEGABYTES = 256
"""Far above any file that robench writes, so that a wrong file is refused before it fills the memory."""
MAX_SLUG_LENGTH = 80
"""Keeps stored file names well under the 255 bytes that file systems allow."""
T = TypeVar("T")


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds.

    With `durable`, the content is flushed to disk first, so that it also survives a power cut.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if durable:
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
        temporary.replace(path)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise RobenchError(
            f"Cannot write {path}: {reason}. Fix that and repeat the command; what was stored before is intact."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


@contextmanager
def exclusively(folder: Path, busy_message: str) -> Iterator[None]:
    """Lock `folder` for this process, and delete the temporary files that a killed process left in it.

    Raises RobenchError with `busy_message` at once if another process holds the lock.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".writing.lock").acquire(timeout=0)
    except Timeout as error:
        raise RobenchError(busy_message) from error
    with lock:
        for leftover in folder.rglob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write a file atomically, creating its folder if needed."""
    with atomic(path, durable=durable) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, creating its folder if needed."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any, version: int) -> None:
    """Write the dataclass `content` as JSON, with `version` under the key "format"."""
    write_text(path, json.dumps({"format": version, **asdict(content)}, indent=1) + "\n")


def read_text(path: Path, max_megabytes: int) -> str:
    """Read a user's UTF-8 file, with or without a BOM. Any failure is a RobenchError that names the file."""
    try:
        if path.stat().st_size > max_megabytes * 2**20:
            raise RobenchError(f"{path} is larger than the limit of {max_megabytes} MB for this kind of file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RobenchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise RobenchError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, kind: type[T], newest_format: int) -> T:
    """Read a file from `write_json` into the dataclass `kind`. A format above `newest_format` is refused."""
    try:
        content = json.loads(read_text(path, MAX_JSON_MEGABYTES))
    except (ValueError, RecursionError) as error:
        raise RobenchError(f"{path} is damaged ({error}). Restore or delete it.") from error
    check_format(content, newest_format, path)
    return parse_stored(content, kind, path)


def parse_stored(content: object, kind: type[T], path: Path) -> T:
    """Validate decoded JSON as the dataclass `kind`. `path` is only for the error message."""
    try:
        return _adapter(kind).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise RobenchError(f"{path} is damaged ({where}: {problem['msg']}). Restore or delete it.") from error


_adapter = cache(TypeAdapter)


def check_format(content: object, newest: int, path: Path) -> None:
    """Refuse decoded JSON whose "format" is missing, or newer than this version of robench reads."""
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise RobenchError(f"{path} has no format version, so it is damaged or not robench's. Restore or delete it.")
    if version > newest:
        raise RobenchError(f"{path} has format {version}, and this robench reads up to {newest}. Upgrade robench.")


def slug(name: str) -> str:
    """A safe file name for any name. If characters had to change, a short hash keeps different names apart."""
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", name).strip("._-")[-MAX_SLUG_LENGTH:]
    if safe == name:
        return safe
    return f"{safe or 'x'}-{digest(name)[:6]}"


CHECKSUM_BLOCK_BYTES = 2**20
"""Files are read in blocks of this size, since a cache can be larger than memory."""


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """Return `path`, after calling `write` to build it if it is missing or fails its checksum.

    A lock makes concurrent processes wait for the one that builds it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not _is_intact(path):
            with atomic(path) as temporary:
                write(temporary)
            write_text(path.with_suffix(".crc32"), _checksum(path))
    return path


def stamp_of(*paths: Path) -> str:
    """A cache key for these files: the digest of their paths, sizes and modification times."""
    return digest([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])


def _is_intact(path: Path) -> bool:
    """Whether the cache file exists and matches the checksum stored beside it."""
    if not path.exists():
        return False
    checksum_file = path.with_suffix(".crc32")
    if checksum_file.exists() and checksum_file.read_bytes() == _checksum(path).encode():
        return True
    log.warning("The cache %s is damaged; making it again.", path)
    return False


def _checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return str(total)


# Writing reports, figures and cards into folders where users keep files of their own. A hidden index in each folder
# holds the digest of every file that robench wrote there. A file that is not in the index, or that no longer matches
# it, is the user's, and is never replaced or deleted.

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
