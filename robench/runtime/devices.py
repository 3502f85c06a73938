"""The device and precision that work runs on."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from robench.core.errors import RobenchError, first_line, unknown
from robench.runtime.cores import cpu_count
from robench.runtime.ranks import join_ranks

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
        join_ranks(chosen)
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
        raise RobenchError(f"Device '{name}' is not usable: {first_line(error)[:120]}. Try `device=cpu`.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
