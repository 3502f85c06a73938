"""APGDT on the images that are left of several batches, so that its later target classes run full batches too."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torchattacks
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robench.attacks.definition import Problem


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
