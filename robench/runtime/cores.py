"""The CPU's cores, and sharing them between pieces of work that are each too small to split."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")

MOST_THREADS = 4  # more would mostly wait for the interpreter's lock


def map_on_cores(function: Callable[[Piece], Outcome], pieces: Sequence[Piece]) -> list[Outcome]:
    """`map`, with torch's threads dealt out between the pieces."""
    cores = torch.get_num_threads()
    threads = min(cores, len(pieces), MOST_THREADS)
    if threads < 2:
        return list(map(function, pieces))
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,)) as pool:
            return list(pool.map(function, pieces))
    finally:
        torch.set_num_threads(cores)  # the last count that was set is what new threads start with


def cpu_count() -> int:
    if share := os.environ.get("ROBENCH_CPUS"):  # a study sets it for the jobs that run side by side
        return int(share)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
