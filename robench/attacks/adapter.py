"""torchattacks, with its traps handled. An attack only proposes images; `checked` and the caller judge them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn

from robench.attacks.catalog import norm_of, registered
from robench.attacks.clean_pass import CleanPass
from robench.attacks.stop_early import STOPPING_EARLY
from robench.core.errors import RobenchError
from robench.core.suites import STOP_EARLY
from robench.runtime.seeds import seeded

MAX_TARGETS = 9
MIN_CLASSES_FOR_TARGETS = 4
TOLERANCE = 1e-6


class Target(nn.Module):
    """The model as an attack sees it. Counts passes, and notices NaN gradients, which attacks step over."""

    def __init__(self, model: nn.Module, device: torch.device, clean: CleanPass | None = None) -> None:
        super().__init__()
        self.model, self._clean = model, clean
        # torchattacks takes the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self.passes = 0
        self.saw_nan = torch.zeros((), dtype=torch.bool, device=device)
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        self.passes += len(images)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return self._logits(images)
        images = images.view_as(images)
        images.register_hook(self._inspect)
        logits = self._logits(images)
        # A model that cuts the graph has zero gradients, to be flagged like any other's.
        return logits if logits.requires_grad else logits + 0 * images.flatten(1).sum(dim=1, keepdim=True)

    def _logits(self, images: Tensor) -> Tensor:
        clean, self._clean = self._clean, None  # only the first pass is compared, as that waits for the GPU
        replayed = clean.replay(images) if clean else None
        return self.model(images) if replayed is None else replayed

    def _inspect(self, gradient: Tensor) -> Tensor:
        self.saw_nan |= ~gradient.sum().isfinite()
        return gradient.contiguous()  # PGDL2 calls view() on it


class ShiftInvariantCW(torchattacks.CW):
    """torchattacks masks logits by multiplying with 0, which hides a negative runner-up."""

    def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return margin(outputs, labels).clamp(min=-self.kappa)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over the runner-up."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.amax(dim=1)


def why_skipped(name: str, classes: int) -> str | None:
    if name == "apgdt" and classes < MIN_CLASSES_FOR_TARGETS:
        return f"its loss needs at least {MIN_CLASSES_FOR_TARGETS} classes, and there are {classes}"
    return None


def what_to_run(
    name: str, settings: Mapping[str, Any], deterministic: bool, precision: str
) -> tuple[str, dict[str, Any]]:
    """The cheapest attack that is sure to give this one's accuracy on such a model."""
    settings = dict(settings)
    if not deterministic or precision != "fp32":
        settings.pop(STOP_EARLY, None)  # an image that is only just broken might come out right when it is scored
    if name == "eotpgd" and deterministic:  # all its samples agree, so it is PGD step for step
        del settings["eot_iter"]
        return "pgd", settings
    return name, settings


def propose(
    target: Target, name: str, settings: Mapping[str, Any], images: Tensor, labels: Tensor, classes: int, seed: int
) -> Tensor:
    if settings.get("eps") == 0:
        return images
    options = {key: value for key, value in settings.items() if key not in ("code", STOP_EARLY)}
    if name in ("apgd", "apgdt"):
        options["seed"] = seed  # they reseed the global generator with it
    if name == "apgdt":
        options["n_classes"] = min(MAX_TARGETS + 1, classes)
    with seeded(seed, images.device), torch.enable_grad():
        if name in registered:
            proposed = registered[name][0](target, images.clone(), labels.clone(), **options)
        elif settings.get(STOP_EARLY):
            proposed = STOPPING_EARLY[name](target, **options)(images, labels)
        else:
            kind = ShiftInvariantCW if name == "cw" else getattr(torchattacks, name.upper())
            proposed = kind(target, **options)(images, labels)
    norm = "l2" if settings.get("norm") == "L2" else norm_of(name)
    return checked(proposed, images, norm, settings.get("eps", 0), name)


def checked(proposed: Tensor, images: Tensor, norm: str | None, eps: float, name: str) -> Tensor:
    """`proposed`, once it is known to hold valid images within the bound. NaNs give back the clean image."""
    if not isinstance(proposed, Tensor) or proposed.shape != images.shape:
        raise RobenchError(f"The attack '{name}' must return a tensor of the shape it was given.")
    proposed = proposed.detach().to(images)
    proposed = torch.where(proposed.flatten(1).isfinite().all(dim=1)[:, None, None, None], proposed, images)
    if proposed.min() < -TOLERANCE or proposed.max() > 1 + TOLERANCE:
        raise RobenchError(f"The attack '{name}' returned pixels outside [0, 1].")
    if norm and (size := distance(proposed, images, norm).max().item()) > eps * (1 + 1e-4) + 10 * TOLERANCE:
        raise RobenchError(f"The attack '{name}' moved an image by {size:.5g} in {norm}, past its eps of {eps:.5g}.")
    return proposed.clamp(0, 1)


def distance(first: Tensor, second: Tensor, norm: str) -> Tensor:
    difference = (first - second).flatten(1)
    return difference.abs().amax(dim=1) if norm == "linf" else difference.square().sum(dim=1).sqrt()


def gradient_faults(target: Target, images: Tensor, labels: Tensor, use_margin: bool = False) -> tuple[Tensor, Tensor]:
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        logits = target(images)
        loss = margin(logits, labels).sum() if use_margin else F.cross_entropy(logits, labels)
        return faults_of(torch.autograd.grad(loss, images)[0])


def faults_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Per image: whether the gradient is all zero, and whether it has a NaN or an infinity."""
    size = gradient.flatten(1).abs().amax(dim=1)
    return size == 0, ~size.isfinite()
