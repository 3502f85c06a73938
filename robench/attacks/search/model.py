"""The model as a search sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import margin

SLACK = 1e-5  # of the largest logit: an image that is wrong by less might come out right in another batch


@dataclass(frozen=True)
class SearchModel:
    model: nn.Module
    """It predicts the class that the real model does. Its scores and its gradient may be a surrogate's."""
    batch_size: int
    """The most rows for one call."""

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Return the logits of any number of images."""
        return torch.cat([self.model(part) for part in images.split(self.batch_size)])

    def gradient(self, images: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of one batch, and the gradient of their weighted sum. It is 0 for a NaN or a cut graph."""
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            logits = self.model(images)
            (gradient,) = torch.autograd.grad(logits, images, weights, materialize_grads=True)
        return logits.detach(), gradient.nan_to_num(0, 0, 0)


def is_misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Return which rows are wrong by more than rounding."""
    return margin(logits, labels) < -SLACK * logits.abs().amax(dim=1).nan_to_num(posinf=0)


def likeliest_targets(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return for each image the `count` wrong classes with the largest logits, the largest first."""
    order = logits.nan_to_num().scatter(1, labels[:, None], -torch.inf).argsort(dim=1, descending=True, stable=True)
    return order[:, : min(count, logits.shape[1] - 1)]


def margin_weights(labels: Tensor, targets: Tensor, classes: int) -> Tensor:
    """Return the weights by which the logits sum to the true class's margin over the target class."""
    weights = torch.zeros(len(labels), classes, device=labels.device)
    return weights.scatter_(1, labels[:, None], 1.0).scatter_(1, targets[:, None], -1.0)


def per_image(values: Tensor) -> Tensor:
    """Reshape one value for each image so that it broadcasts over images."""
    return values[:, None, None, None]


def best_row_of_its_image(images: Tensor, margins: Tensor) -> Tensor:
    """Return for each row the one with the smallest margin among the rows of the same image.

    Where an image is in a batch twice, both rows must write the same point. A mix of two would be neither.
    """
    return torch.where(images == images[:, None], margins.nan_to_num(), torch.inf).argmin(dim=1)


def relative_margins(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return the margins that are left, as shares of the most that an attack took off any margin of the same image.

    So the scale of the logits does not matter. Both arguments have a row for each image and a column for each class.
    """
    floor = 1e-3 * clean.nan_to_num(0, 0, 0).abs().median()
    taken_off = (clean - attacked).amax(dim=1, keepdim=True).clamp(min=0) + floor
    return (attacked.clamp(min=0) / taken_off).nan_to_num(0)
