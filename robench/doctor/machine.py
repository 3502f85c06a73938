"""What a bug report should say about the machine, and its rough speeds. It holds no path or name."""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import timm
import torch
import torch.nn.functional as F

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.core.errors import first_line
from robench.core.zoo import ZOO
from robench.corruptions import apply
from robench.doctor.examples import pictures
from robench.results.provenance import provenance
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime, made_current, true_float32
from robench.training.objective import Objective


def describe(runtime: Runtime) -> dict[str, str]:
    """Facts about the device, the system and the versions of packages, by name."""
    facts = {
        "device": f"{runtime.device}, trains in {runtime.precision}",
        "system": platform.platform(),
        "cpu": f"{cpu_count()} cores, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}",
    }
    if runtime.device.type == "cuda":
        card = torch.cuda.get_device_properties(runtime.device)
        facts["gpu"] = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
        facts["cuda"] = f"{torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
    return facts | provenance(runtime.device_name).versions


SECONDS = 1
"""How long each kind of work is timed."""


def throughputs(runtime: Runtime) -> Iterator[tuple[str, str]]:
    """Time each kind of work at 224 px, and yield its name with its speed or its error."""
    device = runtime.device
    batch = 4 if device.type == "cpu" else 64
    for name, prepare in WORK.items():
        try:
            with made_current(device), true_float32():
                rate = f"{batch * _rate(prepare(pictures(batch, 224).to(device), runtime), device):.4g} images/s"
        except Exception as error:  # as in the checks
            rate = f"{type(error).__name__}: {first_line(error)}"
        yield f"{name}, batch {batch}", rate


def _rate(work: Callable[[], object], device: torch.device) -> float:
    """How many times a second `work` runs, after one call to warm up."""
    wait = partial(torch.accelerator.synchronize, device) if device.type != "cpu" else lambda: None
    work()
    wait()
    started = time.perf_counter()
    calls = 0
    while True:
        work()
        wait()
        calls += 1
        elapsed = time.perf_counter() - started
        if elapsed > SECONDS:
            return calls / elapsed


def _corruptions(pixels: torch.Tensor, _: Runtime) -> Callable[[], object]:
    return lambda: [apply(pixels, *cell, jpeg=True).shape for cell in product(CORRUPTION_SUITE, SEVERITIES)]


def _inference(model: str, pixels: torch.Tensor, _: Runtime) -> Callable[[], object]:
    network = timm.create_model(ZOO[model].architecture).eval().to(pixels.device)
    return partial(torch.inference_mode()(network), pixels / 64 - 2)


def _training(pixels: torch.Tensor, runtime: Runtime) -> Callable[[], object]:
    network = timm.create_model(ZOO["fdt-s"].architecture).to(pixels.device)
    targets = F.one_hot(torch.arange(len(pixels), device=pixels.device), 1000).float()
    return partial(Objective(network, runtime, 0.5, 1.0).backward, pixels / 64 - 2, targets, 0, len(pixels))


WORK: dict[str, Callable[[torch.Tensor, Runtime], Callable[[], object]]] = {
    "75 corruption cells": _corruptions,
    "DeiT-S inference": partial(_inference, "deit-s"),
    "FDT-S inference, untrained": partial(_inference, "fdt-s"),
    "FDT-S forward and backward": _training,
}
