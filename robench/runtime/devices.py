"""Choosing the device and the precision, and computing there exactly, whatever torch settings the caller has made.

A GPU differs from a CPU in these ways:

- Corruptions are computed in true float32 under every precision. Defocus blur, motion blur, snow and elastic go through
  FFTs or matrix products, whose last bit may depend on the device and the batch size, and can move a pixel by one
  level. A plug-in corruption gets a generator of the GPU, and its results are kept apart from a CPU's.
- `tf32` rounds the factors of matrix products and convolutions to 11 bits.
- A lack of memory includes the errors of cuBLAS, cuDNN and cuFFT. After one, an audit or a radius starts again with a
  smaller pool of images.
- An error that only the device has, in a gradient or a surrogate, stops the command, since the model would otherwise
  look more robust than it is.
- Where there is little shared memory, as in a container, batches that do not fit come from the workers through a pipe.

To keep it busy, workers decode the next batches. Without workers, a thread loads one batch ahead, unless it would run a
user's own `Dataset`. Threads draw the random numbers of the next three corruptions in advance. Corruptions and their
JPEG step take a whole batch at once, and stay on the device. Training does erasing and mixup there, and uses fused
AdamW.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line, unknown
from robench.runtime.cores import cpu_count
from robench.runtime.memory import explaining_out_of_memory
from robench.runtime.ranks import join_ranks, should_shard


@contextmanager
def true_float32() -> Iterator[None]:
    """Run in IEEE float32 with deterministic cuDNN kernels, and restore the caller's settings afterwards.

    This turns off TF32, which CUDA convolutions use by default, bfloat16 matrix products, and cuDNN's choice of kernels
    by timing. It also leaves any autocast block, as a validation hook may be in one.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    with ExitStack() as restore:

        def assign(owner: object, name: str, value: object) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # torch has an older interface (allow_tf32) and a newer one (fp32_precision). Reading the older one raises
        # once the two disagree, and then the loop below handles the newer one.
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                assign(cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            if (level := torch.get_float32_matmul_precision()) != "highest":
                for owner in (backends.cuda.matmul, mkldnn.matmul):  # the setter below overwrites both
                    restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                restore.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        # Parents come before the settings that inherit from them, so only those that the caller set are changed.
        for owner in (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv):
            if owner.fp32_precision not in ("none", "ieee"):
                assign(owner, "fp32_precision", "ieee")
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            restore.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
        if (dtype := torch.get_default_dtype()).itemsize < 4:
            restore.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        assign(cudnn, "deterministic", True)
        assign(cudnn, "benchmark", False)
        yield


@contextmanager
def tensor_float32() -> Iterator[None]:
    """As `true_float32`, but with TF32 in CUDA's matrix products and convolutions."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    cudnn = backends.cudnn
    with true_float32(), ExitStack() as restore:
        for owner in (matmul, cudnn.conv, cudnn.rnn):
            restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        for owner in (matmul, cudnn):  # the older interface, which keeps the two in agreement
            restore.callback(setattr, owner, "allow_tf32", False)
            owner.allow_tf32 = True
        yield


def to_host(**columns: Tensor) -> dict[str, np.ndarray]:
    """Convert tensors of one shape to NumPy arrays of the same dtypes, with a single copy from the GPU."""
    if not all(column.is_cuda for column in columns.values()):
        return {name: column.detach().cpu().numpy() for name, column in columns.items()}
    # float64 holds any float32, flag or count exactly.
    rows = torch.stack([column.detach().double() for column in columns.values()]).cpu()
    return {name: row.to(column.dtype).numpy() for (name, column), row in zip(columns.items(), rows, strict=True)}


PRECISIONS = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
"""Each precision with the dtype that it autocasts to. tf32 keeps float32 tensors, and rounds inside products."""
MAX_DEFAULT_WORKERS = 16
"""The most loader processes that a GPU gets by default."""
CORES_PER_CPU_WORKER = 8
"""On a CPU the model needs the cores more than the loader does, so there is one worker for this many."""


@dataclass(frozen=True)
class Runtime:
    """Where and how a computation runs."""

    device: torch.device
    precision: str
    """A key of `PRECISIONS`."""
    workers: int
    """The number of processes that load images. With 0, this process does."""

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
        """Fill in the defaults for what is None, check the rest, and join the other ranks if the work is sharded."""
        sharded = should_shard(shard)
        chosen = _usable_device(device, sharded)
        with made_current(chosen):
            join_ranks(chosen, sharded)
        if precision is None:
            precision = _default_precision(chosen, training)
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if precision == "tf32" and not _has_tf32(chosen):
            raise RobenchError(f"`precision=tf32` needs an NVIDIA GPU of the Ampere series or later, and not {chosen}.")
        if workers is None:
            workers = _default_workers(chosen)
        return cls(device=chosen, precision=precision, workers=workers)

    @property
    def device_name(self) -> str:
        """The GPU's model name, or the device type, as stored with a result."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def arithmetic(self) -> AbstractContextManager[None]:
        """A context with deterministic kernels, in which TF32 is on only if the precision is "tf32"."""
        return tensor_float32() if self.precision == "tf32" else true_float32()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """The context of a measurement, in which none of the caller's settings of torch changes a number."""
        with explaining_out_of_memory(), made_current(self.device), self.arithmetic(), torch.inference_mode(False):
            yield

    def default_batch(self, *, gradients: bool) -> int:
        return (64 if gradients else 256) if self.device.type == "cuda" else 32


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """torch's autocast for bf16 and fp16, and a context that does nothing for the other precisions."""
    dtype = PRECISIONS[precision]
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def _default_precision(device: torch.device, training: bool) -> str:
    """Mixed precision for training on CUDA, and fp32 for everything else."""
    if not training or device.type != "cuda":
        return "fp32"
    with made_current(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _default_workers(device: torch.device) -> int:
    cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cpu":
        return cores // CORES_PER_CPU_WORKER
    return min(MAX_DEFAULT_WORKERS, max(cores - 1, 0))


def _has_tf32(device: torch.device) -> bool:
    """Whether the device has TF32. Others ignore the setting, and their results would be mislabelled."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which `device` is the current GPU. Users' models, pinned memory and NCCL rely on that."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def device_or_best(name: str | torch.device | None) -> str:
    """The name of the given device or, for None and "auto", the first available of CUDA, MPS and the CPU."""
    if name is None or name == "auto":
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    return f"cuda:{name}" if isinstance(name, int) else str(name)


def _usable_device(name: str | torch.device | None, sharded: bool) -> torch.device:
    """Resolve a name to a device, and check that a tensor can be allocated on it. Each rank gets its own GPU."""
    name = device_or_best(name)
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            local_rank = int(os.environ.get("LOCAL_RANK", 0)) if sharded else 0
            device = torch.device("cuda", torch.cuda.current_device() or local_rank)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RobenchError(f"Device '{name}' is not usable: {first_line(error)[:120]}. Try `device=cpu`.") from error
    return device
