"""A threat model: how far an attacker may move an image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.results.record import format_eps


@dataclass(frozen=True)
class Threat:
    norm: str
    eps: float

    def __str__(self) -> str:
        return f"{self.norm} {format_eps(self.eps, self.norm)}"

    def project(self, proposed: Tensor, images: Tensor) -> Tensor:
        change = (proposed - images).nan_to_num()
        if self.norm == "linf":
            change = change.clamp(-self.eps, self.eps)
        else:
            change = change * (self.eps / _lengths(change)).clamp(max=1)
        return (images + change).clamp(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest step of length 1."""
        gradient = gradient.nan_to_num(0, 0, 0)
        if self.norm == "linf":
            return gradient.sign()
        gradient = gradient / gradient.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-37)  # or squares underflow
        return gradient / _lengths(gradient)


def _lengths(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
