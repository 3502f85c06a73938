"""A study on this machine: one job at a time on each GPU or share of the cores."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import torch

from robench.runtime.cores import cpu_count
from robench.runtime.devices import device_or_best
from robench.studies.task import Task, Tasks

log = logging.getLogger(__name__)

STOP = signal.SIGTERM if sys.platform == "win32" else signal.SIGINT  # Windows cannot send the other


def slots(jobs: int | None, chains: int, device: str | None) -> list[dict[str, str]]:
    """The environment of each job that may run at once."""
    gpus = torch.cuda.device_count() if device in (None, "auto", "cuda") else 0
    count = jobs or gpus or (min(cpu_count(), chains) if device_or_best(device) == "cpu" else 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    cores = str(max(1, cpu_count() // count))
    return [
        {"OMP_NUM_THREADS": cores, "ROBENCH_CPUS": cores}
        | ({"CUDA_VISIBLE_DEVICES": visible[slot % gpus]} if gpus else {})
        for slot in range(count)
    ]


def run_locally(tasks: Tasks, jobs: int | None, device: str | None) -> None:
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for slot in slots(jobs, len(tasks.chains), device):
        free.put(slot)
    stopping = threading.Event()
    started: list[subprocess.Popen[str]] = []

    def on_start(process: subprocess.Popen[str]) -> None:
        started.append(process)
        if stopping.is_set():
            process.terminate()

    def run(task: Task, needs: Sequence[Future[bool]] = ()) -> bool:
        """Whether the task is done."""
        if not all(need.result() for need in needs) or stopping.is_set():
            return False
        if task.is_done():
            return True
        slot = free.get()
        try:
            state = task.run(slot, on_start=on_start)
        finally:
            free.put(slot)
        if state == "failed" and stopping.is_set():  # on Windows, a process that is told to stop exits with 1
            task.ledger.write(task.name, "interrupted")
        elif state == "failed":
            log.warning("%s: failed; see %s", task.name, task.ledger.log(task.name))
        else:
            log.info("%s: %s", task.name, state)
        return state == "done"

    with ThreadPoolExecutor(free.qsize()) as pool:
        try:
            # The pool starts tasks in this order, so a task only ever waits for one that has started.
            firsts = [pool.submit(run, chain[0]) for chain in tasks.chains]
            rest = [
                pool.submit(run, task, [first])
                for chain, first in zip(tasks.chains, firsts, strict=True)
                for task in chain[1:]
            ]
            for future in [*firsts, *rest, *(pool.submit(run, task, firsts) for task in tasks.shared)]:
                future.result()
        except BaseException:
            stopping.set()
            for process in started:
                process.send_signal(STOP)
            raise
