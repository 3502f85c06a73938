"""What all surrogates share, and the one that needs to know nothing about the model."""

import torch
from torch import Tensor, nn

from robench.attacks.surrogates.tracing import tied
from robench.models.classifier import Classifier


class Surrogate(nn.Module):
    """Predicts the class that `classifier` does, with other scores or another gradient."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.name = ""
        """Completes "attacked through ...". It may need a pass, and stays empty if that changed nothing."""


class NoiseAveraged(Surrogate):
    """Averages the gradient over Gaussian noise, which smooths any jump or kink that is narrower than `width`."""

    def __init__(self, classifier: Classifier, base: Surrogate | None, width: float) -> None:
        super().__init__(classifier)
        self._base = base or classifier
        self._width = width
        self.name = f"gradients averaged over noise of {255 * width:.2g}/255" + (f", with {base.name}" if base else "")

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self._base(images.detach())
        if not (images.requires_grad and torch.is_grad_enabled()):
            return logits
        noise = self._width * torch.randn_like(images)
        self.classifier.count_passes(len(images))  # the second backward pass
        return tied(logits, (self._base(_clipped(images + noise)) + self._base(_clipped(images - noise))) / 2)


def _clipped(images: Tensor) -> Tensor:
    """Return valid images, with a gradient for the clipped values too."""
    return tied(images.clamp(0, 1), images)
