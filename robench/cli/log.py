"""The library's log, on stderr."""

import logging
import sys

from tqdm import tqdm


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
