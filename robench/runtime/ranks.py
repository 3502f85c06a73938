"""The processes that torchrun starts."""

import atexit
import logging
import os
import threading
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)

SECONDS_BEFORE_HINT = 60
_sharing = ContextVar("sharing", default=False)
_started_here: list[object] = []


def would_share(shard: bool | None) -> bool:
    """Unless asked, work is not shared in the caller's own process group, where one rank alone may be calling."""
    if not dist.is_initialized():
        return shard is not False and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return dist.group.WORLD in _started_here if shard is None else shard


def join_ranks(device: torch.device, share: bool) -> None:
    """Settle whether the work that follows is shared, and if so wait for the other ranks."""
    _sharing.set(share)
    if not share:
        return
    message = "Waiting for the other ranks. If they do not make this call too, pass `shard=False`."
    hint = threading.Timer(SECONDS_BEFORE_HINT, log.warning, [message])
    hint.start()
    try:
        if not dist.is_initialized():
            # A rank whose share of an attack ends early waits for the others, for hours if need be.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
            _started_here.append(dist.group.WORLD)
            atexit.register(_leave)
        gather_from_ranks(None)
    finally:
        hint.cancel()


def _leave() -> None:
    if dist.is_initialized() and dist.group.WORLD in _started_here:
        _started_here.clear()
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if _sharing.get() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if _sharing.get() and dist.is_initialized() else 1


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
