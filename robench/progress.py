"""Progress bars. Like log lines, they show only when the `robench` logger is at INFO."""

import logging
import sys

from tqdm import tqdm


def progress(total: int, description: str, unit: str, initial: int = 0) -> tqdm:
    interactive = sys.stderr.isatty()
    return tqdm(
        total=total,
        initial=initial,
        desc=description,
        unit=unit,
        leave=False,
        smoothing=0.05,
        # A log file gets an early estimate and then few lines.
        delay=0 if interactive else 10,
        mininterval=0.2 if interactive else 30,
        maxinterval=60,
        disable=not logging.getLogger("robench").isEnabledFor(logging.INFO),
    )
