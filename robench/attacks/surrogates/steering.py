"""Surrogates that take their gradient from another network, and their predictions from the real model."""

import torch
from torch import Tensor, nn

from robench.attacks.surrogates.tracing import tied
from robench.models.classifier import Classifier
from robench.models.gating import GateMode

CLEAR_LEAD = 1e-3  # of the largest logit: far above what a search puts down to rounding


def with_predictions_of(real: Tensor, scores: Tensor) -> Tensor:
    """Return `scores`, with the class that the logits `real` predict lifted just above the others where it is not."""
    predicted = real.argmax(dim=1, keepdim=True)
    values = scores.detach()
    needed = values.amax(dim=1, keepdim=True) + CLEAR_LEAD * (values.abs().amax(dim=1, keepdim=True) + 1e-6)
    lift = (needed - values.gather(1, predicted)) * (values.argmax(dim=1, keepdim=True) != predicted)
    return scores + torch.zeros_like(values).scatter(1, predicted, lift)


class Steered(nn.Module):
    """The real model's logits with the gradient of `steering`."""

    def __init__(self, real: nn.Module, steering: nn.Module) -> None:
        super().__init__()
        self.steering = steering  # first, since backward passes are counted on the first classifier
        self.real = real

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.real(images.detach())
        return tied(logits, self.steering(images)) if images.requires_grad else logits


class Ungated(nn.Module):
    """A gated model with straight-through gradients, or with every gate open."""

    def __init__(self, classifier: Classifier, mode: GateMode) -> None:
        super().__init__()
        self.classifier = classifier
        self.mode = mode

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier.gated_forward(images, self.mode)[0]


class Reordered(nn.Module):
    """Another model's logits in the order of the real model's. A class that only the real one has gets the lowest."""

    def __init__(self, other: nn.Module, their_columns: Tensor, our_columns: Tensor, classes: int) -> None:
        super().__init__()
        self.other = other
        self.their_columns = their_columns
        self.our_columns = our_columns
        self.classes = classes

    def forward(self, images: Tensor) -> Tensor:
        logits = self.other(images)
        lowest = logits.detach().amin(dim=1, keepdim=True).expand(-1, self.classes)
        return lowest.index_copy(1, self.our_columns, logits.index_select(1, self.their_columns))
