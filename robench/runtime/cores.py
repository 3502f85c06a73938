"""Counting CPU cores, and running small tasks on them in parallel."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_THREADS = 4
"""More threads than this would mostly wait for the GIL."""


def map_on_cores(function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """`map` in a thread pool, for tasks too small for torch to parallelise well.

    torch's intra-op threads are divided among the pool's, so that the cores are not oversubscribed.
    """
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
