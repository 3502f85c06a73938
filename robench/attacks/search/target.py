"""The model as a search sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import margin

# Of the largest logit. An image that is wrong by less might come out right in another batch.
SLACK = 1e-5


@dataclass(frozen=True)
class Target:
    real: nn.Module
    guide: nn.Module
    """It ranks the classes as `real` does, and may have a better gradient."""
    batch_size: int

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return torch.cat([self.guide(part) for part in images.split(self.batch_size)])

    def slope(self, images: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of their weighted sum."""
        with torch.enable_grad():
            logits = self.guide(images := images.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(logits, images, weights)
        return logits.detach(), gradient.nan_to_num(0, 0, 0)

    @torch.no_grad()
    def falls(self, images: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Which images are misclassified, given the guide's logits. The real model has the last word."""
        wrong = margin(logits, labels) < -SLACK * logits.abs().amax(dim=1).nan_to_num(posinf=0)
        if self.guide is not self.real and len(rows := wrong.nonzero()[:, 0]):
            wrong[rows] = self.real(images[rows]).argmax(dim=1) != labels[rows]
        return wrong


def likeliest_rivals(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    order = logits.nan_to_num().scatter(1, labels[:, None], -torch.inf).argsort(dim=1, descending=True, stable=True)
    return order[:, : min(count, logits.shape[1] - 1)]


def lead_weights(labels: Tensor, rivals: Tensor, classes: int) -> Tensor:
    """By which the logits sum to the true class's lead over the rival."""
    weights = torch.zeros(len(labels), classes, device=labels.device)
    return weights.scatter_(1, labels[:, None], 1.0).scatter_(1, rivals[:, None], -1.0)


def per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
