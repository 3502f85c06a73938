"""The model as an attack or a search sees it, and the margins that they read off its logits."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.runtime.classifier import Classifier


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


TIE_BREAK = 1e-6  # of the largest logit: a few of float32's last digits


class AttackedModel(nn.Module):
    """Wraps a model for an attack. It counts backward passes, and notices NaN gradients, which attacks step over.

    With `clean`, the first pass is answered from that record instead of by the model.
    """

    def __init__(self, model: nn.Module, device: torch.device, clean: CleanPass | None = None) -> None:
        super().__init__()
        self.model = model
        self._clean = clean
        # torchattacks takes the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        # In a list, so that it is not registered as a submodule a second time.
        self._counted = [each for each in model.modules() if isinstance(each, Classifier)][:1]
        self._sum_of_gradients = torch.zeros((), device=device)
        self._queries = 0
        self._tied_queries = torch.zeros((), device=device)
        self.training = False

    def train(self, mode: bool = True) -> Self:
        """Do nothing. Attacks set the mode, but the model is frozen already, and one from torch.export would refuse."""
        return self

    def untied(self, images: Tensor) -> Tensor:
        """Return the logits, with the predicted class ahead of any that it ties with. Square takes a tie for a win."""
        logits = self(images)
        if logits.requires_grad:
            return logits
        top, predicted = logits.max(dim=1, keepdim=True)
        is_tied = (logits == top).sum(dim=1, keepdim=True) > 1
        self._queries += len(logits)
        self._tied_queries = self._tied_queries + is_tied.sum()
        return logits.scatter(1, predicted, torch.where(is_tied, top + TIE_BREAK * (1 + top.abs()), top))

    @property
    def share_tied(self) -> float:
        """The share of the answers of `untied` that had a tie."""
        return float(self._tied_queries) / max(1, self._queries)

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
        clean = self._clean
        self._clean = None  # it stands for the first pass alone
        return clean.replay(images) if clean else self.model(images)

    def _inspect(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:  # behind a quantised layer
            return None
        for classifier in self._counted:
            classifier.cost.passes += len(gradient)
        self._sum_of_gradients += gradient.detach().sum()
        return gradient.contiguous()  # PGDL2 calls view() on it


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the true class's logit minus the largest other. It is negative where the image is misclassified."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.amax(dim=1)


@torch.enable_grad()
def gradient_faults(model: AttackedModel, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return `faults_of` the gradient of the cross-entropy, and where that of the margin is zero too."""
    images = images.detach().requires_grad_()
    zero, nan = faults_of(torch.autograd.grad(F.cross_entropy(model(images), labels), images)[0])
    is_flat = torch.zeros_like(zero)
    if len(places := zero.nonzero()[:, 0]):
        some = images.detach()[places].requires_grad_()
        is_flat[places] = faults_of(torch.autograd.grad(margin(model(some), labels[places]).sum(), some)[0])[0]
    return {"zero_gradient": zero, "nan_gradient": nan, "zero_margin_gradient": is_flat}


def faults_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each image whether its gradient is all zero, and whether it has a NaN or an infinity."""
    size = gradient.flatten(1).abs().amax(dim=1)
    return size == 0, ~size.isfinite()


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
        logits, gradient = weighted_gradient(self.model, images, weights)
        return logits, gradient.nan_to_num(0, 0, 0)


@torch.enable_grad()
def weighted_gradient(model: nn.Module, images: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the gradient of their weighted sum."""
    images = images.detach().requires_grad_()
    logits = model(images)
    # A scalar, since torch imports sympy to check any other shape.
    return logits.detach(), torch.autograd.grad((logits * weights).sum(), images, materialize_grads=True)[0]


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
