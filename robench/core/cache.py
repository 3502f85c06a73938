"""Cache files that are built on first use, and rebuilt if they are deleted or damaged."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from robench.core.files import atomic, write_text
from robench.core.hashing import digest

log = logging.getLogger(__name__)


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
