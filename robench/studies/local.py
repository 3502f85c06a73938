"""A study on this machine: one model's jobs after another on each GPU or share of the cores."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch

from robench.runtime import cpu_count
from robench.studies.task import Task

log = logging.getLogger(__name__)


def slots(jobs: int | None, chains: int, gpus: int) -> list[dict[str, str]]:
    """The environment of each job that may run at once."""
    count = jobs or gpus or min(cpu_count(), chains)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    cores = str(max(1, cpu_count() // count))
    return [
        {"OMP_NUM_THREADS": cores, "ROBENCH_CPUS": cores}
        | ({"CUDA_VISIBLE_DEVICES": visible[slot % gpus]} if gpus else {})
        for slot in range(count)
    ]


def run_locally(chains: Sequence[Sequence[Task]], jobs: int | None, use_gpus: bool) -> None:
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for slot in slots(jobs, len(chains), torch.cuda.device_count() if use_gpus else 0):
        free.put(slot)
    stopping = threading.Event()
    started: list[subprocess.Popen[str]] = []

    def on_start(process: subprocess.Popen[str]) -> None:
        started.append(process)
        if stopping.is_set():
            process.terminate()

    def run_chain(chain: Sequence[Task]) -> None:
        slot = free.get()
        try:
            for task in chain:
                if stopping.is_set() or task.is_done():
                    continue
                state = task.run(slot, on_start=on_start)
                log.info("%s: %s%s", task.name, state, f"; see {task.ledger.log(task.name)}" * (state == "failed"))
                if state != "done" and task is chain[0]:
                    return
        finally:
            free.put(slot)

    with ThreadPoolExecutor(free.qsize()) as pool:
        try:
            for future in [pool.submit(run_chain, chain) for chain in chains]:
                future.result()
        except BaseException:
            stopping.set()
            for process in started:
                process.send_signal(signal.SIGINT)
            raise
