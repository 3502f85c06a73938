"""Files that are made once from others, and again if they are deleted or damaged."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from robench.core.files import atomic, write_text
from robench.core.hashing import digest

log = logging.getLogger(__name__)


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not _is_whole(path):
            with atomic(path) as temporary:
                write(temporary)
            write_text(path.with_suffix(".crc32"), _checksum(path))
    return path


def stamp_of(*paths: Path) -> str:
    return digest([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])


def _is_whole(path: Path) -> bool:
    if not path.exists():
        return False
    noted = path.with_suffix(".crc32")
    if not (whole := noted.exists() and noted.read_bytes() == _checksum(path).encode()):
        log.warning("The cache %s is damaged; making it again.", path)
    return whole


def _checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return str(total)
