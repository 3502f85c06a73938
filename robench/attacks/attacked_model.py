"""The model as an attack sees it, and what can be wrong with its gradient."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.clean_pass import CleanPass
from robench.models.classifier import Classifier

TIE_BREAK = 1e-6


class AttackedModel(nn.Module):
    """Counts backward passes, and notices NaN gradients, which attacks step over."""

    def __init__(self, model: nn.Module, device: torch.device, clean: CleanPass | None = None) -> None:
        super().__init__()
        self.model, self._clean = model, clean
        # torchattacks takes the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self._counted = [each for each in model.modules() if isinstance(each, Classifier)][:1]
        self._sum_of_gradients = torch.zeros((), device=device)
        self._queries, self._tied = 0, torch.zeros((), device=device)
        self.training = False

    def train(self, mode: bool = True) -> Self:
        """Attacks set the mode. The model is frozen already, and one from torch.export would refuse."""
        return self

    def untied(self, images: Tensor) -> Tensor:
        """The logits, with the predicted class ahead of any that it ties with. Square takes a tie for a success."""
        logits = self(images)
        if logits.requires_grad:
            return logits
        top, predicted = logits.max(dim=1, keepdim=True)
        is_tied = (logits == top).sum(dim=1, keepdim=True) > 1
        self._queries, self._tied = self._queries + len(logits), self._tied + is_tied.sum()
        return logits.scatter(1, predicted, torch.where(is_tied, top + TIE_BREAK * (1 + top.abs()), top))

    @property
    def share_tied(self) -> float:
        """Of the answers of `untied`."""
        return float(self._tied) / max(1, self._queries)

    @property
    def saw_nan(self) -> Tensor:
        """Whether any gradient so far had a NaN or an infinity."""
        return ~self._sum_of_gradients.isfinite()

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and torch.is_grad_enabled()):
            return self._logits(images)
        images = images.view_as(images)
        images.register_hook(self._inspect)
        logits = self._logits(images)
        # A model that cuts the graph has zero gradients, to be flagged like any other's.
        return logits if logits.requires_grad else logits + 0 * images.flatten(1).sum(dim=1, keepdim=True)

    def _logits(self, images: Tensor) -> Tensor:
        clean, self._clean = self._clean, None  # it stands for the first pass alone
        return clean.replay(images) if clean else self.model(images)

    def _inspect(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:  # behind a quantised layer
            return None
        for classifier in self._counted:
            classifier.count_passes(len(gradient))
        self._sum_of_gradients += gradient.detach().sum()
        return gradient.contiguous()  # PGDL2 calls view() on it


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over the runner-up."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.amax(dim=1)


def gradient_faults(
    target: AttackedModel, images: Tensor, labels: Tensor, use_margin: bool = False
) -> tuple[Tensor, Tensor]:
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        logits = target(images)
        loss = margin(logits, labels).sum() if use_margin else F.cross_entropy(logits, labels)
        return faults_of(torch.autograd.grad(loss, images)[0])


def faults_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Per image: whether the gradient is all zero, and whether it has a NaN or an infinity."""
    size = gradient.flatten(1).abs().amax(dim=1)
    return size == 0, ~size.isfinite()
