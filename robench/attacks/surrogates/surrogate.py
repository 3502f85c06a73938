"""Surrogates that treat the model as a whole: averaged over noise, steered by another network, or its inner network."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from robench.runtime.classifier import Classifier, GateMode, interpolated


def tied(values: Tensor, stand_in: Tensor) -> Tensor:
    """The values of the first, with the gradient of the second. A step in NumPy leaves them on two devices."""
    return values.detach() + (stand_in - stand_in.detach()).to(values.device, values.dtype)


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
        self.classifier.cost.passes += len(images)  # the second backward pass
        return tied(logits, (self._base(_clipped(images + noise)) + self._base(_clipped(images - noise))) / 2)


def _clipped(images: Tensor) -> Tensor:
    """Return valid images, with a gradient for the clipped values too."""
    return tied(images.clamp(0, 1), images)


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


class Resized(nn.Module):
    """Another model, fed the attacked model's pixels at its own size."""

    def __init__(self, classifier: Classifier, size: tuple[int, int]) -> None:
        super().__init__()
        self.classifier = classifier
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] > self.classifier.channels:
            images = images.mean(dim=1, keepdim=True)
        if images.shape[-2:] != self.size:
            images = interpolated(images, self.size)
        return self.classifier(images)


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


MOST_NETWORKS = 8
IDENTITY_ALLOWANCE = 1.5  # how many times the error of a fitted normalisation the identity may have, and be preferred


@dataclass(frozen=True)
class InnerNetwork:
    """A module from images to logits, with the size and normalisation in which the defence hands it its images."""

    module: nn.Module
    name: str
    size: tuple[int, ...]
    scale: Tensor
    shift: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return _logits_in(self.module((_resized(images, self.size) * self.scale + self.shift).to(self.scale.dtype)))


class InnerNetworks(Surrogate):
    """The mean logits of one or more inner networks."""

    def __init__(self, classifier: Classifier, networks: Sequence[InnerNetwork]) -> None:
        super().__init__(classifier)
        self._networks = networks
        names = ", ".join(network.name for network in networks)
        self.name = f"the undefended network{'s' if len(networks) > 1 else ''} inside it ({names})"

    def forward(self, images: Tensor) -> Tensor:
        classifier = self.classifier
        with torch.no_grad():
            real = classifier(images.detach())
        with classifier.running(images.device), torch.set_grad_enabled(images.requires_grad):
            logits = [classifier.competing(network(classifier.normalize(images))) for network in self._networks]
        classifier.cost.passes += len(images)
        return with_predictions_of(real, torch.stack(logits).mean(dim=0))


@torch.no_grad()
def inner_networks(classifier: Classifier, outputs: int, images: Tensor) -> list[InnerNetwork]:
    """Watch one pass, and return the modules that turned these images into logits, the outermost first."""
    given = classifier.normalize(images)
    inputs: dict[nn.Module, Tensor] = {}

    def watch(module: nn.Module, arguments: tuple[object, ...], output: object) -> None:
        first, logits = arguments[0] if arguments else None, _logits_in(output)
        takes_images = isinstance(first, Tensor) and first.ndim == 4 and first.shape[1] == given.shape[1]
        gives_logits = isinstance(logits, Tensor) and logits.shape[1:] == (outputs,)
        if takes_images and gives_logits and module not in (classifier, classifier.network):
            inputs.setdefault(module, first)  # type: ignore[arg-type]

    # A global hook also sees a network that the defence holds in a list or a closure.
    with register_module_forward_hook(watch):
        classifier(images)
    names = {module: name for name, module in classifier.network.named_modules()} if classifier.is_module else {}
    return [
        InnerNetwork(module, names.get(module, type(module).__name__), seen.shape[2:], *_normalisation(given, seen))
        for module, seen in list(reversed(inputs.items()))[:MOST_NETWORKS]
    ]


def _normalisation(given: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of each channel that lead from the model's input to the inner network's."""
    given = _resized(given, seen.shape[2:]).to(seen)
    given_spread, given_mean = torch.std_mean(given, dim=(0, 2, 3), keepdim=True)
    seen_spread, seen_mean = torch.std_mean(seen, dim=(0, 2, 3), keepdim=True)
    scale = (seen_spread / given_spread).nan_to_num(1, 1, 1)
    shift = seen_mean - scale * given_mean
    if len(seen) == len(given):
        fitted_error = F.mse_loss(given * scale + shift, seen)
        if F.mse_loss(given, seen) <= IDENTITY_ALLOWANCE * fitted_error:  # noise or blur changes the moments too
            return torch.ones_like(scale), torch.zeros_like(shift)
    return scale, shift


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear")


def _logits_in(output: object) -> Tensor:
    return getattr(output, "logits", output)  # type: ignore[arg-type]
