"""Deciding whether loader worker processes may be started.

Forked workers are always safe. Where Python spawns them instead (macOS, Windows, and Linux from Python 3.14), each one
runs the main script again, which goes wrong unless the script has an `if __name__ == "__main__":` guard. So there,
workers are off by default. The command line turns them on, and a guarded script can with ROBENCH_SPAWN_WORKERS=1.
"""

import logging
import multiprocessing
import os
import pickle
from functools import cache

from robench.core.errors import first_line

log = logging.getLogger(__name__)

SPAWN_VARIABLE = "ROBENCH_SPAWN_WORKERS"
"""The environment variable with which a program states that its main module is safe to import again."""


def allow_spawned_workers() -> None:
    """Turn spawned workers on for this process, unless the user has set the variable. For guarded entry points."""
    os.environ.setdefault(SPAWN_VARIABLE, "1")


def can_start_workers(work: object) -> bool:
    """Whether workers may be started to run `work`. If not, a warning says once how to get them."""
    # Without allow_none, asking would fix the start method, and the user could no longer set it.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return True
    if os.environ.get(SPAWN_VARIABLE) != "1":
        _warn_once(f'put your script\'s code under if __name__ == "__main__": and set {SPAWN_VARIABLE}=1.')
        return False
    try:
        pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        _warn_once(f"make the data picklable ({first_line(error)[:100]}).")
        return False
    return True


@cache
def _warn_once(remedy: str) -> None:
    log.warning("Images are loaded in this process alone. For workers, %s", remedy)
