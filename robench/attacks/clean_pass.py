"""The pass over the clean batch, with which six of the attacks begin, made once for them all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CleanPass:
    """A model's logits on `images`, and the cross-entropy's gradient. The graph is not kept, as it is large."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        self.model, self.images = model, images.detach()
        pixels = images.detach().requires_grad_()
        with torch.enable_grad():
            logits = model(pixels)
            self.upstream, self.gradient = torch.autograd.grad(F.cross_entropy(logits, labels), [logits, pixels])
        self.logits = logits.detach()

    def replay(self, images: Tensor) -> Tensor | None:
        """What a deterministic model would return, if these are the clean images."""
        return _Replay.apply(images, self) if torch.equal(images, self.images) else None

    def gradient_for(self, upstream: Tensor) -> Tensor:
        if torch.equal(upstream, self.upstream):
            return self.gradient.clone()
        pixels = self.images.detach().requires_grad_()  # another loss than the cross-entropy
        with torch.enable_grad():
            return torch.autograd.grad(self.model(pixels), pixels, upstream)[0]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, clean: CleanPass) -> Tensor:
        ctx.clean = clean
        return clean.logits.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.clean.gradient_for(upstream), None
