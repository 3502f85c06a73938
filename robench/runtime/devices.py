"""The device and precision that work runs on."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from robench.core.errors import RobenchError, first_line, unknown
from robench.runtime.cores import cpu_count
from robench.runtime.exactness import tensor_float32, true_float32
from robench.runtime.ranks import join_ranks, would_share

PRECISIONS = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
"""With the type that each autocasts to. In tf32, tensors are float32 and products round their factors to 11 bits."""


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
        shard: bool | None = None,
    ) -> Self:
        share = would_share(shard)
        chosen = _device(device, share)
        with made_current(chosen):
            join_ranks(chosen, share)
        if precision is None:
            precision = "fp32"
            if training and chosen.type == "cuda":
                with made_current(chosen):
                    precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if precision == "tf32" and not _has_tf32(chosen):
            raise RobenchError(f"`precision=tf32` needs an NVIDIA GPU of the Ampere series or later, and not {chosen}.")
        if workers is None:
            cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            # On a CPU the model needs the cores more than the loader does.
            workers = cores // 8 if chosen.type == "cpu" else min(16, max(cores - 1, 0))
        return cls(chosen, precision, workers)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def arithmetic(self) -> AbstractContextManager[None]:
        """TF32 is on only where it was asked for by name."""
        return tensor_float32() if self.precision == "tf32" else true_float32()


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, low) if (low := PRECISIONS[precision]) else nullcontext()


def _has_tf32(device: torch.device) -> bool:
    """Elsewhere the setting is ignored, and the result would carry a false label."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """For code that says only "cuda": users' models, pinned memory and NCCL."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def device_or_best(name: str | torch.device | None) -> str:
    if name is None or name == "auto":
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return f"cuda:{name}" if isinstance(name, int) else str(name)


def _device(name: str | torch.device | None, among_ranks: bool) -> torch.device:
    name = device_or_best(name)
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            own = int(os.environ.get("LOCAL_RANK", 0)) if among_ranks else 0
            device = torch.device("cuda", torch.cuda.current_device() or own)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RobenchError(f"Device '{name}' is not usable: {first_line(error)[:120]}. Try `device=cpu`.") from error
    return device
