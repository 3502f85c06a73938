"""Subclasses of torchattacks' attacks that give the same accuracy for less work, and CW with an exact margin."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torchattacks
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robench.attacks.attacked_model import margin
from robench.attacks.definition import Problem


class ShiftInvariantCW(torchattacks.CW):
    """torchattacks masks logits by multiplying with 0, which hides a negative runner-up."""

    def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (margin(outputs, labels) * (-1 if self.targeted else 1)).clamp(min=-self.kappa)


# APGD, APGDT and CW without the passes that cannot change the accuracy. They count an image as broken once any step
# misclassifies it. It keeps its first adversarial version, where torchattacks would return its last or its nearest.


class _AllBroken(Exception):
    pass


class _Run:
    """One run of APGD over a batch. Each image follows a path of its own, so a broken one needs no more passes."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.labels = labels
        self.adversarial = images.detach().clone()
        self.alive = torch.arange(len(images), device=images.device)

    def logits(self, model: torch.nn.Module, images: Tensor) -> Tensor:
        """Run the model on the images that are left. Broken ones get logits of zero, and so no gradient."""
        alive = self.alive
        logits = model(images[alive])
        correct = logits.argmax(dim=1) == self.labels[alive]
        if not correct.all():
            misclassified = alive[~correct]
            self.alive = alive[correct]
            self.adversarial[misclassified] = images.detach()[misclassified]
            if not len(self.alive):
                raise _AllBroken
        return logits.new_zeros(len(images), logits.shape[1]).index_copy(0, alive, logits)


class _StopsEarly(torchattacks.attack.Attack):
    _run: _Run | None = None

    def get_logits(self, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
        return self._run.logits(self.model, inputs) if self._run else super().get_logits(inputs, *args, **options)

    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor, None, Tensor]:
        """Return which images survived, and the adversarial ones. The caller ignores the other two places."""
        run = _Run(images, labels)
        self._run = run
        with suppress(_AllBroken):
            super().attack_single_run(images, labels)
        self._run = None
        return None, torch.zeros_like(labels, dtype=torch.bool).index_fill(0, run.alive, True), None, run.adversarial


class EarlyAPGD(_StopsEarly, torchattacks.APGD):
    pass


class EarlyAPGDT(_StopsEarly, torchattacks.APGDT):
    pass


class EarlyCW(ShiftInvariantCW):
    """Its own stop depends on the whole batch's loss, so every image stays in until all are broken."""

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        self._labels = labels
        self._first = images.clone()
        self._broken = torch.zeros_like(labels, dtype=torch.bool)
        with suppress(_AllBroken):
            return super().forward(images, labels)
        return self._first

    def get_logits(self, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
        logits = super().get_logits(inputs, *args, **options)
        matches = logits.argmax(dim=1) == self._labels  # which are the target classes, if it is targeted
        newly_broken = (matches if self.targeted else ~matches) & ~self._broken
        self._first = torch.where(newly_broken[:, None, None, None], inputs.detach(), self._first)
        self._broken = self._broken | newly_broken
        if self._broken.all():
            raise _AllBroken
        return logits


class _GivenDraw(TorchFunctionMode):
    """Answers `torch.rand` with a tensor that was drawn beforehand."""

    def __init__(self, draw: Tensor) -> None:
        super().__init__()
        self.draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.draw if func is torch.rand else func(*args, **(kwargs or {}))


def pooled_apgdt(attack: torchattacks.APGDT, problems: Sequence[Problem]) -> list[Tensor]:
    """Return for each batch the images that `attack` would give for it alone.

    Each image gets the random start that it would get in its own batch, and from there follows a path of its own.
    """
    sizes = [len(problem.images) for problem in problems]
    images = torch.cat([problem.images for problem in problems])
    labels = torch.cat([problem.labels for problem in problems])
    with torch.no_grad():
        correct = torch.cat([each.model(each.images).argmax(dim=1) == each.labels for each in problems])
    adversarial = images.clone()
    generators = [torch.Generator().manual_seed(problem.seed) for problem in problems]
    for rank in range(2, attack.n_target_classes + 2):  # torchattacks counts the true class as the first
        if not correct.any():
            break
        attack.target_class = rank
        counts = [int(own.sum()) for own in correct.split(sizes)]
        draws = [torch.rand(n, *images.shape[1:], generator=own) for n, own in zip(counts, generators, strict=True)]
        for chosen, draw in zip(correct.nonzero()[:, 0].split(sizes[0]), torch.cat(draws).split(sizes[0]), strict=True):
            survived, found = _run_from(attack, draw, images[chosen], labels[chosen])
            correct[chosen] = survived
            adversarial[chosen[~survived]] = found[~survived]
    return list(adversarial.split(sizes))


def _run_from(attack: torchattacks.APGDT, draw: Tensor, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Run the attack from a given draw. torchattacks draws its start before its first pass, and draws nothing else."""
    with ExitStack() as until_first_pass, attack.model.register_forward_pre_hook(lambda *_: until_first_pass.close()):
        until_first_pass.enter_context(_GivenDraw(draw))
        _, survived, _, found = attack.attack_single_run(images, labels)
    return survived, found.detach()
