"""Backward-pass differentiable approximation (BPDA): all before the model's first layer counts as the identity."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from robench.attacks.surrogates.tracing import Operation, Tracing, tied

LAYERS = ("conv2d", "linear", "matmul", "mm")
LEAVING = ("numpy", "array")


class IdentityBeforeFirstLayer(Tracing):
    cuts_input = True

    def __init__(self, images: Tensor, outputs: int) -> None:
        super().__init__(images, outputs)
        self.layer_input: Tensor | None = None
        """What reached the first layer: the images, after the defence's own processing."""

    def describe(self) -> str:
        return "" if self.layer_input is None else "the identity for all before the first layer (BPDA)"

    def run(self, name: str, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        first, *others = arguments
        if name in LEAVING:
            return operation(first.detach(), *others, **keywords)
        # Each member of an ensemble has a first layer. A fixed filter, which keeps the channels, is none.
        if name in LAYERS and not first.requires_grad and (images := self._shaped_like(first)) is not None:
            result = operation(tied(first, images), *others, **keywords)
            if result.shape == first.shape:
                return result.detach()
            self.layer_input = first
            return result
        return operation(*arguments, **keywords)

    def _shaped_like(self, values: Tensor) -> Tensor | None:
        images = self.images
        if len(values) != len(images):
            return None
        if values.ndim == 4 and values.shape[1] in (images.shape[1], 3):
            return F.interpolate(images, values.shape[2:], mode="bilinear").expand_as(values)
        return images.reshape(values.shape) if values.ndim == 2 and values.numel() == images.numel() else None
