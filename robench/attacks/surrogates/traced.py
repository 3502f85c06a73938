"""A model whose backward pass is approximated, operation by operation."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.attacks.surrogates.bpda import IdentityBeforeFirstLayer
from robench.attacks.surrogates.steering import with_predictions_of
from robench.attacks.surrogates.surrogate import Surrogate
from robench.attacks.surrogates.tracing import Tracing
from robench.models.classifier import Classifier
from robench.threats.l2 import to_unit_length

SPREAD = (0.5, 1.5)  # the multiples of its width at which a finite difference is taken
IDENTITY_SHARE = 0.2  # of the gradient itself beside the finite difference, which is 0 where nothing is about to jump


class TracedModel(Surrogate):
    """Runs the model under a `Tracing`. With `unsquash`, its scores are the logits before any squashing step."""

    def __init__(
        self, classifier: Classifier, outputs: int, tracing: Callable[[Tensor, int], Tracing], *, unsquash: bool
    ) -> None:
        super().__init__(classifier)
        self._outputs = outputs
        self._tracing = tracing
        self._unsquash = unsquash

    def forward(self, images: Tensor) -> Tensor:
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        if not (self._unsquash or needs_gradient):
            return self.classifier(images)
        tracing = (self._tracing if needs_gradient else Tracing)(images, self._outputs)
        given = images.detach() if tracing.cuts_input else images
        with tracing:
            logits = self.classifier(given)

        changes = [] if self._tracing is Tracing else [tracing.describe()]
        if self._unsquash and tracing.unsquashed:
            operation, scores = tracing.unsquashed
            logits = with_predictions_of(logits, self.classifier.competing(scores))
            changes.append(f"the logits before {operation}")
        elif self._unsquash:
            changes.append("")
        if all(changes) and not self.name:
            self.name = " and ".join(changes)
        return logits


class FiniteDifferences(TracedModel):
    """Takes the gradient at the first layer back through the preprocessing by finite differences.

    The Jacobian of a denoiser, a codec or a quantiser is close to symmetric. So moving the image along that gradient,
    and seeing what reaches the layer, gives the product that the backward pass needs. Unlike the identity, that favours
    the changes which get through, and the steps that are about to jump.
    """

    def __init__(self, classifier: Classifier, outputs: int, width: float, *, unsquash: bool) -> None:
        """`width` is how far a typical pixel is moved."""
        super().__init__(classifier, outputs, IdentityBeforeFirstLayer, unsquash=unsquash)
        self._width = width

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and torch.is_grad_enabled()):
            return super().forward(images)
        tapped = images.view_as(images)
        tapped.register_hook(lambda gradient: self._through_preprocessing(images.detach(), gradient))
        is_first = not self.name
        logits = super().forward(tapped)
        if is_first and self.name:
            _, joint, scores = self.name.partition(" and ")
            self.name = (
                f"finite differences of {255 * self._width:.2g}/255 for all before the first layer{joint}{scores}"
            )
        return logits

    def _through_preprocessing(self, images: Tensor, gradient: Tensor) -> Tensor:
        direction = to_unit_length(gradient)
        total = IDENTITY_SHARE * direction
        for factor in SPREAD:
            move = direction * factor * self._width * images[0].numel() ** 0.5
            forwards = self._preprocessed((images + move).clamp(0, 1))
            backwards = self._preprocessed((images - move).clamp(0, 1))
            if forwards is None or backwards is None or forwards.shape != images.shape:
                return gradient
            total = total + to_unit_length((forwards - backwards).to(gradient))
        return total

    def _preprocessed(self, images: Tensor) -> Tensor | None:
        tracing = IdentityBeforeFirstLayer(images, self._outputs)
        with tracing:
            self.classifier(images)
        return tracing.layer_input
