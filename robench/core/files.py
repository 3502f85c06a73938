"""Atomic writes, folder locks, and JSON files with a format version."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from robench.core.errors import RobenchError
from robench.core.hashing import digest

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
