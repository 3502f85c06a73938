"""Progress bars. Like log lines, they show only when the `robench` logger is at INFO."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger(__name__)


TERMINAL_DELAY_SECONDS = 0.5
"""Work that ends sooner shows no bar."""
FIRST_LOG_LINE_SECONDS = 15
"""When a log file gets its first estimate of the time left."""
LOG_LINE_INTERVAL_SECONDS = 60
"""How often it gets another."""


class _LoggedProgress(tqdm):
    """Reports progress as occasional log lines, for when stderr is a file and cannot redraw a bar."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.n != self.total:
            log.info("%s", self)
            self.mininterval = LOG_LINE_INTERVAL_SECONDS
        return False


def progress(total: int | None, description: str, unit: str, initial: int = 0) -> tqdm:
    """A tqdm progress bar on a terminal, or log lines elsewhere. `initial` counts work finished by an earlier run."""
    options = {
        "total": total,
        "initial": initial,
        "desc": description,
        "unit": unit,
        "leave": False,
        "smoothing": 0.02,  # batches differ widely in cost, so the estimate averages over many
        "disable": not log.isEnabledFor(logging.INFO),
    }
    if sys.stderr.isatty():
        return tqdm(**options, delay=TERMINAL_DELAY_SECONDS)
    return _LoggedProgress(
        **options,
        delay=FIRST_LOG_LINE_SECONDS,
        mininterval=FIRST_LOG_LINE_SECONDS,
        maxinterval=600,
        miniters=1,
        bar_format="{desc}: {percentage:.0f}%, about {remaining} left" if total else "{desc}: {n} {unit}s so far",
    )
