"""Surrogates that watch every torch operation of a pass, and change its backward pass: BPDA and finite differences."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from robench.attacks.surrogates.surrogate import Surrogate, tied, with_predictions_of
from robench.core.errors import RobenchError
from robench.runtime.classifier import Classifier
from robench.runtime.seeds import seeded
from robench.threats.dense import to_unit_length

Operation = Callable[..., Any]

SQUASHING = {
    *("softmax", "log_softmax", "sigmoid", "tanh", "atan", "erf", "softsign", "exp", "hardtanh", "clamp", "clip"),
    *("argmax", "max", "amax", "topk", "sign", "round", "floor", "numpy"),
    *("sort", "argsort", "gather", "cross_entropy"),  # with which a defence begins to reshape the scores
}


def name_of(operation: Operation) -> str:
    name = getattr(operation, "__name__", "")
    if name == "__get__":  # a property
        return str(getattr(getattr(operation, "__self__", None), "__name__", ""))
    return name[2:-2] if name.startswith("__") else name


LEAVES_TORCH = "values of each image leave torch"
DECIDING = {"argmax", "argmin", "max", "min", "topk", "argsort", "sort", "gt", "ge", "lt", "le", "sign", "round"}


class Tracing(TorchFunctionMode):
    """Keeps gradients on, whatever the model asks for, and notes the logits before they are squashed."""

    cuts_input = False
    """Whether the model is to get its images without a graph."""

    def __init__(self, images: Tensor, outputs: int) -> None:
        super().__init__()
        self.images, self._logits_shape = images, (len(images), outputs)
        self.unsquashed: tuple[str, Tensor] | None = None
        """The first squashing operation, and what went into it."""
        self.operations: set[str] = set()
        """The names of all that it has seen."""

    def describe(self) -> str:
        """What it has changed. Empty if nothing."""
        return ""

    def run(self, name: str, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return operation(*arguments, **keywords)

    def finish(self, logits: Tensor) -> Tensor:
        """Return the logits of the pass, perhaps with another gradient."""
        return logits

    def __torch_function__(self, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = name_of(func), kwargs or {}
        if not args or name in ("shape", "size", "dim", "ndim", "dtype", "device", "_set_grad_enabled"):
            return func(*args, **keywords)
        self.operations.add(name.rstrip("_"))
        if name in (*LEAVING, "tolist") and args[0].is_floating_point() and args[0].shape[:1] == self._logits_shape[:1]:
            self.operations.add(LEAVES_TORCH)
        if self.unsquashed is None and name.rstrip("_") in SQUASHING:
            first = args[0]
            if isinstance(first, Tensor) and first.shape == self._logits_shape and first.is_floating_point():
                with torch.enable_grad():
                    self.unsquashed = name.rstrip("_"), first.clone()
        if torch.is_grad_enabled():
            return self.run(name, func, args, keywords)
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.enable_grad():
            return self.run(name, func, args, keywords)


LAYERS = ("conv2d", "linear", "matmul", "mm")
LEAVING = ("numpy", "array")


class _GradientSwitch(TorchFunctionMode):
    """Changes nothing, and notes whether what comes from `images` reaches a layer while gradients are switched off."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.from_images = WeakTensorKeyDictionary({images: True})
        self.hides_a_layer = False

    def __torch_function__(self, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(each, Tensor) and each in self.from_images for each in tree_leaves((args, kwargs))):
            self.from_images.update({each: True for each in tree_leaves(result) if isinstance(each, Tensor)})
            self.hides_a_layer |= name_of(func) in LAYERS and not torch.is_grad_enabled()
        return result


def runs_under_no_grad(classifier: Classifier, images: Tensor) -> bool:
    """Whether the model's own code runs layers under `no_grad` or `inference_mode`, as around a frozen backbone."""
    images = images.clone().requires_grad_()
    differentiable, classifier.differentiable = classifier.differentiable, True  # or robench's own would count
    try:
        with suppress(RobenchError), torch.enable_grad(), seeded(0, images.device), _GradientSwitch(images) as switch:
            classifier(images)
    finally:
        classifier.differentiable = differentiable
    return switch.hides_a_layer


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


SPREAD = (0.5, 1.5)  # the multiples of its width at which a finite difference is taken
IDENTITY_SHARE = 0.2  # of the gradient itself beside the finite difference, which is 0 where nothing is about to jump


class TowardsAnotherRoute(Tracing):
    """Leads to where the model's first hard choice for a whole image, such as a router's, falls the other way."""

    def __init__(self, images: Tensor, outputs: int) -> None:
        super().__init__(images, outputs)
        self._lead: Tensor | None = None
        """For each image, by how much that choice is made."""

    def describe(self) -> str:
        return "" if self._lead is None else "the scores behind a hard choice"

    def run(self, name: str, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        first, *others = arguments
        if name == "detach" and self._lead is None:
            return first
        if name in LEAVING:
            return operation(first.detach(), *others, **keywords)
        is_per_image = isinstance(first, Tensor) and first.shape[:1] == (len(self.images),) and first.requires_grad
        if name in DECIDING and self._lead is None and is_per_image and sum(side > 1 for side in first.shape[1:]) <= 1:
            if name in ("gt", "ge", "lt", "le", "sign", "round"):
                excess = first - (others[0] if name in ("gt", "ge", "lt", "le") else 0.5 * (name == "round"))
                self._lead = excess.abs().reshape(len(first), -1).amin(dim=1)
            elif first[0].numel() > 1:
                best = first.reshape(len(first), -1).topk(2, largest="min" not in name).values
                self._lead = (best[:, 0] - best[:, 1]).abs()
        return operation(*arguments, **keywords)

    def finish(self, logits: Tensor) -> Tensor:
        if self._lead is None:
            return logits
        return tied(logits, F.one_hot(logits.argmax(dim=1), logits.shape[1]) * self._lead[:, None])


class TracedModel(Surrogate):
    """Runs the model under a `Tracing`. With `unsquash`, its scores are the logits before any squashing step."""

    def __init__(
        self, classifier: Classifier, outputs: int, tracing: Callable[[Tensor, int], Tracing], *, unsquash: bool
    ) -> None:
        super().__init__(classifier)
        self._outputs = outputs
        self._tracing = tracing
        self._unsquash = unsquash
        self.operations: set[str] = set()
        """The names of all that the model was seen to run."""

    def forward(self, images: Tensor) -> Tensor:
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        if not (self._unsquash or needs_gradient):
            return self.classifier(images)
        tracing = (self._tracing if needs_gradient else Tracing)(images, self._outputs)
        given = images.detach() if tracing.cuts_input else images
        with tracing:
            logits = self.classifier(given)
        logits = tracing.finish(logits)
        self.operations |= tracing.operations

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
