"""Progress bars. Like log lines, they show only when the `robench` logger is at INFO."""

import logging
import shutil
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from robench.core.terminal import WIDTH

log = logging.getLogger(__name__)


TERMINAL_DELAY_SECONDS = 0.5
"""Work that ends sooner shows no bar."""
FIRST_LOG_LINE_SECONDS = 5
"""When a log file gets its first estimate of the time left."""
LONG_MINUTES = 10
OVERRUN = 1.05  # work that takes more than was expected is taken to be nearly done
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
        return tqdm(**options, delay=TERMINAL_DELAY_SECONDS, ncols=min(WIDTH, shutil.get_terminal_size().columns - 1))
    return _LoggedProgress(
        **options,
        delay=FIRST_LOG_LINE_SECONDS,
        mininterval=FIRST_LOG_LINE_SECONDS,
        maxinterval=600,
        miniters=1,
        bar_format="{desc}: {percentage:.0f}%, about {remaining} left" if total else "{desc}: {n} {unit}s so far",
    )


class Meter:
    """A bar for work whose size is only expected, and a warning with `advice` if that work will take long."""

    def __init__(self, work: str, expected: float, counter: Callable[[], int], advice: str = "") -> None:
        self._bar = progress(max(1, round(expected)), work, "pass")
        self._work, self._advice = work, advice
        self._counter, self._start = counter, counter()
        self._expected, self._done = expected, 0
        self._began = time.monotonic()

    def expect(self, left: float) -> None:
        """Correct how much is left."""
        self._expected = self._done + left

    def update(self) -> None:
        step = self._counter() - self._start - self._done
        self._done += step
        total = self._bar.total = round(max(self._expected, OVERRUN * self._done)) + 1
        self._bar.update(step)
        if self._advice and (elapsed := time.monotonic() - self._began) > FIRST_LOG_LINE_SECONDS:
            minutes = elapsed * total / self._done / 60
            if minutes > LONG_MINUTES:
                duration = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
                log.warning("At this pace the %s takes about %s. %s", self._work, duration, self._advice)
                self._advice = ""

    def close(self) -> None:
        self._bar.close()
