"""Sharding work over the processes (ranks) that torchrun starts.

`rank` and `world_size` describe the current call: if it is not sharded, they are 0 and 1 even within a process group.
"""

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
"""How long a rank waits for the others before it says what it is waiting for."""
_is_sharded = ContextVar("sharing", default=False)
_own_process_groups: list[object] = []
"""The process groups that robench started, as opposed to its caller."""


def should_shard(shard: bool | None) -> bool:
    """Decide whether a call is sharded, from its `shard` keyword and the environment.

    In a process group that the caller started, the default is not to, since only one rank may be making the call.
    """
    if not dist.is_initialized():
        return shard is not False and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if shard is None:
        return dist.group.WORLD in _own_process_groups
    return shard


def join_ranks(device: torch.device, sharded: bool) -> None:
    """Record whether the work that follows is sharded. If so, start a process group and wait for every rank."""
    _is_sharded.set(sharded)
    if not sharded:
        return
    message = "Waiting for the other ranks. If they do not make this call too, pass `shard=False`."
    hint = threading.Timer(SECONDS_BEFORE_HINT, log.warning, [message])
    hint.start()
    try:
        if not dist.is_initialized():
            # A rank whose share of an attack ends early waits for the others, for hours if need be.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
            _own_process_groups.append(dist.group.WORLD)
            atexit.register(_destroy_own_process_group)
        gather_from_ranks(None)
    finally:
        hint.cancel()


def _destroy_own_process_group() -> None:
    if dist.is_initialized() and dist.group.WORLD in _own_process_groups:
        _own_process_groups.clear()
        dist.destroy_process_group()


def rank() -> int:
    """This process's index among those that share the current call."""
    return dist.get_rank() if _is_sharded.get() and dist.is_initialized() else 0


def world_size() -> int:
    """The number of processes that share the current call."""
    return dist.get_world_size() if _is_sharded.get() and dist.is_initialized() else 1


def gather_from_ranks(value: Any) -> list[Any]:
    """Collect every rank's `value`, in rank order. This also acts as a barrier."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """The element-wise sum of every rank's `values`. The argument is left unchanged."""
    if world_size() > 1:
        values = values.clone()
        dist.all_reduce(values)
    return values
