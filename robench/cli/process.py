"""Process-wide settings, which a command may make and a library should not."""

import ctypes
import logging
import platform
import sys

from tqdm import tqdm

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = ("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage()
        if sys.stderr.isatty():
            tqdm.write(line, file=sys.stderr)
        else:
            print(line, file=sys.stderr, flush=True)


def log_to_stderr(level: int) -> None:
    logger = logging.getLogger("robench")
    logger.handlers = [_AboveProgressBars()]
    logger.setLevel(level)


def reuse_freed_memory() -> None:
    """Keep glibc from handing each large tensor back to the kernel, only to fault it in again on the next pass."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
