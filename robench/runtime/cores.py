"""Using the CPU's cores: threads for small tasks, and worker processes where it is safe to start them.

Forked workers are always safe. Where Python spawns them instead (macOS, Windows, and Linux from Python 3.14), each one
runs the main script again, which goes wrong unless the script has an `if __name__ == "__main__":` guard. So there,
workers are off by default. The command line turns them on, and a guarded script can with ROBENCH_SPAWN_WORKERS=1.
"""

import logging
import multiprocessing
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from robench.core.errors import first_line

log = logging.getLogger(__name__)


Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_THREADS = 4
"""More threads than this would mostly wait for the GIL."""


def map_on_cores(function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """`map` in a thread pool, for tasks too small for torch to parallelise well.

    torch's intra-op threads are divided among the pool's, so that the cores are not oversubscribed.
    """
    import torch  # here, since the command line imports this module before it knows whether it needs torch

    cores = torch.get_num_threads()
    threads = min(cores, len(items), MAX_THREADS)
    if threads < 2:
        return list(map(function, items))
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,)) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(cores)  # new threads inherit the count that was set last


def cpu_count() -> int:
    """The number of cores that this process may use. A study sets ROBENCH_CPUS for jobs that share a machine."""
    if assigned := os.environ.get("ROBENCH_CPUS"):
        return int(assigned)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
