"""Watching every torch operation of one pass through a model."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Operation = Callable[..., Any]

SQUASHING = {
    *("softmax", "log_softmax", "sigmoid", "tanh", "atan", "erf", "softsign", "exp", "hardtanh", "clamp", "clip"),
    *("argmax", "max", "amax", "topk", "sign", "round", "floor", "numpy"),
    *("sort", "argsort", "gather", "cross_entropy"),  # with which a defence begins to reshape the scores
}


def tied(values: Tensor, stand_in: Tensor) -> Tensor:
    """The values of the first, with the gradient of the second. A step in NumPy leaves them on two devices."""
    return values.detach() + (stand_in - stand_in.detach()).to(values.device, values.dtype)


def name_of(operation: Operation) -> str:
    name = getattr(operation, "__name__", "")
    if name == "__get__":  # a property
        return str(getattr(getattr(operation, "__self__", None), "__name__", ""))
    return name[2:-2] if name.startswith("__") else name


class Tracing(TorchFunctionMode):
    """Keeps gradients on, whatever the model asks for, and notes the logits before they are squashed."""

    cuts_input = False
    """Whether the model is to get its images without a graph."""

    def __init__(self, images: Tensor, outputs: int) -> None:
        super().__init__()
        self.images, self._logits_shape = images, (len(images), outputs)
        self.unsquashed: tuple[str, Tensor] | None = None
        """The first squashing operation, and what went into it."""

    def describe(self) -> str:
        """What it has changed. Empty if nothing."""
        return ""

    def run(self, name: str, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return operation(*arguments, **keywords)

    def __torch_function__(self, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = name_of(func), kwargs or {}
        if not args or name in ("shape", "size", "dim", "ndim", "dtype", "device", "_set_grad_enabled"):
            return func(*args, **keywords)
        if self.unsquashed is None and name.rstrip("_") in SQUASHING:
            first = args[0]
            if isinstance(first, Tensor) and first.shape == self._logits_shape and first.is_floating_point():
                with torch.enable_grad():
                    self.unsquashed = name.rstrip("_"), first.clone()
        if torch.is_grad_enabled():
            return self.run(name, func, args, keywords)
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.enable_grad():
            return self.run(name, func, args, keywords)
