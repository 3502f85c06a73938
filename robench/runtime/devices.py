"""The device and precision that work runs on."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from robench.core.errors import RobenchError, first_line, unknown
from robench.runtime.cores import cpu_count
from robench.runtime.ranks import join_ranks, would_share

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
        if workers is None:
            cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            # On a CPU the model needs the cores more than the loader does.
            workers = cores // 8 if chosen.type == "cpu" else min(16, max(cores - 1, 0))
        return cls(chosen, precision, workers)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, PRECISIONS[precision])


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
