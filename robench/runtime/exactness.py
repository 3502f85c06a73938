"""Contexts for full-precision, repeatable float32, whatever torch settings the caller has made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def true_float32() -> Iterator[None]:
    """Run in IEEE float32 with deterministic cuDNN kernels, and restore the caller's settings afterwards.

    This turns off TF32, which CUDA convolutions use by default, bfloat16 matrix products, and cuDNN's choice of kernels
    by timing.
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
