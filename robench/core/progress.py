"""Progress bars. Like log lines, they show only when the `robench` logger is at INFO."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger(__name__)


class _InLog(tqdm):
    """For a log file: an early estimate, and then a plain line now and again."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.n != self.total:
            log.info("%s", self)
            self.mininterval = 60
        return False


def progress(total: int | None, description: str, unit: str, initial: int = 0) -> tqdm:
    options = {"total": total, "initial": initial, "desc": description, "unit": unit, "leave": False, "smoothing": 0.02}
    silent = not log.isEnabledFor(logging.INFO)
    if sys.stderr.isatty():
        return tqdm(**options, delay=0.5, disable=silent)
    layout = "{desc}: {percentage:.0f}%, about {remaining} left" if total else "{desc}: {n} {unit}s so far"
    return _InLog(**options, delay=15, mininterval=15, maxinterval=600, miniters=1, bar_format=layout, disable=silent)
