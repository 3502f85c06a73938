"""The device, precision and processes that work runs on."""

import os
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from robench.errors import RobenchError, first_line, unknown

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    workers: int

    @classmethod
    def choose(
        cls,
        device: str | torch.device | None = None,
        precision: str | None = None,
        workers: int | None = None,
        *,
        training: bool = False,
    ) -> Self:
        chosen = _device(device)
        _join_ranks(chosen)
        if precision is None:
            precision = "fp32"
            if training and chosen.type == "cuda":
                precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if workers is None:
            share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            # On a CPU the model needs the cores more than the loader does.
            workers = share // 8 if chosen.type == "cpu" else min(16, max(share - 1, 0))
        return cls(chosen, precision, workers)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, PRECISIONS[precision])


def cpu_count() -> int:
    if share := os.environ.get("ROBENCH_CPUS"):  # a study sets it for the jobs that run side by side
        return int(share)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_from_ranks(value: Any) -> list[Any]:
    """Every rank's `value`, in rank order. Also a barrier."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    if world_size() > 1:
        values = values.clone()
        dist.all_reduce(values)
    return values


def seed_host(seed: int) -> None:
    """Seed the CPU's generators: timm's augmentations draw from all three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run under `seed`, and leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerated = device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type if accelerated else "cuda"):
        seed_host(seed % 2**32)
        if accelerated:
            torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off TF32, which CUDA convolutions otherwise use in place of float32."""
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def _device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RobenchError(f"Device '{name}' is not usable: {first_line(error)[:120]}. Try --device cpu.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _join_ranks(device: torch.device) -> None:
    """Join the other processes that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # A rank whose share of an attack ends early waits for the others, for hours if need be.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
