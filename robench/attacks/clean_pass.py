"""The pass over the clean batch, with which six of the attacks begin, made once for them all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CleanPass:
    """A model's logits on `images`, and the cross-entropy's gradient. The graph is not kept, as it is large."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        pixels = images.detach().requires_grad_()
        with torch.enable_grad():
            logits = model(pixels)
            (self.gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels), pixels)
        self.logits = logits.detach()

    def replay(self, images: Tensor) -> Tensor:
        """Return what a deterministic model would, as the first pass of an attack that `starts_clean`."""
        return _Replay.apply(images, self)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, clean: CleanPass) -> Tensor:
        ctx.clean = clean
        return clean.logits.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.clean.gradient.clone(), None
