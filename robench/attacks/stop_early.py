"""APGD, APGDT and CW without the passes that cannot change the accuracy.

They count an image as broken once any step misclassifies it. It keeps its first adversarial version, where
torchattacks would return its last or its nearest.
"""

from contextlib import suppress
from typing import Any

import torch
import torchattacks
from torch import Tensor

from robench.attacks.shift_invariant import ShiftInvariantCW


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


class APGD(_StopsEarly, torchattacks.APGD):
    pass


class APGDT(_StopsEarly, torchattacks.APGDT):
    pass


class CW(ShiftInvariantCW):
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
